"""The four-block convolutional network of the few-shot literature."""

import math
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn import nn
from metalearn.core.errors import require_choice, require_each
from metalearn.models.building_blocks import (
    BodyAndHead,
    SpatialMean,
    described,
    image_shape,
    norm_layer,
    widths,
)


class Conv4(BodyAndHead):
    """Four blocks of 3x3 convolution, norm and ReLU: (N, C, H, W) to (N, outputs).

    Args:
        in_shape: An image's (channels, height, width).
        outputs: The number of classes, or of values to predict.
        channels: The width of every block, or a list with one for each of the four.
        downsample: ``"stride"`` takes strides of 2 and ends in a spatial mean, as the MAML paper
            does on Omniglot. ``"pool"`` takes 2x2 maxima and flattens, as it does on miniImageNet.
            ``"pool_first"`` takes them before the norm, which is cheaper, and keeps the last row
            and column of an odd size.
        norm: ``"batch"``, ``"layer"``, ``"group"`` or ``"none"``.
        final_relu: Whether the last block has its ReLU. Methods that compare features by their
            distance do better without.
        final_pool: Whether the last block halves its input too.
        centre: First move each image's centre of brightness to the middle, and scale its spread to
            a fixed size. It suits light drawings on black, and not photographs.
    """

    @described
    def __init__(
        self,
        in_shape: Sequence[int],
        outputs: int,
        *,
        channels: int | Sequence[int] = 64,
        downsample: str = "pool",
        norm: str = "batch",
        final_relu: bool = True,
        final_pool: bool = True,
        centre: bool = False,
    ) -> None:
        sizes = widths("channels", [channels] * 4 if isinstance(channels, int) else channels, 4)
        require_choice("downsample", downsample, ("pool", "pool_first", "stride"))
        require_each("flag", final_relu=final_relu, final_pool=final_pool, centre=centre)
        colours, *sides = image_shape("Conv4", in_shape, smallest=16 if downsample == "pool" else 1)
        ways_down = [downsample] * 3 + [downsample if final_pool else None]
        blocks = list(map(partial(_block, norm=norm), (colours, *sizes), sizes, ways_down))
        if downsample == "pool_first":
            blocks[0].insert(0, _ChannelsLast())
        if centre:
            blocks[0].insert(0, _Centred())
        if not final_relu:
            blocks[-1].pop()
        ending = SpatialMean() if downsample == "stride" else torch.nn.Flatten()
        rounded = math.floor if downsample == "pool" else math.ceil
        grid = [rounded(side / (16 if final_pool else 8)) for side in sides]
        positions = 1 if downsample == "stride" else math.prod(grid)
        body = [*(nn.Sequential(*layers) for layers in blocks), ending]
        super().__init__(body, sizes[-1] * positions, outputs)


def _block(inputs: int, channels: int, downsample: str | None, norm: str) -> list[torch.nn.Module]:
    stride = 2 if downsample == "stride" else 1
    convolution = nn.Conv2d(inputs, channels, 3, stride=stride, padding=1)
    normalization = norm_layer(norm, channels, images=True)
    if downsample == "pool_first":
        return [convolution, torch.nn.MaxPool2d(2, ceil_mode=True), normalization, torch.nn.ReLU()]
    # Pooling commutes with ReLU, and leaves it a quarter of the values.
    pooling = [torch.nn.MaxPool2d(2)] if downsample == "pool" else []
    return [convolution, normalization, *pooling, torch.nn.ReLU()]


class _Centred(torch.nn.Module):
    """Shifts and scales each image by its first two moments."""

    #: The root mean square distance of the ink from its centre afterwards, in half-widths.
    _SPREAD = 0.5

    def forward(self, x: Tensor) -> Tensor:
        ink = x.abs().sum(1) + 1e-6  # so that a blank image has moments
        places, means, variances = [], [], []
        for profile in (ink.sum(1), ink.sum(2)):
            side, shares = profile.shape[1], profile / profile.sum(1, keepdim=True)
            places.append((2 * torch.arange(side, dtype=x.dtype, device=x.device) + 1) / side - 1)
            means.append((shares * places[-1]).sum(1, keepdim=True))
            variances.append((shares * (places[-1] - means[-1]) ** 2).sum(1, keepdim=True))
        zoom = (variances[0] + variances[1]).sqrt() / self._SPREAD
        across, down = (mean + zoom * at for mean, at in zip(means, places, strict=True))
        grid = torch.stack(torch.broadcast_tensors(across[:, None], down[:, :, None]), -1)
        return F.grid_sample(x, grid, align_corners=False)


class _ChannelsLast(torch.nn.Module):
    """The same values, in the layout that pooling and convolution are fastest on."""

    def forward(self, x: Tensor) -> Tensor:
        # A copy, since ``contiguous`` does nothing to a single channel.
        return x.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
