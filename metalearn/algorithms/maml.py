"""Model-agnostic meta-learning (Finn, Abbeel and Levine, 2017; arXiv:1703.03400)."""

from typing import Any

import torch

from metalearn.algorithms.base import Algorithm
from metalearn.algorithms.losses import Loss, Objective
from metalearn.core.errors import require_count, require_flag, require_number
from metalearn.core.weights import Weights
from metalearn.inner import SGD, unroll


class MAML(Algorithm):
    """Learns initial weights from which a few gradient steps fit a new task.

    Args:
        lr: The inner learning rate. It may be assigned to at any time.
        steps: Inner steps in training mode.
        eval_steps: Inner steps in eval mode. Defaults to ``steps``.
        first_order: Treat the inner gradients as constants.

    The other arguments are ``Algorithm``'s.
    """

    scheduled = ("lr",)

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        loss: Loss | None = None,
        objective: Objective | None = None,
        lr: float = 0.01,
        steps: int = 1,
        eval_steps: int | None = None,
        first_order: bool = False,
        norm: str | None = None,
    ) -> None:
        super().__init__(model, loss=loss, objective=objective, norm=norm)
        if not isinstance(lr, torch.Tensor):
            require_number("lr", lr)
        require_count("steps", steps, minimum=0)
        if eval_steps is not None:
            require_count("eval_steps", eval_steps, minimum=0)
        require_flag("first_order", first_order)
        self.lr, self.steps, self.eval_steps, self.first_order = lr, steps, eval_steps, first_order

    def adapt(
        self, x: Any, y: Any, *, steps: int | None = None, ways: int | None = None
    ) -> Weights:
        return unroll(
            lambda weights, step: self.loss(weights, x, y),
            dict(self.model.named_parameters()),
            SGD(self.lr),
            self.default_steps() if steps is None else steps,
            first_order=self.first_order,
        )
