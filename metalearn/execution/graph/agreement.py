"""Whether two ways to compute something gave the same, but for rounding."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from metalearn.core.trees import layout_of


def distance(actual: Mapping[Any, Tensor], expected: Mapping[Any, Tensor]) -> float:
    """The largest difference, where 1 is what rounding may cause.

    It is on one scale for all, since a gradient that should be zero is all rounding error.
    """
    if layout_of(actual) != layout_of(expected):
        return math.inf
    expected = {name: value for name, value in expected.items() if value.is_floating_point()}
    scale = max([1e-300, *map(_largest, expected.values())])
    return max(
        (
            (actual[name] - value).abs().nan_to_num().max().item()
            / (10 * torch.finfo(value.dtype).eps ** 0.5 * scale)
            for name, value in expected.items()
            if value.numel()
        ),
        default=0.0,
    )


def _largest(tensor: Tensor) -> float:
    return tensor.abs().nan_to_num(posinf=0).max().item() if tensor.numel() else 0.0
