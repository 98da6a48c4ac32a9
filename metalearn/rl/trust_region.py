"""TRPO's update (Schulman, Levine, Moritz, Jordan and Abbeel, 2015; arXiv:1502.05477)."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from metalearn.core.errors import InputError, NotFiniteError, require_each
from metalearn.inner.solvers import conjugate_gradient, dot


class TrustRegion(torch.optim.Optimizer):
    """The optimizer of ``MAMLTRPO``: a natural-gradient step, shortened by a line search.

    Args:
        params: The algorithm's parameters.
        max_kl: The most mean KL divergence for one step. A scheduler treats it as the rate.
        cg_steps: Conjugate-gradient steps towards the natural gradient.
        damping: Added to the Fisher matrix's diagonal.
        backtrack: The line search multiplies the step by this until the loss falls and the
            divergence is within its bound.
        tries: After this many attempts, it takes no step.

    Attributes:
        latest_kl: The divergence of the latest step, which is 0 if none was taken.
    """

    def __init__(
        self,
        params: ParamsT,
        max_kl: float = 0.01,
        cg_steps: int = 10,
        damping: float = 1e-5,
        backtrack: float = 0.8,
        tries: int = 15,
    ) -> None:
        require_each("positive number", max_kl=max_kl)
        require_each("number", damping=damping)
        require_each("share", backtrack=backtrack)
        require_each("positive count", cg_steps=cg_steps, tries=tries)
        settings = {"cg_steps": cg_steps, "damping": damping, "backtrack": backtrack}
        super().__init__(params, {"lr": max_kl, "tries": tries, **settings})
        if len(self.param_groups) > 1:
            raise InputError("TrustRegion bounds the whole step, so it takes one parameter group.")
        self.latest_kl = torch.zeros(())

    def step(  # type: ignore[override]
        self,
        closure: Callable[[], float],
        *,
        fisher_product: Callable[[dict[Tensor, Tensor]], dict[Tensor, Tensor]] | None = None,
        loss_and_kl: Callable[[], dict[str, Tensor]] | None = None,
    ) -> float:
        """Take one step.

        Args:
            closure: Sets the gradients, and returns the loss.
            fisher_product: Multiplies by the Fisher matrix a dict from parameters to tensors.
            loss_and_kl: Returns the present ``"loss"``, and the ``"kl"`` since the step began.
        """
        if fisher_product is None or loss_and_kl is None:
            raise InputError("TrustRegion works only with MAMLTRPO. Choose another optimizer.")
        reported, (group,) = closure(), self.param_groups
        # The solver never reads a vector's keys, so here they are the parameters themselves.
        gradient = {p: p.grad for p in group["params"] if p.grad is not None}

        def system(vector: dict[Any, Tensor]) -> dict[Any, Tensor]:
            return {p: v + group["damping"] * vector[p] for p, v in fisher_product(vector).items()}

        direction = conjugate_gradient(system, gradient, group["cg_steps"], orthogonalize=True)
        # A conjugate-gradient solution x of F x = g has x.F.x = x.g, at every step.
        curvature, self.latest_kl = dot(direction, gradient).item(), torch.zeros(())
        if not math.isfinite(curvature + dot(gradient, gradient).item()):
            raise NotFiniteError("The meta-gradient is not finite, so no step was taken.")
        if curvature <= 0:
            return reported
        before, start = loss_and_kl()["loss"], {p: p.detach().clone() for p in gradient}
        for attempt in range(group["tries"]):
            length = (2 * group["lr"] / curvature) ** 0.5 * group["backtrack"] ** attempt
            _assign({p: start[p] - length * part for p, part in direction.items()})
            after = loss_and_kl()
            if after["loss"] < before and after["kl"] <= group["lr"]:
                self.latest_kl = after["kl"]
                return reported
        _assign(start)
        return reported


def _assign(values: dict[Any, Tensor]) -> None:
    for parameter, value in values.items():
        parameter.detach().copy_(value)
