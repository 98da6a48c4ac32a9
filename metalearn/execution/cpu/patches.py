"""Convolution as a matrix product with the patches of its input.

Tasks with weights of their own then share one batched product, and every derivative is a product
too.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from metalearn.core.modes import without_dispatch_modes
from metalearn.execution import torch_internals

#: A layer's setting, for all spatial axes or for each.
PerAxis: TypeAlias = int | Sequence[int]


def for_each_axis(value: PerAxis, axes: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * axes if len(values) == 1 else values


@dataclass(frozen=True)
class Geometry:
    """A convolution's input size and settings, with one entry for each spatial axis."""

    size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def output(self) -> tuple[int, ...]:
        axes = zip(self.size, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        return tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)


@dataclass(frozen=True)
class _Table:
    """Row *i* of a result is the sum of the rows ``index[starts[i] : starts[i + 1]]``."""

    index: Tensor
    starts: Tensor


class _Gather(torch.autograd.Function):
    """Applies a table. Its derivative applies the transposed table, so nothing is scattered."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, table: _Table, transposed: _Table) -> Tensor:
        ctx.tables = transposed, table
        return torch_internals.SUM_ROWS(rows, table.index, table.starts)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Gather.apply(gradient, *ctx.tables), None, None


def pixel_rows(x: Tensor) -> Tensor:
    """(N, C, *size) to (N * pixels, C)."""
    return x.movedim(1, -1).flatten(0, -2)


def weight_matrix(weight: Tensor) -> Tensor:
    """(O, C, *kernel) to (taps * C, O)."""
    return weight.permute(*range(2, weight.ndim), 1, 0).flatten(0, -2)


def convolve_patches(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """(N, C, *size) and (O, C, *kernel) to (N * positions, O)."""
    patches = _Gather.apply(pixel_rows(x), *_tables(geometry, len(x), x.device))
    matrix = weight_matrix(weight)
    return patches.reshape(-1, len(matrix)).mm(matrix)


@functools.lru_cache(maxsize=256)
def _tables(geometry: Geometry, count: int, device: torch.device) -> tuple[_Table, _Table]:
    def table(targets: np.ndarray, sources: np.ndarray, rows: int) -> _Table:
        order = np.argsort(targets, kind="stable")
        starts = np.searchsorted(targets[order], np.arange(rows))
        with without_dispatch_modes():  # so that the table enters a trace as a constant
            return _Table(*(torch.from_numpy(a).to(device) for a in (sources[order], starts)))

    pixels = pixels_read(geometry, count)
    taps = np.flatnonzero(pixels >= 0)
    pixel_count = count * math.prod(geometry.size)
    return table(taps, pixels[taps], len(pixels)), table(pixels[taps], taps, pixel_count)


def pixels_read(geometry: Geometry, count: int) -> np.ndarray:
    """For each (example, output position, kernel tap) the pixel it reads, or -1 for padding."""
    pixels = np.arange(count * math.prod(geometry.size)).reshape(count, *geometry.size)
    padded = np.pad(pixels, [(p, p) for p in (0, *geometry.padding)], constant_values=-1)
    spans = [d * (k - 1) + 1 for k, d in zip(geometry.kernel, geometry.dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, (1, *spans))
    steps = (1, *geometry.stride, 1, *geometry.dilation)
    return windows[tuple(slice(None, None, step) for step in steps)].ravel()
