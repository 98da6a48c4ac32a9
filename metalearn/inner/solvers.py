"""Solving symmetric linear systems that are known only by their products with a vector."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from metalearn.core.weights import Weights

System: TypeAlias = Callable[[Weights], Weights]


def dot(first: Weights, second: Weights) -> Tensor:
    """The inner product over the names of ``second``."""
    head, *rest = ((first[name].conj() * second[name]).sum().real for name in second)
    return sum(rest, head)


def conjugate_gradient(system: System, target: Weights, steps: int) -> Weights:
    """Solve ``system(x) = target`` for a symmetric positive definite system, starting at zero.

    It reads no tensor's value, so it can be traced. It stays where it is once it meets curvature
    that is not positive, or once the residual is no more than rounding.

    >>> target = {"x": torch.tensor([2.0, 6.0])}
    >>> conjugate_gradient(lambda v: {"x": torch.tensor([2.0, 3.0]) * v["x"]}, target, 2)
    {'x': tensor([1., 2.])}

    Args:
        system: Multiplies the matrix by a dict of tensors.
        target: The right-hand side.
        steps: The number of steps, each of which calls ``system`` once.
    """
    solution = {name: torch.zeros_like(part) for name, part in target.items()}
    residual, direction, size = target, target, dot(target, target)
    is_going, rounding = size > 0, size * torch.finfo(size.dtype).eps ** 2
    for _ in range(steps):
        image = system(direction)
        curvature = dot(direction, image)
        is_going = is_going & (curvature > 0) & (size > rounding)
        length = torch.where(is_going, size / curvature, 0)
        solution = {name: solution[name] + length * direction[name] for name in target}
        residual = {name: residual[name] - length * image[name] for name in target}
        size, previous = dot(residual, residual), size
        kept = torch.where(is_going, size / previous, 0)
        direction = {name: residual[name] + kept * direction[name] for name in target}
    return solution
