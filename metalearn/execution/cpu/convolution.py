"""Convolution whose derivatives of every order stay on fast kernels."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from metalearn.execution.cpu.native.convolution import (
    CONVOLVE,
    INPUT,
    OUTPUT,
    WEIGHT,
    geometry_number,
    suits_kernel,
)
from metalearn.execution.cpu.normalization import Biased, channels_second, tag_for_fusion
from metalearn.execution.cpu.patches import (
    Geometry,
    PerAxis,
    convolve_patches,
    for_each_axis,
    pixel_rows,
    weight_matrix,
)

aten = torch.ops.aten

# Torch's kernels are as fast as ours on large images with a stride of 1. Ours win where the patches
# are few times the input, or fit in the cache.
_MOST_EXPANSION = 4
_FEW_VALUES = 2**18


class _Bilinear(torch.autograd.Function):
    """One of a convolution's (output, input, weight) from the other two.

    All three are derivatives of the number <output, conv(input, weight)>, which is linear in
    each. So the derivative of one is again one of the three, with the gradient in its place.
    """

    @staticmethod
    def forward(ctx: Any, wanted: int, compute: Callable[..., Tensor], *given: Tensor) -> Tensor:
        ctx.save_for_backward(*given)
        ctx.settings = wanted, compute
        return compute(wanted, *given)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted, compute = ctx.settings
        three = _with(ctx.saved_tensors, wanted, gradient)
        places = [place for place in range(3) if place != wanted]
        gradients = [
            _Bilinear.apply(at, compute, *three[:at], *three[at + 1 :]) if is_needed else None
            for at, is_needed in zip(places, ctx.needs_input_grad[2:], strict=True)
        ]
        return None, None, *gradients


def _by_torch(
    shapes: Sequence[Sequence[int]], options: Sequence[object], wanted: int, *given: Tensor
) -> Tensor:
    if wanted == OUTPUT:
        return aten.convolution(*given, None, *options)
    # The kernel reads nothing but the shape of the operand that it differentiates by.
    output, *operands = _with(given, wanted, given[0].new_empty(shapes[wanted]))
    mask = [wanted == INPUT, wanted == WEIGHT, False]
    return aten.convolution_backward(output, *operands, None, *options, mask)[wanted - 1]


def _by_native_kernel(geometry: int, wanted: int, *given: Tensor) -> Tensor:
    return CONVOLVE(wanted, *given, geometry, False)


def _with(two: tuple[Tensor, ...], place: int, third: Tensor) -> list[Tensor]:
    return [*two[:place], third, *two[place:]]


def convolving_as(native: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Tensor:
        geometry = _geometry(input, weight, stride, padding, dilation)
        if geometry is None or not input.is_floating_point() or not _fits(input, weight, groups):
            return native(input, weight, bias, stride, padding, dilation, groups)
        if torch.is_autocast_enabled(input.device.type) and input.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(input.device.type)
            input, weight = input.to(dtype), weight.to(dtype)
        count, channels = len(input), len(weight)
        rows = _output_rows(input, weight, geometry, groups)
        output = rows if bias is None else rows + bias.to(rows.dtype)
        output = channels_second(output.reshape(count, *geometry.output, channels))
        return output if bias is None else tag_for_fusion(output, Biased(rows, bias))

    return run


def _output_rows(x: Tensor, weight: Tensor, geometry: Geometry, groups: int) -> Tensor:
    """The convolution without its bias, as (N * positions, O)."""
    patch_values = len(x) * math.prod(geometry.output) * math.prod(weight.shape[1:])
    if groups == 1 and patch_values <= max(_MOST_EXPANSION * x.numel(), _FEW_VALUES):
        if not suits_kernel(x, patch_values * len(weight), weight.numel()):
            return convolve_patches(x, weight, geometry)
        compute = partial(_by_native_kernel, geometry_number(geometry, len(x)))
        return _Bilinear.apply(OUTPUT, compute, pixel_rows(x), weight_matrix(weight))
    shapes = (len(x), len(weight), *geometry.output), x.shape, weight.shape
    zeros = [0] * len(geometry.size)
    options = geometry.stride, geometry.padding, geometry.dilation, False, zeros, groups
    return pixel_rows(_Bilinear.apply(OUTPUT, partial(_by_torch, shapes, options), x, weight))


def _fits(x: Tensor, weight: Tensor, groups: int) -> bool:
    """Whether torch would accept these operands. The C++ kernel checks nothing itself."""
    types = {x.dtype, weight.dtype}
    is_cast = torch.is_autocast_enabled(x.device.type) and torch.float64 not in types
    return x.shape[1] == groups * weight.shape[1] and (len(types) == 1 or is_cast)


def _geometry(
    x: Tensor, weight: Tensor, stride: PerAxis, padding: PerAxis | str, dilation: PerAxis
) -> Geometry | None:
    """``None`` for an input without a batch axis, or for padding that is not symmetric."""
    kernel = tuple(weight.shape[2:])
    stride, dilation = (for_each_axis(each, len(kernel)) for each in (stride, dilation))
    if isinstance(padding, str):
        reach = [d * (k - 1) * (padding == "same") for d, k in zip(dilation, kernel, strict=True)]
        if any(length % 2 for length in reach) or padding not in ("same", "valid"):
            return None
        padding = [length // 2 for length in reach]
    settings = stride, for_each_axis(padding, len(kernel)), dilation
    return Geometry(tuple(x.shape[2:]), kernel, *settings) if x.ndim == weight.ndim else None
