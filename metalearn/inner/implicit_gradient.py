"""Differentiating a minimum by the implicit function theorem."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from metalearn.core.driver import Driver
from metalearn.core.errors import (
    GradientError,
    InputError,
    require_choice,
    require_count,
    require_number,
)
from metalearn.core.gradients import grad
from metalearn.core.scope import current_scope, wants_graph
from metalearn.core.trees import Weights
from metalearn.inner.loop import inner_gradients
from metalearn.inner.solvers import conjugate_gradient, dense_solution, dot, neumann_series

_NEWTON_STEPS = 10
_NOT_A_MINIMUM = (
    "The weights given to implicit are not near a minimum of the loss: their distance from one, "
    "relative to their size, is {}. The gradient may be wrong. Solve the inner problem further, "
    "or raise tolerance if this is near enough."
)
_NOT_CONVERGED = (
    "The linear solve in implicit has not converged: its relative residual is {}. The gradient "
    "may be wrong. Raise steps, or add damping if the Hessian is singular or not positive."
)


def implicit(
    loss_at: Callable[[Any], Tensor],
    solution: Any,
    *,
    solver: str = "cg",
    steps: int = 50,
    damping: float = 0.0,
    tolerance: float | None = 1e-3,
) -> Any:
    """Give a minimum of ``loss_at``, found by any means, a graph to all that the loss depends on.

    The values stay the same. The backward pass solves one linear system with the loss's Hessian,
    so memory does not depend on how the minimum was found. It has no second derivative.

    Args:
        loss_at: ``loss_at(weights)`` returns the scalar that the solution minimises.
        solution: A dict of tensors, or one tensor. Any that the loss does not depend on are
            returned as they are.
        solver: ``"cg"`` for conjugate gradient; ``"neumann"`` for the Neumann series, which finds
            its own step size; or ``"exact"``, which forms the Hessian, for up to 10,000 weights.
        steps: The Hessian-vector products of the first two.
        damping: Added to the Hessian's diagonal. That steadies the solve, and biases it.
        tolerance: Warn if the solve's relative residual is above this, or if the weights are more
            than ten times this from a minimum, relative to their size. ``None`` skips both checks.

    Examples:
        >>> strength = torch.tensor(1.0, requires_grad=True)
        >>> def loss_at(weights):  # its minimum is at 1 / (1 + strength)
        ...     return (weights["w"] - 1) ** 2 + strength * weights["w"] ** 2
        >>> grad(implicit(loss_at, {"w": torch.tensor(0.5)})["w"], strength)
        tensor(-0.2500)
    """
    require_choice("solver", solver, ("cg", "neumann", "exact"))
    require_count("steps", steps)
    require_number("damping", damping)
    if tolerance is not None:
        require_number("tolerance", tolerance)
    if isinstance(solution, Tensor):
        options: Any = {"solver": solver, "steps": steps, "damping": damping}
        named = {"solution": solution}
        found = implicit(lambda w: loss_at(w["solution"]), named, tolerance=tolerance, **options)
        return found["solution"]
    if not isinstance(solution, Mapping) or not all(map(torch.is_tensor, solution.values())):
        raise InputError(f"solution must be a tensor or a dict of tensors, not {solution!r:.60}.")
    if not wants_graph():
        return dict(solution)
    leaves = {
        name: value.detach().requires_grad_()
        for name, value in solution.items()
        if value.is_floating_point() or value.is_complex()
    }
    slope = inner_gradients(loss_at(dict(solution) | leaves), leaves, second_order=True)
    if not any(part.requires_grad for part in slope.values()):
        raise GradientError("The loss is linear in the weights, so it has no minimum.")
    weights = {name: leaves[name] for name in slope}
    problem = _Problem(weights, slope, solver, steps, damping, tolerance, current_scope().driver)
    problem.check_minimum()
    return dict(solution) | dict(zip(slope, _Implicit.apply(problem, *slope.values()), strict=True))


@dataclass(frozen=True)
class _Problem:
    """``slope`` is the loss's gradient at ``weights``, with its graph."""

    weights: Weights
    slope: Weights
    solver: str
    steps: int
    damping: float
    tolerance: float | None
    driver: Driver

    def hessian_product(self, vector: Weights) -> Weights:
        with torch.enable_grad():
            along = dot(self.slope, {name: part.detach() for name, part in vector.items()})
        curved = grad(along, self.weights, retain_graph=True, unused="zeros")
        if not self.damping:
            return curved
        return {name: curved[name] + self.damping * part for name, part in vector.items()}

    @torch.no_grad()
    def check_minimum(self) -> None:
        """The length of Newton's step estimates the distance, whatever the scale of the loss."""
        if self.tolerance is None:
            return
        slope = {name: part.detach() for name, part in self.slope.items()}
        step = conjugate_gradient(replace(self, damping=0).hessian_product, slope, _NEWTON_STEPS)
        distance = _length(step) / _length(self.weights).clamp(min=1e-3)
        # A slope that gave no step has no positive curvature along it.
        distance = distance.where((distance > 0) | (_length(slope) == 0), torch.inf)
        self.driver.check_limit(_NOT_A_MINIMUM, distance, 10 * self.tolerance)

    def solve(self, target: Weights) -> Weights:
        if self.solver == "exact":
            found, is_positive = dense_solution(self.hessian_product, target)
        else:
            solver = conjugate_gradient if self.solver == "cg" else neumann_series
            found = solver(self.hessian_product, target, self.steps)
        if self.tolerance is not None:
            if self.solver == "exact":
                distance = torch.where(is_positive, 0.0, torch.inf)
                self.driver.check_limit(_NOT_A_MINIMUM, distance, 0)
            image, size = self.hessian_product(found), _length(target)
            residual = _length({name: image[name] - part for name, part in target.items()})
            relative = (residual / size).where(size > 0, 0)
            self.driver.check_limit(_NOT_CONVERGED, relative, self.tolerance)
        return found


class _Implicit(torch.autograd.Function):
    """The slope is zero at every minimum, so a change d of it moves the minimum by -H^-1 d."""

    @staticmethod
    def forward(ctx: Any, problem: _Problem, *slope: Tensor) -> tuple[Tensor, ...]:
        ctx.problem = problem
        return tuple(weight.detach().clone() for weight in problem.weights.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise GradientError(
                "The result of implicit can be differentiated only once. Leave out create_graph, "
                "or use unroll."
            )
        found = ctx.problem.solve(dict(zip(ctx.problem.weights, gradients, strict=True)))
        return None, *(-part for part in found.values())


def _length(vector: Weights) -> Tensor:
    return dot(vector, vector).sqrt()
