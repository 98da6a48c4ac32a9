"""A convolutional network for signals."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from metalearn import nn
from metalearn.core.errors import InputError, require_count
from metalearn.models.building_blocks import BodyAndHead, described, norm_layer, widths


class SignalNet(BodyAndHead):
    """Strided 1-D convolutions, and a mean over time: (N, *in_shape) to (N, outputs).

    Args:
        in_shape: (channels, time), or (time,) for one channel.
        outputs: The number of classes, or of values to predict.
        channels: One for each block. A block halves the length.
        kernel_size: The length of each convolution's kernel.
        norm: ``"batch"``, ``"layer"``, ``"group"`` or ``"none"``.
    """

    @described
    def __init__(
        self,
        in_shape: Sequence[int],
        outputs: int,
        *,
        channels: Sequence[int] = (16, 32, 32),
        kernel_size: int = 7,
        norm: str = "none",
    ) -> None:
        require_count("kernel_size", kernel_size)
        if len(shape := widths("in_shape", in_shape)) not in (1, 2):
            raise InputError(
                f"SignalNet takes inputs of shape (channels, time) or (time,), not {tuple(shape)}."
            )
        width = math.prod(shape[:-1])
        body = [torch.nn.Flatten(), torch.nn.Unflatten(1, (width, shape[-1]))]
        for count in widths("channels", channels):
            convolution = nn.Conv1d(width, count, kernel_size, stride=2, padding=kernel_size // 2)
            # A layer norm over channels and time is that of images.
            body += [convolution, norm_layer(norm, count, images=norm == "layer"), torch.nn.ReLU()]
            width = count
        super().__init__([*body, _MeanOverTime()], width, outputs)


class _MeanOverTime(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(-1)
