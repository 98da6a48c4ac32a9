"""Whether two ways to compute something gave the same, but for rounding."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from metalearn.core.trees import layout_of


def all_close(actual: Mapping[Any, Tensor], expected: Mapping[Any, Tensor]) -> bool:
    """On one scale for all, since a gradient that should be zero is all rounding error."""
    if layout_of(actual) != layout_of(expected):
        return False
    expected = {name: value for name, value in expected.items() if value.is_floating_point()}
    scale = max(map(_largest, expected.values()), default=0.0)
    return not any(
        ((actual[name] - value).abs() > 10 * torch.finfo(value.dtype).eps ** 0.5 * scale).any()
        for name, value in expected.items()
    )


def _largest(tensor: Tensor) -> float:
    return tensor.abs().nan_to_num(posinf=0).max().item() if tensor.numel() else 0.0
