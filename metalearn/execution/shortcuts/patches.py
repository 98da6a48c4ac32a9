"""Convolution as a matrix product with the patches of its input.

Tasks with weights of their own then share one batched product, and every derivative is a product
too.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metalearn.execution import internals


@dataclass(frozen=True)
class Geometry:
    """One entry for each spatial axis."""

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
    """Row *i* of a result is the sum over *j* of ``mask[i, j] * rows[index[i, j]]``."""

    index: Tensor
    mask: Tensor


class _Gather(torch.autograd.Function):
    """Applies a table. Its derivative applies the transposed table, so nothing is scattered."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, table: _Table, transposed: _Table) -> Tensor:
        ctx.tables = transposed, table
        count, terms = table.mask.shape[:2]
        picked = rows.index_select(1, table.index).unflatten(1, (count, terms)) * table.mask
        return picked.squeeze(2) if terms == 1 else picked.sum(2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Gather.apply(gradient, *ctx.tables), None, None


def convolve_patches(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """(N, C, *size) and (O, C, *kernel) to (N * positions, O)."""
    rows = x.movedim(1, -1).flatten(1, -2)
    patches = _Gather.apply(rows, *_tables(geometry, x.dtype, x.device))
    matrix = weight.permute(*range(2, weight.ndim), 1, 0).flatten(0, -2)
    return patches.reshape(-1, len(matrix)).mm(matrix)


@functools.lru_cache(maxsize=256)
def _tables(geometry: Geometry, dtype: torch.dtype, device: torch.device) -> tuple[_Table, _Table]:
    def table(sources: np.ndarray) -> _Table:
        with internals.untraced():
            index = torch.from_numpy(sources.clip(min=0).ravel()).to(device)
            return _Table(index, torch.from_numpy(sources >= 0).to(device, dtype).unsqueeze(-1))

    sources = _sources(geometry)
    return table(sources[:, None]), table(_readers(sources, math.prod(geometry.size)))


def _sources(geometry: Geometry) -> np.ndarray:
    """For each (output position, kernel tap) the input position it reads, or -1 for padding."""
    positions = np.arange(math.prod(geometry.size)).reshape(geometry.size)
    padded = np.pad(positions, [(p, p) for p in geometry.padding], constant_values=-1)
    spans = [d * (k - 1) + 1 for k, d in zip(geometry.kernel, geometry.dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans)
    steps = tuple(slice(None, None, step) for step in (*geometry.stride, *geometry.dilation))
    return windows[steps].ravel()


def _readers(sources: np.ndarray, count: int) -> np.ndarray:
    """For each input position the entries of ``sources`` that read it, filled up with -1."""
    order = np.argsort(sources, kind="stable")
    order = order[sources[order] >= 0]
    read = sources[order]
    rank = np.arange(len(read)) - np.searchsorted(read, read)
    readers = np.full((count, rank.max(initial=0) + 1), -1)
    readers[read, rank] = order
    return readers
