"""Convolution whose derivatives of every order stay on fast kernels."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from metalearn.execution.cpu.fusion_tags import Biased, channels_second, tag_for_fusion
from metalearn.execution.cpu.patches import Geometry, convolve_patches

aten = torch.ops.aten

# Patches win while copying them is cheap: they are few times the input, or fit in the cache.
_MOST_EXPANSION = 4
_FEW_VALUES = 2**18


class _Bilinear(torch.autograd.Function):
    """One of a convolution's (output, input, weight) from the other two.

    All three are derivatives of the number <output, conv(input, weight)>, which is linear in
    each. So the derivative of one is again one of the three, with the gradient in its place.
    """

    @staticmethod
    def forward(ctx: Any, wanted: int, shapes: Any, options: Any, *given: Tensor) -> Tensor:
        ctx.save_for_backward(*given)
        ctx.settings = wanted, shapes, options
        if wanted == 0:
            return aten.convolution(*given, None, *options)
        # The kernel reads nothing but the shape of the operand that it differentiates by.
        output, *operands = _with(given, wanted, given[0].new_empty(shapes[wanted]))
        mask = [wanted == 1, wanted == 2, False]
        return aten.convolution_backward(output, *operands, None, *options, mask)[wanted - 1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted, shapes, options = ctx.settings
        three = _with(ctx.saved_tensors, wanted, gradient)
        places = [place for place in range(3) if place != wanted]
        gradients = [
            _Bilinear.apply(place, shapes, options, *three[:place], *three[place + 1 :])
            if is_needed
            else None
            for place, is_needed in zip(places, ctx.needs_input_grad[3:], strict=True)
        ]
        return None, None, None, *gradients


def _with(two: tuple[Tensor, ...], place: int, third: Tensor) -> list[Tensor]:
    return [*two[:place], third, *two[place:]]


def convolving_as(native: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        geometry = _geometry(input, weight, stride, padding, dilation)
        if geometry is None or not input.is_floating_point():
            return native(input, weight, bias, stride, padding, dilation, groups)
        if torch.is_autocast_enabled(input.device.type) and input.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(input.device.type)
            input, weight = input.to(dtype), weight.to(dtype)
        count, channels = len(input), len(weight)
        patch_values = count * math.prod(geometry.output) * math.prod(weight.shape[1:])
        if groups == 1 and patch_values <= max(_MOST_EXPANSION * input.numel(), _FEW_VALUES):
            rows = convolve_patches(input, weight, geometry)
        else:
            if input.shape[1] == 1 and groups == 1:
                input, weight = _with_blank_channel(input), _with_blank_channel(weight)
            shapes = (count, channels, *geometry.output), input.shape, weight.shape
            zeros = [0] * len(geometry.size)
            options = geometry.stride, geometry.padding, geometry.dilation, False, zeros, groups
            rows = _Bilinear.apply(0, shapes, options, input, weight).movedim(1, -1).flatten(0, -2)
        output = rows if bias is None else rows + bias.to(rows.dtype)
        output = channels_second(output.reshape(count, *geometry.output, channels))
        return output if bias is None else tag_for_fusion(output, Biased(rows, bias))

    return run


def _with_blank_channel(x: Tensor) -> Tensor:
    """One channel has no layout of its own, so the kernel would put its output's channels first."""
    last = x.movedim(1, -1)
    return torch.cat([last, torch.zeros_like(last)], -1).movedim(-1, 1)


def _geometry(
    x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any
) -> Geometry | None:
    def for_each_axis(value: Any) -> tuple[int, ...]:
        values = (value,) if isinstance(value, int) else tuple(value)
        return values * len(kernel) if len(values) == 1 else values

    kernel = tuple(weight.shape[2:])
    if padding == "same":
        reach = [d * (k - 1) for d, k in zip(for_each_axis(dilation), kernel, strict=True)]
        if any(length % 2 for length in reach):
            return None
        padding = [length // 2 for length in reach]
    if x.ndim != weight.ndim:
        return None
    settings = map(for_each_axis, (stride, 0 if padding == "valid" else padding, dilation))
    return Geometry(tuple(x.shape[2:]), kernel, *settings)
