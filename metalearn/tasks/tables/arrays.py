"""Columns whose cells are arrays, such as fingerprints, embeddings and sensor windows."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from metalearn.core.errors import InputError, first_line
from metalearn.tasks.files import require_modest_zip

MOST_ARRAY_BYTES = 8 * 2**30
_ROWS_AT_A_TIME = 4096
_FIX = "Give every row an array of numbers of the same shape"


class ArrayCells:
    """It is read only if it is used, and keeps its own compact type.

    Args:
        read: Returns the array of all the rows, or with ``is_by_row`` of the rows that it is given.
    """

    def __init__(
        self, count: int, read: Callable[..., np.ndarray], is_by_row: bool = False
    ) -> None:
        self.count, self._read, self._is_by_row = count, read, is_by_row
        self._values: np.ndarray | None = None

    def rows(self, kept: np.ndarray) -> np.ndarray:
        if self._values is None:
            found = self._read(np.flatnonzero(kept)) if self._is_by_row else self._read()
            found = found if len(found) == kept.sum() else found[kept]
            if found.dtype.kind not in "biuf" or not found[0].size:
                raise InputError(f"An array holds {found.dtype} of shape {found.shape}. {_FIX}.")
            self._values = for_torch(found)
        return self._values


def for_torch(array: np.ndarray) -> np.ndarray:
    """In the machine's byte order, and in a type that torch has operators for."""
    kind = array.dtype.str[1:]
    return array.astype(
        {"b1": "u1", "u2": "i4", "u4": "i8", "u8": "f8"}.get(kind, kind), copy=False
    )


def as_array_cells(cells: Any, where: str, folder: Path | None) -> ArrayCells | None:
    """A column of lists of numbers, or of the names of ``.npy`` files in a table's ``folder``."""
    if isinstance(cells, ArrayCells):
        return cells
    first = next((cell for cell in cells if not (isinstance(cell, str) and cell == "")), None)
    if isinstance(first, list | tuple | np.ndarray) and _holds_numbers(first):
        return ArrayCells(len(cells), partial(_stacked, cells, where, _from_list), True)
    if isinstance(first, str) and first.strip().endswith(".npy"):
        read = partial(_from_file, folder or Path())
        return ArrayCells(len(cells), partial(_stacked, cells, where, read), True)
    return None


def is_list_of_numbers(kind: Any) -> bool:
    """Whether an Arrow type is a list of numbers, or of such lists."""
    if not hasattr(kind, "value_type") or pa.types.is_dictionary(kind):
        return False
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, is_list_of_numbers
    return any(test(kind.value_type) for test in tests)


def read_parquet_lists(path: Path, name: str) -> np.ndarray:
    from pyarrow import parquet

    with parquet.ParquetFile(path) as file:
        batches = file.iter_batches(_ROWS_AT_A_TIME, columns=[name], use_threads=False)
        return _filled(_from_arrow(batches, f"{path}: {name!r}"), file.metadata.num_rows, name)


def read_array(path: Path) -> np.ndarray:
    try:
        return np.load(path, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} cannot be read as an array ({first_line(error)}).") from error


def numpy_columns(path: Path, is_archive: bool) -> list[tuple[str, Any]]:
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
        raise InputError(f"{path} must hold arrays with one row for each example, not {shapes}.")
    return [(name, _column(array)) for name, array in named.items()]


def _column(array: np.ndarray) -> Any:
    if math.prod(array.shape[1:]) > 1:
        return ArrayCells(len(array), lambda: array)
    if (array := array.reshape(-1)).dtype.kind == "f":
        return np.where(np.isnan(array), "", array.astype(object))
    return array if array.dtype.kind in "iu" else array.astype(str).tolist()


def _holds_numbers(cell: Any) -> bool:
    if isinstance(cell, list | tuple | np.ndarray):
        return len(cell) > 0 and _holds_numbers(cell[0])
    return isinstance(cell, int | float | np.number | np.bool_)


def _from_list(cell: Any) -> np.ndarray:
    array = np.asarray(cell)
    return np.array(array.tolist(), np.float64) if array.dtype == object else array


def _from_file(folder: Path, cell: Any) -> np.ndarray:
    return np.load(folder / str(cell).strip(), allow_pickle=False)


def _stacked(
    cells: Sequence[Any], where: str, read: Callable[[Any], np.ndarray], rows: np.ndarray
) -> np.ndarray:
    def parts() -> Iterator[np.ndarray]:
        for row in rows:
            try:
                yield read(cells[row])[None]
            except (OSError, ValueError) as error:
                raise InputError(f"{where}, row {row + 1}: {first_line(error)}. {_FIX}.") from error

    return _filled(parts(), len(rows), where)


def _from_arrow(batches: Iterator[Any], where: str) -> Iterator[np.ndarray]:
    done = 0
    for batch in batches:
        values, shape = batch.column(0), [batch.num_rows]
        while hasattr(values.type, "value_type"):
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
