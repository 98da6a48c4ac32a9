"""The C++ pooling kernel as a torch operator. Any operand may have a task axis."""

import math

import torch
from torch import Tensor

from metalearn.execution.cpu.native.building import built_kernel

#: What ``POOL`` does. Given images and a scale for each channel, it chooses the place of each
#: window's first scaled maximum. Given those places, it picks values out or spreads them back.
CHOOSE, PICK, SPREAD = range(3)


def _empty_result(job: int, values: Tensor, other: Tensor, *sizes: int) -> Tensor:
    """``sizes`` are the height and width of the images, and then of a window."""
    lead = max(values.shape[:-4], other.shape[:-4], key=len)
    size = sizes[:2] if job == SPREAD else (sizes[0] // sizes[2], sizes[1] // sizes[3])
    return values.new_empty(*lead, values.shape[-4], *size, values.shape[-1])


def _pool(job: int, values: Tensor, other: Tensor, *sizes: int) -> Tensor:
    result = _empty_result(job, values, other, *sizes)
    *lead, _, _, channels = result.shape
    if job == SPREAD and (sizes[0] % sizes[2] or sizes[1] % sizes[3]):
        result.zero_()  # for the pixels that no window covers
    operands = [t.expand(*lead, -1, -1, -1).contiguous() for t in (values, other)]
    addresses = (tensor.data_ptr() for tensor in (*operands, result))
    counts = math.prod(lead), *sizes, channels, torch.get_num_threads()
    built_kernel(values.dtype).call(("choose", "pick", "spread")[job], *addresses, *counts)
    return result


torch.library.define(
    "metalearn::pool",
    "(int job, Tensor values, Tensor other, int height, int width, int tall, int wide) -> Tensor",
)
torch.library.impl("metalearn::pool", "cpu", _pool)
torch.library.register_fake("metalearn::pool", _empty_result)
POOL = torch.ops.metalearn.pool.default
