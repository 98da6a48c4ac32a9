"""Model-agnostic meta-learning (Finn, Abbeel and Levine, 2017; arXiv:1703.03400)."""

from typing import Any

import torch

from metalearn.learner.gradient_based import Descent, refuse_options


class MAML(Descent):
    """Learns initial weights from which a few gradient steps fit a new task.

    ``MAML(model, loss=F.mse_loss, lr=0.01, steps=1)``. The meta-gradient is that of the query loss
    after the steps, taken through them. docs/algorithms.md lists the inner loop's arguments.
    """


class FOMAML(Descent):
    """First-order MAML: the meta-gradient is the query gradient at the adapted weights."""

    def __init__(self, model: torch.nn.Module, **options: Any) -> None:
        refuse_options("FOMAML", options, "first_order", "truncate", because="is first order")
        super().__init__(model, first_order=True, **options)
