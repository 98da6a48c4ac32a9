"""Differentiating a minimum by the implicit function theorem."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from metalearn.core.driver import Driver
from metalearn.core.errors import (
    GradientError,
    invalid,
    require_choice,
    require_count,
    require_number,
)
from metalearn.core.gradients import grad
from metalearn.core.kernels import keyed
from metalearn.core.modes import NOTHING
from metalearn.core.randomness import next_key
from metalearn.core.scope import current_scope, wants_graph
from metalearn.core.trees import Weights, map_tensors
from metalearn.inner.loop import inner_gradients
from metalearn.inner.replay import as_leaves
from metalearn.inner.solvers import (
    after_steps,
    conjugate_gradient,
    conjugate_gradient_steps,
    dense_solution,
    dot,
    length,
    neumann_steps,
)

_NEWTON_STEPS = 10
#: A solve that has not converged is continued for up to this many times its ``steps``.
_MOST_ROUNDS = 100
_NOT_A_MINIMUM = (
    "The weights given to implicit are not near a minimum of the loss, so the gradient would be "
    "wrong. Solve the inner problem further, or raise tolerance if this is near enough."
)
_AT_A_KINK = (
    "The loss given to implicit has a kink at these weights, as a lasso has at zero, so its "
    "Hessian does not describe the minimum. Smooth the loss, give implicit only the weights that "
    "are off the kink, or use unroll."
)
_NOT_CONVERGED = (
    "The linear solve in implicit has not converged, so the gradient would be wrong. Raise steps, "
    "use solver='exact', or add damping if the Hessian is singular or not positive."
)
_ONLY_ONCE = (
    "The result of implicit has only a first derivative, by backward or grad. It does not work "
    "with create_graph, torch.func or vectorize=True. Leave those out, or use unroll."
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
        steps: The Hessian-vector products of the first two. If these do not reach ``tolerance``,
            the solve goes on for up to 100 times as many. A traced execution takes exactly this
            many, and ``"auto"`` moves to the loop if they are too few.
        damping: Added to the Hessian's diagonal. That steadies the solve, and biases it.
        tolerance: The largest relative residual of the solve. It is an error if that is not
            reached, if the weights are more than ten times this from a minimum, relative to their
            size, or if the loss has a kink there. ``None`` accepts any result as an approximation.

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
        solve = partial(implicit, solver=solver, steps=steps, damping=damping, tolerance=tolerance)
        return solve(lambda weights: loss_at(weights["w"]), {"w": solution})["w"]
    if not isinstance(solution, Mapping) or not all(map(torch.is_tensor, solution.values())):
        raise invalid("solution", solution, "a tensor or a dict of tensors")
    if not wants_graph():
        return dict(solution)
    if torch._C._are_functorch_transforms_active():
        raise GradientError(_ONLY_ONCE)
    leaves = {name: leaf for name, leaf in as_leaves(dict(solution)).items() if leaf.requires_grad}
    key = next_key()

    def slope_at(weights: Weights, *, second_order: bool = False) -> Weights:
        with NOTHING if key is None else keyed(key):  # each pass gets the same random numbers
            loss = loss_at(dict(solution) | weights)
            return inner_gradients(loss, weights, second_order=second_order)

    slope = slope_at(leaves, second_order=True)
    if not any(part.requires_grad for part in slope.values()):
        raise GradientError("The loss is linear in the weights, so it has no minimum.")
    weights = {name: leaves[name] for name in slope}
    problem = _Problem(weights, slope, solver, steps, damping, tolerance, current_scope().driver)
    if tolerance is not None:
        problem.require_smooth_minimum(slope_at, tolerance)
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

    def require_smooth_minimum(
        self, slope_at: Callable[[Weights], Weights], tolerance: float
    ) -> None:
        """The length of Newton's step estimates the distance, whatever the scale of the loss."""
        slope = map_tensors(Tensor.detach, self.slope)
        product = replace(self, damping=0).hessian_product
        with torch.no_grad():
            step = conjugate_gradient(product, slope, _NEWTON_STEPS)
            distance = length(step) / length(self.weights).clamp(min=1e-3)
            expected = _difference(slope, product(step))
            moved = map_tensors(Tensor.requires_grad_, _difference(self.weights, step))
        # If the loss is smooth, the Hessian predicts the slope after so short a step.
        surprise = length(_difference(slope | slope_at(moved), expected))
        is_rounding = distance < torch.finfo(distance.dtype).eps ** 0.5
        is_kink = (surprise > length(slope) / 2) & ~is_rounding
        has_zeros = torch.stack([(weight == 0).any() for weight in self.weights.values()]).any()
        is_near = distance <= 10 * tolerance
        self.driver.require(~(is_kink & (is_near | has_zeros)), _AT_A_KINK)
        # A slope that gave no step has no positive curvature along it.
        self.driver.require(is_near & ((distance > 0) | (length(slope) == 0)), _NOT_A_MINIMUM)

    def solve(self, target: Weights) -> Weights:
        if self.solver == "exact":
            found, is_positive = dense_solution(self.hessian_product, target)
            if self.tolerance is not None:
                self.driver.require(is_positive, _NOT_A_MINIMUM)
                self.driver.require(self._has_converged(found, found, target), _NOT_CONVERGED)
            return found
        solver = conjugate_gradient_steps if self.solver == "cg" else neumann_steps
        solutions, tail = solver(self.hessian_product, target), self.steps // 5
        found = next(solutions)
        for _ in range(1 if self.driver.is_traced else _MOST_ROUNDS):
            earlier = after_steps(solutions, self.steps - tail, found)
            found = after_steps(solutions, tail, earlier)
            if self.tolerance is None:
                return found
            has_converged = self._has_converged(found, earlier, target)
            if not self.driver.is_traced and has_converged:
                break
        self.driver.require(has_converged, _NOT_CONVERGED)
        return found

    def _has_converged(self, found: Weights, earlier: Weights, target: Weights) -> Tensor:
        """A small residual is not enough: in a badly scaled system the solution may still move."""
        residual = length(_difference(self.hessian_product(found), target))
        change, tolerance = length(_difference(found, earlier)), self.tolerance or 0
        return (residual <= tolerance * length(target)) & (change <= tolerance * length(found))


class _Implicit(torch.autograd.Function):
    """The slope is zero at every minimum, so a change d of it moves the minimum by -H^-1 d."""

    @staticmethod
    def forward(ctx: Any, problem: _Problem, *slope: Tensor) -> tuple[Tensor, ...]:
        ctx.problem = problem
        return tuple(weight.detach().clone() for weight in problem.weights.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        is_vectorized = any(map(torch._C._functorch.is_legacy_batchedtensor, gradients))
        if is_vectorized or torch.is_grad_enabled():
            raise GradientError(_ONLY_ONCE)
        found = ctx.problem.solve(dict(zip(ctx.problem.weights, gradients, strict=True)))
        return None, *(-part for part in found.values())


def _difference(first: Weights, second: Weights) -> Weights:
    return {name: first[name] - part for name, part in second.items()}
