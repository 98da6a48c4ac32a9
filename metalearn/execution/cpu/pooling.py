"""Max pooling over windows that do not overlap, as elementwise operators that fuse."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.modes import TorchFunction
from metalearn.execution.cpu.normalization import Scaled, channels_second, fusion_tag_of
from metalearn.execution.cpu.patches import PerAxis, for_each_axis

_LARGEST_WINDOW = 3


def _places(windows: Tensor) -> list[Tensor]:
    """``windows`` is (N, rows, height, columns, width, C); each place is (N, rows, columns, C)."""
    _, _, height, _, width, _ = windows.shape
    return [windows[:, :, i, :, j] for i in range(height) for j in range(width)]


class _Pick(torch.autograd.Function):
    """The value at each window's chosen place. It and ``_Spread`` are each other's derivative."""

    @staticmethod
    def forward(ctx: Any, windows: Tensor, choice: Tensor) -> Tensor:
        ctx.save_for_backward(choice)
        ctx.window = windows.shape[2], windows.shape[4]
        picked, *others = _places(windows)
        for number, values in enumerate(others, start=1):
            picked = torch.where(choice == number, values, picked)
        return picked

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Spread.apply(gradient, *ctx.saved_tensors, ctx.window), None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, choice: Tensor, window: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(choice)
        height, width = window
        numbers = torch.arange(height * width, dtype=choice.dtype, device=choice.device)
        is_chosen = choice[:, :, None, :, None] == numbers.view(height, 1, width, 1)
        return torch.where(is_chosen, values[:, :, None, :, None], 0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Pick.apply(gradient, *ctx.saved_tensors), None, None


def _first_maximum(places: list[Tensor]) -> Tensor:
    """Each maximum's place, as a float, which vectorises best. Ties go to the first."""
    best, *others = places
    choice = torch.zeros_like(best)
    for number, values in enumerate(others, start=1):
        choice = torch.where((values > best) | values.isnan(), number, choice)
        best = torch.maximum(best, values)
    return choice


def max_pool2d(
    input: Tensor,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> object:
    settings = kernel_size, stride or kernel_size, padding, dilation
    window, *others = (for_each_axis(each, 2) for each in settings)
    is_small_tiling = others == [window, (0, 0), (1, 1)] and 1 < max(window) <= _LARGEST_WINDOW
    if not is_small_tiling or input.ndim != 4 or ceil_mode or return_indices:
        native: TorchFunction = F.max_pool2d
        return native(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
    (count, channels), (height, width) = input.shape[:2], window
    rows, columns = input.shape[2] // height, input.shape[3] // width
    scaled, image = fusion_tag_of(input, Scaled), input.movedim(1, -1)
    image = scaled.rows.reshape(image.shape) if scaled else image
    whole = image[:, : rows * height, : columns * width]
    windows = whole.reshape(count, rows, height, columns, width, channels)

    def finished(values: Tensor) -> Tensor:
        return (values * scaled.scale + scaled.shift).to(input.dtype) if scaled else values

    # After a batch norm, only the values that are picked need scaling, and so do their gradients.
    with torch.no_grad():
        choice = _first_maximum([finished(values) for values in _places(windows)])
    pooled = finished(_Pick.apply(windows, choice))
    return channels_second(pooled.relu() if scaled and scaled.is_rectified else pooled)
