"""The four-block convolutional network of the few-shot literature."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from metalearn import nn
from metalearn.core.errors import require_choice, require_count, require_flag
from metalearn.models.building_blocks import (
    BodyAndHead,
    SpatialMean,
    described,
    image_shape,
    norm_layer,
)


class Conv4(BodyAndHead):
    """Four blocks of 3x3 convolution, norm and ReLU: (N, C, H, W) to (N, outputs).

    Args:
        downsample: ``"stride"`` takes strides of 2 and ends in a spatial mean, as the MAML paper
            does on Omniglot. ``"pool"`` takes 2x2 maxima and flattens, as it does on miniImageNet.
            ``"pool_first"`` takes them before the norm, which is cheaper, and keeps the last row
            and column of an odd size.
        norm: ``"batch"``, ``"layer"``, ``"group"`` or ``"none"``.
        final_relu: Whether the last block has its ReLU. Methods that compare features by their
            distance do better without.
    """

    @described
    def __init__(
        self,
        in_shape: Sequence[int],
        outputs: int,
        *,
        channels: int = 64,
        downsample: str = "pool",
        norm: str = "batch",
        final_relu: bool = True,
    ) -> None:
        require_count("channels", channels)
        require_choice("downsample", downsample, ("pool", "pool_first", "stride"))
        require_flag("final_relu", final_relu)
        colours, *sides = image_shape("Conv4", in_shape, smallest=16 if downsample == "pool" else 1)
        blocks = [
            _block(inputs, channels, downsample, norm) for inputs in (colours, *[channels] * 3)
        ]
        if downsample == "pool_first":
            blocks[0].insert(0, _ChannelsLast())
        if not final_relu:
            blocks[-1].pop()
        ending = SpatialMean() if downsample == "stride" else torch.nn.Flatten()
        rounded = math.floor if downsample == "pool" else math.ceil
        positions = 1 if downsample == "stride" else math.prod(rounded(n / 16) for n in sides)
        body = [*(nn.Sequential(*layers) for layers in blocks), ending]
        super().__init__(body, channels * positions, outputs)


def _block(inputs: int, channels: int, downsample: str, norm: str) -> list[torch.nn.Module]:
    convolution = nn.Conv2d(
        inputs, channels, 3, stride=2 if downsample == "stride" else 1, padding=1
    )
    normalization = norm_layer(norm, channels, images=True)
    # Pooling commutes with ReLU, and leaves it a quarter of the values.
    between: dict[str, list[torch.nn.Module]] = {
        "stride": [normalization],
        "pool": [normalization, torch.nn.MaxPool2d(2)],
        "pool_first": [torch.nn.MaxPool2d(2, ceil_mode=True), normalization],
    }
    return [convolution, *between[downsample], torch.nn.ReLU()]


class _ChannelsLast(torch.nn.Module):
    """The same values, in the layout that pooling and convolution are fastest on."""

    def forward(self, x: Tensor) -> Tensor:
        # A copy, since ``contiguous`` does nothing to a single channel.
        return x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
