"""ResNet-12, the larger of the two usual few-shot backbones."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn import nn
from metalearn.models.building_blocks import (
    BodyAndHead,
    SpatialMean,
    described,
    image_shape,
    norm_layer,
    widths,
)

_SLOPE = 0.1


class ResNet12(BodyAndHead):
    """Four residual blocks of three convolutions and a spatial mean: (N, C, H, W) to (N, outputs).

    Args:
        in_shape: An image's (channels, height, width).
        outputs: The number of classes, or of values to predict.
        channels: The width of each block.
        norm: ``"batch"``, ``"layer"``, ``"group"`` or ``"none"``.
    """

    @described
    def __init__(
        self,
        in_shape: Sequence[int],
        outputs: int,
        *,
        channels: Sequence[int] = (64, 128, 256, 512),
        norm: str = "batch",
    ) -> None:
        colours, _, _ = image_shape("ResNet12", in_shape, smallest=16)
        sizes = pairwise([colours, *widths("channels", channels, 4)])
        blocks = [_Block(inputs, width, norm) for inputs, width in sizes]
        super().__init__([*blocks, SpatialMean()], channels[-1], outputs)


class _Block(torch.nn.Module):
    def __init__(self, inputs: int, width: int, norm: str) -> None:
        super().__init__()

        def unit(channels: int, size: int) -> list[torch.nn.Module]:
            return [
                nn.Conv2d(channels, width, size, padding=size // 2, bias=norm == "none"),
                norm_layer(norm, width, images=True),
            ]

        self.residual = nn.Sequential(
            *unit(inputs, 3),
            torch.nn.LeakyReLU(_SLOPE),
            *unit(width, 3),
            torch.nn.LeakyReLU(_SLOPE),
            *unit(width, 3),
        )
        self.shortcut = nn.Sequential(*unit(inputs, 1))

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(F.max_pool2d(self.residual(x) + self.shortcut(x), 2), _SLOPE)
