"""Columns whose cells are arrays, such as fingerprints, embeddings and sensor windows."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa

from metalearn.core.errors import InputError, first_line, quoted
from metalearn.tasks.files import require_modest_zip

MOST_ARRAY_BYTES = 8 * 2**30
_ROWS_AT_A_TIME = 4096
_LIST_TYPES = pa.ListType, pa.LargeListType, pa.FixedSizeListType
_FIX = "Give every row an array of numbers of the same shape"


@dataclass
class ArrayCells:
    """A column of arrays, which is read only if it is used, and keeps its own compact type.

    Args:
        read: Takes the numbers of some rows, and returns those rows or all of them.
        lists: Reads the cells as lists of labels, which unlike arrays may differ in length.
    """

    count: int
    read: Callable[[np.ndarray], np.ndarray]
    lists: Callable[[], list[object]] | None = None
    _values: np.ndarray | None = None

    def rows(self, kept: np.ndarray) -> np.ndarray:
        if self._values is None:
            found = self.read(np.flatnonzero(kept))
            if found.dtype.kind not in "biuf" or not found[0].size:
                raise InputError(f"An array holds {found.dtype} of shape {found.shape}. {_FIX}.")
            self._values = for_torch(found if len(found) == kept.sum() else found[kept])
        return self._values


RawColumn: TypeAlias = ArrayCells | np.ndarray | Sequence[object]


def for_torch(array: np.ndarray) -> np.ndarray:
    """Convert to the machine's byte order, and to a type that torch has operators for."""
    kind = array.dtype.str[1:]
    wider = {"b1": "u1", "u2": "i4", "u4": "i8", "u8": "f8"}
    return array.astype(wider.get(kind, kind), copy=False)


def as_array_cells(cells: RawColumn, origin: str | Path, title: str) -> ArrayCells | None:
    """Recognise a column of lists of numbers, or of ``.npy`` files beside the table."""
    if isinstance(cells, ArrayCells):
        return cells
    first = next((cell for cell in cells if not (isinstance(cell, str) and cell == "")), None)
    is_file = isinstance(first, str) and first.strip().endswith(".npy")
    if not (is_file or (isinstance(first, list | tuple | np.ndarray) and _holds_numbers(first))):
        return None
    where = f"{origin}: {quoted(title)}"

    def read(row: int) -> np.ndarray:
        try:
            if is_file:
                return np.load(Path(origin).parent / str(cells[row]).strip(), allow_pickle=False)
            array = np.asarray(cells[row])
            return np.array(array.tolist(), np.float64) if array.dtype == object else array
        except (OSError, ValueError, EOFError, TypeError) as error:
            raise InputError(f"{where}, row {row + 1}: {first_line(error)}. {_FIX}.") from error

    return ArrayCells(
        len(cells), lambda rows: _filled((read(r)[None] for r in rows), len(rows), where)
    )


def is_list_of_numbers(kind: pa.DataType) -> bool:
    """Whether an Arrow type is a list of numbers, or of such lists."""
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, is_list_of_numbers
    return isinstance(kind, _LIST_TYPES) and any(test(kind.value_type) for test in tests)


def parquet_arrays(path: Path, names: list[str], count: int) -> list[tuple[str, ArrayCells]]:
    from pyarrow import parquet

    def arrays(name: str, rows: np.ndarray) -> np.ndarray:
        with parquet.ParquetFile(path) as file:
            batches = file.iter_batches(_ROWS_AT_A_TIME, columns=[name], use_threads=False)
            where = f"{path}: {quoted(name)}"
            return _filled(_from_arrow(batches, where), count, where)

    def lists(name: str) -> list[object]:
        return parquet.read_table(path, columns=[name]).column(0).to_pylist()

    return [(n, ArrayCells(count, partial(arrays, n), partial(lists, n))) for n in names]


def read_array(path: Path) -> np.ndarray:
    try:
        return np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} cannot be read as an array ({first_line(error)}).") from error


def numpy_columns(path: Path, is_archive: bool) -> list[tuple[str, RawColumn]]:
    """An ``.npz`` file's arrays; a structured array's fields; or a matrix's columns 0, 1, ..."""
    if is_archive:
        require_modest_zip(path)
        with np.load(path, allow_pickle=False) as archive:
            named = {name: array for name, array in archive.items() if array.ndim}
    elif (whole := np.load(path, allow_pickle=False)).dtype.names:
        named = {name: whole[name] for name in whole.dtype.names}
    else:
        named = {str(at): column for at, column in enumerate(np.moveaxis(whole, 1, 0))}
    if len({len(array) for array in named.values()}) != 1:
        shapes = {name: array.shape for name, array in named.items()}
        raise InputError(
            f"{path} must hold arrays with one row for each example, not {quoted(shapes)}."
        )
    return [(name, _column(array)) for name, array in named.items()]


def _column(array: np.ndarray) -> RawColumn:
    if math.prod(array.shape[1:]) > 1:
        return ArrayCells(len(array), lambda rows: array)
    if (array := array.reshape(-1)).dtype.kind == "f":
        return np.where(np.isnan(array), "", array.astype(object))
    if array.dtype.kind in "iu":
        return array
    array = np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    return (array if array.dtype.kind == "c" else array.astype(str)).tolist()


def _holds_numbers(cell: object) -> bool:
    if isinstance(cell, list | tuple | np.ndarray):
        return len(cell) > 0 and _holds_numbers(cell[0])
    return isinstance(cell, int | float | np.number | np.bool_)


def _from_arrow(batches: Iterator[pa.RecordBatch], where: str) -> Iterator[np.ndarray]:
    done = 0
    for batch in batches:
        values, shape = batch.column(0), [batch.num_rows]
        while isinstance(values.type, _LIST_TYPES):
            lengths = values.value_lengths().fill_null(-1).to_numpy()
            if (is_odd := (lengths != lengths[0]) | (lengths < 1)).any():
                row = done + is_odd.argmax() // math.prod(shape[1:]) + 1
                raise InputError(f"{where} is empty or has another length in row {row}. {_FIX}.")
            values, shape = values.flatten(), [*shape, int(lengths[0])]
        done += batch.num_rows
        yield values.to_numpy(zero_copy_only=False).reshape(shape)


def _filled(parts: Iterator[np.ndarray], count: int, where: str) -> np.ndarray:
    """Concatenate without holding the parts, so that the data is in memory only once."""
    first = next(parts)
    if count * first[0].nbytes > MOST_ARRAY_BYTES:
        raise InputError(f"{where} is above the limit of {MOST_ARRAY_BYTES >> 30} GB. Use a part.")
    whole = np.empty((count, *first.shape[1:]), first.dtype)
    whole[: (done := len(first))] = first
    for part in parts:
        if part.shape[1:] != first.shape[1:]:
            raise InputError(
                f"{where} has the shape {part.shape[1:]} in row {done + 1}, but {first.shape[1:]} "
                f"before. {_FIX}."
            )
        whole = whole.astype(np.promote_types(whole.dtype, part.dtype), copy=False)
        whole[done : done + len(part)] = part
        done += len(part)
    return whole
