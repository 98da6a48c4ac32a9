"""Whether two ways to compute something gave the same, but for rounding."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from metalearn.core.trees import layout_of


def is_close(actual: Tensor, expected: Tensor, scale: float | None = None) -> bool:
    """Errors count against ``scale``, which by default is the largest expected value."""
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    tolerance = 10 * torch.finfo(expected.dtype).eps ** 0.5
    scale = _largest(expected) if scale is None else scale
    return not ((actual - expected).abs() > tolerance * scale).any()


def all_close(actual: Mapping[Any, Tensor], expected: Mapping[Any, Tensor]) -> bool:
    """On one scale for all, since a gradient that should be zero is all rounding error."""
    if layout_of(actual) != layout_of(expected):
        return False
    scale = max(map(_largest, expected.values()), default=0.0)
    return all(is_close(actual[name], value, scale) for name, value in expected.items())


def _largest(tensor: Tensor) -> float:
    return tensor.abs().nan_to_num(posinf=0).max().item() if tensor.numel() else 0.0
