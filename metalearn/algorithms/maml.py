"""Model-agnostic meta-learning (Finn, Abbeel and Levine, 2017; arXiv:1703.03400)."""

from typing import Any

import torch

from metalearn import GradientBased


class MAML(GradientBased):
    """Learns initial weights from which a few gradient steps fit a new task.

    The inner loop starts at the model's parameters, and repeats ``weights = weights - lr *
    gradient``. The outer loop minimises the query loss at the result, and differentiates through
    those steps. That is ``GradientBased`` with none of its hooks overridden. The example
    computes one step by hand.

    Examples:
        >>> import torch.nn.functional as F
        >>> from metalearn import Task
        >>> model, x, y = torch.nn.Linear(2, 1, bias=False), torch.randn(8, 2), torch.randn(8, 1)
        >>> support_loss = F.mse_loss(x[:4] @ model.weight.T, y[:4])
        >>> (gradient,) = torch.autograd.grad(support_loss, model.weight, create_graph=True)
        >>> query_loss = F.mse_loss(x[4:] @ (model.weight - 0.1 * gradient).T, y[4:])
        >>> maml = MAML(model, loss=F.mse_loss, lr=0.1)
        >>> torch.allclose(maml(Task(x[:4], y[:4], x[4:], y[4:])), query_loss)
        True
    """


class FOMAML(GradientBased):
    """First-order MAML: the meta-gradient is the query gradient at the adapted weights."""

    unsupported_arguments = dict.fromkeys(("first_order", "truncate"), "it is always first order")

    def __init__(self, model: torch.nn.Module, **options: Any) -> None:
        super().__init__(model, first_order=True, **options)
