"""Implicit MAML (Rajeswaran, Finn, Kakade and Levine, 2019; arXiv:1909.04630)."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from metalearn.core.approximations import held_constant
from metalearn.core.errors import require_count, require_number
from metalearn.core.gradients import grad
from metalearn.core.masks import masked, masks_of
from metalearn.core.task import Task
from metalearn.core.weights import Weights
from metalearn.inner.second_order import require_second_derivative
from metalearn.learner.algorithm import with_statistics
from metalearn.learner.gradient_based import Descent, refuse_options
from metalearn.learner.losses import total
from metalearn.learner.outcome import Outcome
from metalearn.learner.surrogate import adapted_without_graph, dot, with_gradient


class IMAML(Descent):
    """Minimises the support loss plus ``strength / 2 * |weights - start|^2``, and differentiates
    the minimum, not the way there. So memory does not grow with the steps.

    The meta-gradient is ``(I + H / strength)^-1 g``, for the support loss's Hessian and the query
    loss's gradient at the adapted weights.

    Args:
        strength: The paper's lambda.
        cg_steps: Conjugate-gradient steps for that system. They end at negative curvature.
        damping: Added to the system's diagonal. The paper has none.
    """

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
        unused = "first_order", "truncate", "learn_rates"
        refuse_options("IMAML", options, *unused, because="differentiates no step")
        require_number("strength", strength, positive=True)
        require_count("cg_steps", cg_steps, minimum=0)
        require_number("damping", damping)
        super().__init__(model, steps=steps, **options)
        self.strength, self.cg_steps, self.damping = strength, cg_steps, damping

    def _support_loss(self, weights: Weights, x: Any, y: Any) -> Tensor:
        away = {name: weights[name] - start for name, start in self._adapting().items()}
        return super()._support_loss(weights, x, y) + self.strength / 2 * dot(away, away)

    def objective(self, task: Task) -> Outcome:
        start, end, masks = (
            self._adapting(),
            adapted_without_graph(self, task),
            masks_of(self.model),
        )
        with torch.enable_grad():
            fast = {name: held_constant("iMAML", end[name]).requires_grad_() for name in start}
            weights = dict(self.model.named_parameters()) | fast
            complete = with_statistics(self, weights, task.support_x, task.support_y)
            outcome = self.score(complete, task.query_x, task.query_y)
            query_loss = total(outcome.losses)
            support_loss = super()._support_loss(weights, task.support_x, task.support_y)
            require_second_derivative(support_loss, fast.values())
            slope = _reached(grad(support_loss, fast, create_graph=True, unused="none"))
            target = masked(
                _reached(grad(query_loss, fast, retain_graph=True, unused="none")), masks
            )

            def system(vector: Weights) -> Weights:
                along = dot(slope, {name: vector[name] for name in slope if name in vector})
                curved = masked(grad(along, fast, retain_graph=True, unused="zeros"), masks)
                diagonal = 1 + self.damping
                return {n: diagonal * v + curved[n] / self.strength for n, v in vector.items()}

            target = {name: torch.zeros_like(slope[name]) for name in slope} | target
            solution = _conjugate_gradient(system, target, self.cg_steps, 1 + self.damping)
            objective = with_gradient(start, solution, "iMAML")
            if sum(p.requires_grad for p in self.parameters()) > len(start):
                # What does not adapt acts on the query loss directly, and by moving the minimum.
                shift = with_gradient(slope, {name: solution[name] for name in slope}, "iMAML")
                objective = objective + query_loss - shift / self.strength
        buffers = self._running_statistics(end, task)
        return replace(outcome, losses={"loss": objective}, buffers=buffers)


def _reached(gradients: dict[str, Tensor | None]) -> Weights:
    return {name: gradient for name, gradient in gradients.items() if gradient is not None}


def _conjugate_gradient(
    system: Callable[[Weights], Weights], target: Weights, steps: int, diagonal: float
) -> Weights:
    """Without a step that can be taken, the answer is that without curvature: first order."""
    solution = {name: torch.zeros_like(part) for name, part in target.items()}
    residual, direction, size = target, target, dot(target, target)
    is_going = has_moved = torch.zeros_like(size, dtype=torch.bool)
    for step in range(steps):
        image = system(direction)
        curvature = dot(direction, image)
        is_going = (curvature > 0) & is_going if step else curvature > 0
        length = torch.where(is_going, size / curvature, 0)
        solution = {name: solution[name] + length * direction[name] for name in target}
        residual = {name: residual[name] - length * image[name] for name in target}
        size, previous = dot(residual, residual), size
        kept = torch.where(is_going & (previous > 0), size / previous, 0)
        direction = {name: residual[name] + kept * direction[name] for name in target}
        has_moved = has_moved | is_going
    return {
        name: torch.where(has_moved, solution[name], target[name] / diagonal) for name in target
    }
