"""The C++ convolution as a torch operator, and its tables. Any operand may have a task axis."""

import functools
import hashlib
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.execution.cpu.native.building import built_kernel, has_kernel
from metalearn.execution.cpu.patches import Geometry, pixels_read

#: The three operands of a convolution. ``CONVOLVE`` computes one from the other two, in this order.
OUTPUT, INPUT, WEIGHT = range(3)

# Below this many multiplications, the call from Python costs more than the kernel saves.
_FEWEST_PRODUCTS = 2**18
# The kernel streams a task's whole right matrix for every few rows, so that must stay in the cache.
_LARGEST_MATRIX_BYTES = 2**20
_NO_TAP = np.iinfo(np.int32).min
#: The rows of a slab: few enough to stay in the cache, and to share out among threads.
_SLAB_ROWS = 384

#: The geometry and the number of examples that each ``geometry_number`` stands for.
GEOMETRIES: dict[int, tuple[Geometry, int]] = {}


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


def suits_kernel(like: Tensor, products: int, matrix_size: int) -> bool:
    """Whether the kernel is available and beats torch's, for a job of this size."""
    return (
        products >= _FEWEST_PRODUCTS
        and matrix_size * like.dtype.itemsize <= _LARGEST_MATRIX_BYTES
        and has_kernel(like.dtype, like.device)
    )


def geometry_number(geometry: Geometry, count: int) -> int:
    """The argument of ``CONVOLVE`` that stands for ``count`` examples of this geometry.

    With a list or a string as an argument, each compiled file would need slow C++ headers. The
    number is the same in every process, since compiled code is cached.
    """
    number = int(hashlib.sha256(repr((geometry, count)).encode()).hexdigest()[:15], 16)
    GEOMETRIES[number] = geometry, count
    return number


@functools.lru_cache(maxsize=256)
def _table_for(is_transposed: bool, number: int) -> Table:
    geometry, count = GEOMETRIES[number]
    reads = pixels_read(geometry, 1).reshape(-1, math.prod(geometry.kernel))
    if not is_transposed:
        return Table(reads, math.prod(geometry.size), count)
    # For each input pixel and tap, the one output position that reads it, if any.
    positions, taps = np.nonzero(reads >= 0)
    readers = np.full((math.prod(geometry.size), reads.shape[1]), -1)
    readers[reads[positions, taps], taps] = positions
    return Table(readers, len(reads), count)


def _convolve(wanted: int, first: Tensor, second: Tensor, geometry: int, summed: bool) -> Tensor:
    """The output is (rows, O), the input (pixels, C), and the weight (taps * C, O)."""
    table = _table_for(wanted == INPUT, geometry)
    if wanted == WEIGHT:
        return _correlate(table, second, first, summed)
    matrices = second.unflatten(-2, (table.taps, -1))
    return _multiply(table, first, matrices.mT if wanted == INPUT else matrices)


def _convolved_shape(
    wanted: int, first: Tensor, second: Tensor, geometry: int, summed: bool
) -> Tensor:
    table, lead = _table_for(wanted == INPUT, geometry), () if summed else _task_axis(first, second)
    if wanted == WEIGHT:
        return first.new_empty(*lead, table.taps * second.shape[-1], first.shape[-1])
    width = second.shape[-2] // table.taps if wanted == INPUT else second.shape[-1]
    return first.new_empty(*lead, table.rows, width)


def _task_axis(first: Tensor, second: Tensor) -> tuple[int, ...]:
    return tuple(first.shape[:-2] or second.shape[:-2])


def _multiply(table: Table, left: Tensor, matrices: Tensor) -> Tensor:
    kernel = built_kernel(left.dtype)
    lead, (depth, width) = left.shape[:-2] or matrices.shape[:-3], matrices.shape[-2:]
    if spare := -width % kernel.lanes:
        matrices = F.pad(matrices, (0, spare))
    result, tasks = left.new_empty(*lead, table.rows, width + spare), math.prod(lead)
    threads = min(torch.get_num_threads(), tasks * table.slabs)
    operands = *_fields(left), *_fields(matrices, has_taps=True), *_fields(result)
    kernel.call("multiply", *table.fields, *operands, tasks, depth, width + spare, threads, threads)
    return result[..., :width].contiguous() if spare else result


def _correlate(table: Table, left: Tensor, right: Tensor, summed: bool) -> Tensor:
    kernel = built_kernel(left.dtype)
    lead, depth, width = _task_axis(left, right), left.shape[-1], right.shape[-1]
    if spare := -width % kernel.lanes:
        right = F.pad(right, (0, spare))
    if right.stride(-1) != 1:
        right = right.contiguous()
    # Each part of the rows gets a result of its own, so that no two threads write to one.
    tasks, threads = math.prod(lead), torch.get_num_threads()
    results = 1 if summed else tasks
    each = min(threads // math.gcd(threads, results), table.slabs * tasks // results)
    parts = left.new_empty(results * each, table.taps * depth, width + spare)
    operands = *_fields(left), *_fields(right), *_fields(parts)
    sizes = tasks, depth, width + spare, len(parts), min(threads, len(parts))
    kernel.call("correlate", *table.fields, *operands, *sizes)
    sums = parts if each == 1 else parts.unflatten(0, (results, each)).sum(1)
    return (sums if lead and not summed else sums[0])[..., :width].contiguous()


def _fields(tensor: Tensor, *, has_taps: bool = False) -> tuple[int, ...]:
    """The kernel's ``Operand``: an address, and strides by task, tap, row and column."""
    *outer, row, column = tensor.stride()
    tap = outer.pop() if has_taps else 0
    return tensor.data_ptr(), outer[0] if outer else 0, tap, row, column


torch.library.define(
    "metalearn::convolve",
    "(int wanted, Tensor first, Tensor second, int geometry, bool summed) -> Tensor",
)
torch.library.impl("metalearn::convolve", "cpu", _convolve)
torch.library.register_fake("metalearn::convolve", _convolved_shape)
#: With ``summed``, a weight's gradient is added up over the tasks.
CONVOLVE = torch.ops.metalearn.convolve.default
