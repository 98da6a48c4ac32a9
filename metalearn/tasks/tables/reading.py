"""From a table's file, whatever its type, or from a DataFrame, to cells under a header.

pandas and openpyxl are imported on use, to keep ``import metalearn`` quick.
"""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from metalearn.core.errors import InputError, MetalearnError, first_line, listing
from metalearn.tasks.input_format import FoundInputs, InputFormat
from metalearn.tasks.tables.arrays import is_list_of_numbers, numpy_columns, parquet_arrays
from metalearn.tasks.tables.cells import Cells, Columns
from metalearn.tasks.tables.settings import Reading, require_few_cells
from metalearn.tasks.tables.text_files import read_delimited, read_json_lines


def is_frame(source: object) -> bool:
    """Whether it is a table in memory, from pandas or a library like it."""
    return hasattr(source, "columns")


def one_file(source: object) -> object:
    """A list of one path is like that path."""
    if isinstance(source, list) and source and all(isinstance(s, str | Path) for s in source):
        if len(source) > 1:
            raise InputError(f"{listing(source, 3)} are several tables. Give one at a time.")
        return source[0]
    return source


def read_table(source: object, how: Reading) -> Cells:
    """Read a whole file, or take a DataFrame."""
    (cells,) = _parts(one_file(source), how)
    return cells


def read_parts(path: Path, how: Reading) -> Iterator[Cells]:
    return _parts(path, replace(how, in_parts=True))


def _parts(source: object, how: Reading) -> Iterator[Cells]:
    if not isinstance(source, str | Path):
        yield source if isinstance(source, Cells) else Cells("The table", how, _columns(source))
        return
    if not (path := Path(source).expanduser()).is_file():
        raise InputError(f"{path} is not a file. Name a CSV, xlsx, Parquet or JSON Lines table.")
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"PAR1":
            yield from _read_parquet(path, how)
        elif start == b"\x93NUM" or path.suffix.lower() == ".npz":
            yield Cells(path, how, numpy_columns(path, is_archive=start != b"\x93NUM"))
        elif start.startswith(b"PK\x03"):
            from metalearn.tasks.tables.workbooks import read_workbook

            yield read_workbook(path, how)
        elif start == b"\xd0\xcf\x11\xe0":
            raise InputError(f"{path} is an old or a locked workbook. Save it as xlsx or CSV.")
        elif path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
            yield from read_json_lines(path, how)
        else:
            yield from read_delimited(path, how)
    except MetalearnError:
        raise
    except Exception as error:  # a damaged file raises every kind
        raise InputError(
            f"{path} cannot be read as a table ({first_line(error)}). Fix it, or save it again."
        ) from error


def _columns(source: object) -> Columns:
    import pandas as pd

    frame = pd.DataFrame(source)
    frame = frame.reset_index(drop=set(frame.index.names) <= {None, "", *frame.columns})
    for title, cells in frame.items():
        if cells.dtype.kind in "iuf" and not cells.hasnans:
            yield title, cells.to_numpy()
        else:  # a column with gaps becomes objects, because float64 would round long ids
            yield title, cells.astype(object).where(cells.notna(), "").tolist()


def _read_parquet(path: Path, how: Reading) -> Iterator[Cells]:
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        first = next(file.iter_batches(1), None)
        size = how.rows_in_a_part(1 if first is None else first.nbytes // 8)
        if (count := file.metadata.num_rows) <= size:
            require_few_cells(path, count * file.metadata.num_columns)
            lists = [field.name for field in file.schema_arrow if is_list_of_numbers(field.type)]
            others = [name for name in file.schema_arrow.names if name not in lists]
            frame = file.read(others if lists else None).to_pandas(integer_object_nulls=True)
            yield Cells(path, how, chain(_columns(frame), parquet_arrays(path, lists, count)))
            return
        # pandas stores an index that counts evenly as a range, and not as a column.
        indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
        ranges, done = [each for each in indexes if isinstance(each, dict) and each["name"]], 0
        for batch in file.iter_batches(size, use_threads=False):
            frame, rows = batch.to_pandas(integer_object_nulls=True), np.arange(len(batch)) + done
            for each in ranges:
                frame[each["name"]] = each["start"] + each["step"] * rows
            yield Cells(path, how, _columns(frame), done + 1)
            done += len(batch)


class TableReader(InputFormat):
    """A format whose inputs may come from a table."""

    @abstractmethod
    def open_table(self, source: object, **options: str | None) -> Cells:
        """Return the table's cells, which ``read`` takes in place of the table."""

    def open_parts(self, source: Path, **options: str | None) -> Iterator[object]:
        """Yield inputs for ``read`` that hold the file's rows in turn. By default, the file."""
        yield source

    def find_inputs(self, paths: Sequence[str]) -> FoundInputs:
        return ((Path(path), {}) for path in paths)


def settled_parts(
    read: Callable[[], Iterator[Cells]], survey: Callable[[Cells], object]
) -> Iterator[Cells]:
    """Yield parts that read numbers and dates as the whole table would.

    A cell may show a column's decimal mark or form of dates only in a late part, so a first pass
    lets ``survey`` parse every part.
    """
    first, second, unfit = next(parts := read()), next(parts, None), defaultdict[str, set[str]](set)
    if second is None:
        yield first
        return
    for cells in chain([first, second], parts):
        cells.unfit = unfit
        survey(cells)
    for cells in read():
        cells.unfit = unfit
        yield cells


def parts_of(inputs: InputFormat, source: object, **options: str | None) -> Iterator[object]:
    """What ``find_inputs`` found, in parts if it is a table."""
    if isinstance(inputs, TableReader) and isinstance(source, Path):
        return inputs.open_parts(source, **options)
    return iter([source])


def table_of(inputs: InputFormat, source: object, **options: str | None) -> Cells:
    """The table that holds some inputs, for ``predict --keep``."""
    if not isinstance(inputs, TableReader):
        raise InputError("--keep copies a table's columns, but this predictor takes other files.")
    return inputs.open_table(source, **options)
