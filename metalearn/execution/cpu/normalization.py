"""Batch norm whose second derivative takes a few operators, where torch's takes about a hundred."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core import stand_ins
from metalearn.execution.cpu.fusion_tags import (
    Biased,
    Scaled,
    channels_second,
    fusion_tag_of,
    tag_for_fusion,
)


class _Moments(torch.autograd.Function):
    """The mean and 1 / deviation of columns whose mean is already zero.

    That mean has no value to add, but it has derivatives. So has a bias that centring has
    cancelled: they are zero. The backward is differentiable, to any order.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, cancelled: Tensor | None, eps: float) -> Any:
        precision = torch.rsqrt((rows * rows).sum(0) / len(rows) + eps)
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
    if not training or running_mean is not None:
        return stand_ins.batch_norm(
            input, running_mean, running_var, weight, bias, training, momentum, eps
        )
    channels_last, biased = input.movedim(1, -1), fusion_tag_of(input, Biased)
    rows = stand_ins.at_least_float32(biased.rows if biased else channels_last.flatten(0, -2))
    rows = rows - rows.detach().sum(0) / len(rows)
    mean, precision = _Moments.apply(rows, biased.bias if biased else None, eps)
    scale = precision if weight is None else precision * weight
    shift = -mean * scale if bias is None else bias - mean * scale
    output = channels_second((rows * scale + shift).to(input.dtype).reshape(channels_last.shape))
    return tag_for_fusion(output, Scaled(rows, scale, shift))


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    scaled = fusion_tag_of(input, Scaled)
    output = F.relu(input, inplace)
    return tag_for_fusion(output, replace(scaled, is_rectified=True)) if scaled else output
