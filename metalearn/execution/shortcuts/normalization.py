"""Batch norm whose second derivative takes a few operators, where torch's takes about a hundred."""

from typing import Any

import torch
from torch import Tensor

from metalearn.nn import kernels


class _Standardize(torch.autograd.Function):
    """Each column to mean 0 and variance 1; also returns 1 / deviation.

    The backward reads only the outputs, so autograd differentiates it to any order.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        centred = rows - rows.sum(0) / len(rows)
        scale = torch.rsqrt((centred * centred).sum(0) / len(rows) + eps)
        standard = centred * scale
        ctx.save_for_backward(standard, scale)
        return standard, scale

    @staticmethod
    def backward(ctx: Any, by_standard: Tensor, by_scale: Tensor) -> tuple[Tensor, None]:
        standard, scale = ctx.saved_tensors
        share = scale / len(standard)
        along_mean = by_standard.sum(0) * share
        along_spread = ((by_standard * standard).sum(0) + by_scale * scale) * share
        return by_standard * scale - along_mean - standard * along_spread, None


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
        return kernels.batch_norm(
            input, running_mean, running_var, weight, bias, training, momentum, eps
        )
    channels_last = input.movedim(1, -1)
    rows, _ = _Standardize.apply(kernels.at_least_float32(channels_last.flatten(0, -2)), eps)
    rows = kernels.affine(rows, weight, bias).to(input.dtype)
    return rows.reshape(channels_last.shape).movedim(-1, 1)
