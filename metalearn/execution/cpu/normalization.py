"""Batch norm with a cheap second derivative, fused with the layers around it.

Its second derivative takes a few operators, where torch's takes about a hundred. A layer tags its
output with the tensors that it was made from, so that the next layer can start from those. Any
output that is then unused is dropped from the graph.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core import stand_ins

_FEWEST_IN_A_BLOCK = 8


@dataclass(frozen=True)
class Biased:
    """``rows + bias``, where ``rows`` is (N * positions, C)."""

    rows: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Scaled:
    """``rows * scale + shift``, and then perhaps a ReLU."""

    rows: Tensor
    scale: Tensor
    shift: Tensor
    is_rectified: bool = False


Tag = TypeVar("Tag", Biased, Scaled)


def channels_second(channels_last: Tensor) -> Tensor:
    """A result as torch's own layer would give it: no view, and contiguous.

    Code that follows may rely on both. The copy itself is dropped from the graph.
    """
    return channels_last.movedim(-1, 1).clone(memory_format=torch.contiguous_format)


def tag_for_fusion(output: Tensor, tag: Biased | Scaled) -> Tensor:
    vars(output)["_fusion_tag"] = tag, (output._version, output.grad_fn)
    return output


def fusion_tag_of(tensor: Tensor, kind: type[Tag]) -> Tag | None:
    """The tag, unless the tensor has since been written to or given another backward function."""
    tag, then = vars(tensor).get("_fusion_tag", (None, None))
    is_current = then == (tensor._version, tensor.grad_fn) and tensor.grad_fn is not None
    return tag if isinstance(tag, kind) and is_current else None


def may_be_bypassed(tensor: Tensor) -> bool:
    """Whether the next layer may ignore this tensor, and use those in its tag."""
    return "_fusion_tag" in vars(tensor)


def _column_sums(rows: Tensor) -> Tensor:
    """In blocks. The compiler adds row after row, whose rounding would flip more ReLUs."""
    size = next(n for n in range(math.isqrt(len(rows)), 0, -1) if len(rows) % n == 0)
    return rows.sum(0) if size < _FEWEST_IN_A_BLOCK else rows.unflatten(0, (-1, size)).sum(1).sum(0)


class _Moments(torch.autograd.Function):
    """The mean and 1 / deviation of columns whose mean is already zero.

    The mean is returned because its derivatives are not zero. ``cancelled`` is the previous layer's
    bias. Centring removes its effect, so it gets a gradient of zeros, as it would from torch.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, cancelled: Tensor | None, eps: float) -> object:
        precision = torch.rsqrt(_column_sums(rows * rows) / len(rows) + eps)
        mean = torch.zeros_like(precision)
        ctx.save_for_backward(rows, mean, precision)
        return mean, precision

    @staticmethod
    def backward(ctx: Any, by_mean: Tensor, by_precision: Tensor) -> tuple[Tensor | None, ...]:
        rows, mean, precision = ctx.saved_tensors
        slope = by_precision * (precision**3 / -len(rows))
        by_rows = rows * slope + (by_mean / len(rows) - mean * slope)
        return by_rows, torch.zeros_like(mean) if ctx.needs_input_grad[1] else None, None


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    is_stored = running_mean is not None and running_var is not None
    if training == is_stored or input.numel() <= input.shape[1]:
        return stand_ins.batch_norm(
            input, running_mean, running_var, weight, bias, training, momentum, eps
        )
    channels_last, biased = input.movedim(1, -1), fusion_tag_of(input, Biased)
    rows = stand_ins.at_least_float32(biased.rows if biased else channels_last.flatten(0, -2))
    earlier_bias = biased.bias if biased else None
    if running_mean is None or running_var is None:
        rows = rows - _column_sums(rows.detach()) / len(rows)
        mean, precision = _Moments.apply(rows, earlier_bias, eps)
    else:
        mean = running_mean if earlier_bias is None else running_mean - earlier_bias
        precision = torch.rsqrt(stand_ins.at_least_float32(running_var) + eps)
    scale = precision if weight is None else precision * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    output = channels_second((rows * scale + shift).to(input.dtype).reshape(channels_last.shape))
    return tag_for_fusion(output, Scaled(rows, scale, shift))


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    scaled = fusion_tag_of(input, Scaled)
    output = F.relu(input, inplace)
    return tag_for_fusion(output, replace(scaled, is_rectified=True)) if scaled else output
