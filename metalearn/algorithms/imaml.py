"""Implicit MAML (Rajeswaran, Finn, Kakade and Levine, 2019; arXiv:1909.04630)."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from metalearn import GradientBased, Outcome, SupportSet, Task, grad
from metalearn.inner import conjugate_gradient
from metalearn.nn import stop_gradient

Weights: TypeAlias = dict[str, Tensor]

_constant = partial(stop_gradient, name="iMAML")


class IMAML(GradientBased):
    """Differentiates the minimum of the inner loss, so memory does not grow with the steps.

    The inner loss is the support loss plus ``strength / 2 * |weights - start|^2``. The
    meta-gradient is ``(I + H / strength)^-1 g``, where ``H`` is the support loss's Hessian and
    ``g`` is the query loss's gradient, both at the adapted weights.

    Args:
        strength: The weight of the proximal term, which is the paper's lambda.
        cg_steps: Conjugate-gradient steps for that system. They stop early at negative curvature.
        damping: Added to the system's diagonal. The paper has none. ``algorithm=imaml`` sets 11,
            which gives the system of the authors' code, up to a factor.
    """

    unsupported_arguments: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("first_order", "truncate", "learn_rates", "learn_options"),
        "it does not differentiate through the steps",
    )

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        steps: int = 16,
        strength: float = 2.0,
        cg_steps: int = 5,
        damping: float = 0.0,
        **options: Any,
    ) -> None:
        self.require_arguments("positive number", strength=strength)
        self.require_arguments("count", cg_steps=cg_steps)
        self.require_arguments("number", damping=damping)
        super().__init__(model, steps=steps, **options)
        self.strength, self.cg_steps, self.damping = strength, cg_steps, damping

    def loss_at_step(self, support: SupportSet, weights: Weights, step: int) -> Tensor:
        away = {name: weights[name] - start for name, start in self.adapting_parameters().items()}
        return support.loss(weights, step) + self.strength / 2 * _dot(away, away)

    def training_objective(self, task: Task) -> Outcome:
        start = self.adapting_parameters()
        with torch.no_grad():
            end = self.adapt_to(task)
        with torch.enable_grad():
            fast = {name: _constant(end[name]).requires_grad_() for name in start}
            weights = dict(self.model.named_parameters()) | fast
            outcome = self.score_queries(weights, task, update=False)
            query_loss = torch.stack(list(outcome.losses.values())).sum()
            support = self.make_support_set(task.support_x, task.support_y, steps=0)
            slope = support.gradient(weights, fast)
            solution = self._solve(query_loss, slope, fast)
            surrogate = _dot(start, solution)
            if any(p.requires_grad for p in set(self.parameters()) - set(start.values())):
                # What does not adapt acts on the query loss directly, and by moving the minimum.
                shift = _dot(slope, {name: solution[name] for name in slope})
                surrogate = surrogate + query_loss - shift / self.strength
            # The value of the query loss, with the gradient of the surrogate.
            objective = _constant(query_loss) + (surrogate - _constant(surrogate))
        buffers = self.updated_statistics(end, task)
        return replace(outcome, losses={"loss": objective}, buffers=buffers)

    def _solve(self, query_loss: Tensor, slope: Weights, fast: Weights) -> Weights:
        """``(I + H / strength)^-1 g``, where ``slope`` is the support loss's gradient."""
        diagonal = 1 + self.damping

        def system(vector: Weights) -> Weights:
            along = _dot(slope, {name: vector[name] for name in slope})
            curved = self.apply_masks(grad(along, fast, retain_graph=True, unused="zeros"))
            return {name: diagonal * v + curved[name] / self.strength for name, v in vector.items()}

        found = grad(query_loss, fast, retain_graph=True, unused="none")
        target = {name: torch.zeros_like(slope[name]) for name in slope}
        target |= self.apply_masks({name: g for name, g in found.items() if g is not None})
        solution = conjugate_gradient(system, target, self.cg_steps)
        # If not even one step could be taken, use the first-order answer, which has no curvature.
        has_moved = torch.stack([part.any() for part in solution.values()]).any()
        return {
            name: _constant(torch.where(has_moved, part, target[name] / diagonal))
            for name, part in solution.items()
        }


def _dot(first: Weights, second: Weights) -> Tensor:
    head, *rest = ((first[name].conj() * second[name]).sum().real for name in second)
    return sum(rest, head)
