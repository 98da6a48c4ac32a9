"""Which input rows each output row of the C++ kernel reads."""

import math

import numpy as np

from metalearn.execution.cpu.patches import Geometry, pixels_read

_NO_TAP = np.iinfo(np.int32).min
#: The rows of a slab: few enough to stay in the cache, and to share out among threads.
_SLAB_ROWS = 384


class Table:
    """Output row ``targets[i]`` reads input row ``sources[i] + offsets[segment, tap]``.

    Neighbouring rows form a slab. Its rows are sorted into segments, whose rows have the same
    offsets and lack the same taps.

    Attributes:
        fields: The addresses and sizes that make up the kernel's ``Table``.
    """

    def __init__(self, reads: np.ndarray, inputs: int, count: int) -> None:
        """``reads`` holds, for each output row of one example and each tap, an input row or -1."""
        bases = reads.max(1, initial=0)
        offsets = np.where(reads < 0, _NO_TAP, reads - bases[:, None])
        patterns, kinds = np.unique(offsets, axis=0, return_inverse=True)
        self.rows, self.taps = count * len(reads), reads.shape[1]
        self.slabs = math.ceil(self.rows / _SLAB_ROWS)
        slabs = np.arange(self.rows) * self.slabs // self.rows
        groups = slabs * len(patterns) + np.tile(kinds.ravel(), count)
        targets = np.argsort(groups, kind="stable")
        segments, starts = np.unique(groups[targets], return_index=True)
        arrays = (
            (bases + inputs * np.arange(count)[:, None]).ravel()[targets],
            targets,
            np.append(starts, self.rows),
            patterns[segments % len(patterns)],
            np.searchsorted(segments // len(patterns), np.arange(self.slabs + 1)),
        )
        self._arrays = [np.ascontiguousarray(array, np.int32) for array in arrays]
        self.fields = (*(array.ctypes.data for array in self._arrays), self.slabs, self.taps)


def forward_table(geometry: Geometry, count: int) -> Table:
    return Table(_reads(geometry), math.prod(geometry.size), count)


def transposed_table(geometry: Geometry, count: int) -> Table:
    """For each input pixel and tap, the one output position that reads it, if any."""
    reads = _reads(geometry)
    positions, taps = np.nonzero(reads >= 0)
    readers = np.full((math.prod(geometry.size), reads.shape[1]), -1)
    readers[reads[positions, taps], taps] = positions
    return Table(readers, len(reads), count)


def _reads(geometry: Geometry) -> np.ndarray:
    return pixels_read(geometry, 1).reshape(-1, math.prod(geometry.kernel))
