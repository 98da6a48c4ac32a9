"""Solving symmetric linear systems that are known only by their products with a vector."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import TypeAlias

import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.scope import current_scope
from metalearn.core.trees import Weights

System: TypeAlias = Callable[[Weights], Weights]

_POWER_STEPS = 15
_MOST_UNKNOWNS = 10_000


def dot(first: Weights, second: Weights) -> Tensor:
    """The inner product over the names of ``second``."""
    head, *rest = ((first[name].conj() * second[name]).sum().real for name in second)
    return sum(rest, head)


def length(vector: Weights) -> Tensor:
    return dot(vector, vector).sqrt()


def conjugate_gradient(
    system: System, target: Weights, steps: int, *, orthogonalize: bool = False
) -> Weights:
    """Solve ``system(x) = target`` for a symmetric positive definite system, starting at zero.

    It can be traced. It stops moving at curvature that is not positive, and once the residual is
    no more than rounding.

    Args:
        system: Multiplies the matrix by a dict of tensors.
        target: The right-hand side.
        steps: The number of steps, each of which calls ``system`` once.
        orthogonalize: Keep every residual, and make each new one orthogonal to them. Otherwise
            rounding errors grow quickly in an ill-conditioned system.

    Examples:
        >>> target = {"x": torch.tensor([2.0, 6.0])}
        >>> diagonal = torch.tensor([2.0, 3.0])
        >>> found = conjugate_gradient(lambda v: {"x": diagonal * v["x"]}, target, 2)
        >>> found["x"].round(decimals=4)
        tensor([1., 2.])
    """
    solutions = conjugate_gradient_steps(system, target, orthogonalize=orthogonalize)
    return after_steps(solutions, steps, next(solutions))


def after_steps(solutions: Iterator[Weights], steps: int, latest: Weights) -> Weights:
    """The solution after this many more steps, or the last one if the solver ends before."""
    return deque(chain([latest], islice(solutions, steps)), maxlen=1).pop()


def conjugate_gradient_steps(
    system: System, target: Weights, *, orthogonalize: bool = False
) -> Iterator[Weights]:
    """Yield the solution after 0, 1, 2, ... steps. On a CPU it ends once it cannot improve."""
    yield (solution := {name: torch.zeros_like(part) for name, part in target.items()})
    residual, direction, size = target, target, dot(target, target)
    is_going, rounding = size > 0, size * torch.finfo(size.dtype).eps ** 2
    earlier: list[tuple[Weights, Tensor]] = []
    while not size.is_cpu or current_scope().driver.is_traced or is_going:
        image = _image(system, direction)
        curvature = dot(direction, image)
        is_going = is_going & (curvature > 0) & (size > rounding)
        stride = torch.where(is_going, size / curvature, 0)
        solution = {name: solution[name] + stride * direction[name] for name in target}
        if orthogonalize:
            earlier.append((residual, size))
        residual = {name: residual[name] - stride * image[name] for name in target}
        for other, its_size in earlier:
            share = torch.where(its_size > 0, dot(other, residual) / its_size, 0)
            residual = {name: residual[name] - share * other[name] for name in target}
        size, previous = dot(residual, residual), size
        kept = torch.where(is_going, size / previous, 0)
        direction = {name: residual[name] + kept * direction[name] for name in target}
        yield solution


def neumann_steps(system: System, target: Weights) -> Iterator[Weights]:
    """Yield the partial sums of the series for the inverse, with a step size that converges."""
    rate = 1 / _largest_eigenvalue(system, target)
    solution = term = {name: rate * part for name, part in target.items()}
    while True:
        yield solution
        image = _image(system, term)
        term = {name: term[name] - rate * image[name] for name in target}
        solution = {name: solution[name] + term[name] for name in target}


def dense_solution(system: System, target: Weights) -> tuple[Weights, Tensor]:
    """Form the matrix and solve. Also return whether the matrix is positive definite."""
    flat, sizes = _flattened(target), [part.numel() for part in target.values()]
    if len(flat) > _MOST_UNKNOWNS or flat.is_complex():
        raise InputError(
            f"solver='exact' takes up to {_MOST_UNKNOWNS:,} real weights, but there are "
            f"{len(flat):,} of type {flat.dtype}. Use solver='cg'."
        )

    def by_name(vector: Tensor) -> Weights:
        parts = zip(target.items(), vector.split(sizes), strict=True)
        return {name: part.reshape(like.shape).to(like.dtype) for (name, like), part in parts}

    basis = torch.eye(len(flat), dtype=flat.dtype, device=flat.device)
    matrix = torch.stack([_flattened(_image(system, by_name(row.clone()))) for row in basis])
    solution = torch.linalg.solve_ex(matrix, flat).result
    return by_name(solution), torch.linalg.cholesky_ex(matrix).info == 0


def _image(system: System, vector: Weights) -> Weights:
    """Each product is marked like an inner step, so that it is compiled only once."""
    return system(current_scope().driver.mark_step(vector))


def _flattened(parts: Weights) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts.values()])


def _largest_eigenvalue(system: System, like: Weights) -> Tensor:
    """By power iteration. The series converges if this is at least half the true value."""
    # An irregular start has a share of every eigenvector, which the right-hand side may not.
    vector = {
        name: (torch.arange(part.numel(), device=part.device) ** 2 % 10_007 + place + 1.0)
        .sin()
        .reshape(part.shape)
        .to(part.dtype)
        for place, (name, part) in enumerate(like.items())
    }
    for _ in range(_POWER_STEPS):
        size = length(vector)
        vector = _image(system, {name: part / size for name, part in vector.items()})
    return length(vector)
