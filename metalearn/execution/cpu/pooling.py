"""Max pooling over windows that do not overlap, on the C++ kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.modes import TorchFunction
from metalearn.execution.cpu.native.building import has_kernel
from metalearn.execution.cpu.native.pooling import CHOOSE, PICK, POOL, SPREAD
from metalearn.execution.cpu.normalization import Scaled, channels_second, fusion_tag_of
from metalearn.execution.cpu.patches import PerAxis, for_each_axis


class _Move(torch.autograd.Function):
    """Picks each window's chosen value, or spreads it back. Each is the other's derivative."""

    @staticmethod
    def forward(ctx: Any, job: int, values: Tensor, choice: Tensor, *sizes: int) -> Tensor:
        ctx.save_for_backward(choice)
        ctx.opposite, ctx.sizes = SPREAD if job == PICK else PICK, sizes
        return POOL(job, values, choice, *sizes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        moved = _Move.apply(ctx.opposite, gradient, *ctx.saved_tensors, *ctx.sizes)
        return None, moved, None, *(None for _ in ctx.sizes)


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
    scaled = fusion_tag_of(input, Scaled)
    is_tiling = input.ndim == 4 and others == [window, (0, 0), (1, 1)] and not ceil_mode
    fits = is_tiling and all(0 < w <= n for w, n in zip(window, input.shape[2:], strict=True))
    dtype = (scaled.rows if scaled else input).dtype
    if not fits or return_indices or not has_kernel(dtype, input.device):
        native: TorchFunction = F.max_pool2d
        return native(input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)
    image, sizes = input.movedim(1, -1), (*input.shape[2:], *window)
    # After a batch norm, only the values that are picked need scaling, and so do their gradients.
    image = scaled.rows.reshape(image.shape) if scaled else image
    scale = scaled.scale.detach().to(dtype) if scaled else image.new_ones(image.shape[-1])
    choice = POOL(CHOOSE, image.detach(), scale.view(1, 1, 1, -1), *sizes)
    pooled = _Move.apply(PICK, image, choice, *sizes)
    if scaled:
        pooled = (pooled * scaled.scale + scaled.shift).to(input.dtype)
    return channels_second(pooled.relu() if scaled and scaled.is_rectified else pooled)
