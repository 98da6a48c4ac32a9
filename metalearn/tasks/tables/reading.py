"""From CSV, TSV, Parquet, xlsx, JSON Lines or NumPy files to cells under a header.

pandas and openpyxl are imported on use, to keep ``import metalearn`` quick.
"""

import importlib.util
import io
import json
import logging
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from statistics import mode
from types import ModuleType
from typing import Any

from charset_normalizer import from_bytes

from metalearn.core.errors import InputError, MetalearnError, first_line, listing, require_choice
from metalearn.core.names import name_key
from metalearn.core.wording import setting
from metalearn.tasks.files import require_modest_zip
from metalearn.tasks.input_format import InputFormat
from metalearn.tasks.tables.arrays import (
    ArrayCells,
    is_list_of_numbers,
    numpy_columns,
    read_parquet_lists,
)
from metalearn.tasks.tables.cells import Cells

log = logging.getLogger(__name__)

MOST_CELLS = 500_000_000
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def _own_csv_parser() -> ModuleType:
    """A separate instance of the csv module, so that allowing long cells affects no other code."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(parser := importlib.util.module_from_spec(spec))
    parser.field_size_limit(2**31 - 1)
    return parser


_csv = _own_csv_parser()


def read_table(
    source: Any,
    *,
    expected: Collection[str],
    encoding: str | None = None,
    sheet: str | None = None,
    of_texts: bool = False,
) -> Cells:
    """Read a file, or take a DataFrame. The header is the row with the most ``expected`` names.

    With ``of_texts``, every line of a single column is one text, even an empty one.
    """
    if isinstance(source, Cells):
        return source
    if not isinstance(source, str | Path):
        return _from_frame(source, "The table")
    if not (path := Path(source).expanduser()).is_file():
        raise InputError(
            f"{path} is not a file. Name a CSV, TSV, Parquet, xlsx or JSON Lines table."
        )
    names = set(map(name_key, expected))
    try:
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"PAR1":
            return _from_parquet(path)
        if start == b"\x93NUM" or path.suffix.lower() == ".npz":
            return Cells(str(path), numpy_columns(path, is_archive=start != b"\x93NUM"))
        if start.startswith(b"PK\x03"):
            return _from_workbook(path, names, sheet, of_texts)
        if start == b"\xd0\xcf\x11\xe0":
            raise InputError(f"{path} is an old or a locked workbook. Save it as xlsx or CSV.")
        if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
            return _from_json_lines(path, encoding)
        return _from_text(path, names, encoding, of_texts)
    except MetalearnError:
        raise
    except Exception as error:  # a damaged file raises every kind
        raise InputError(
            f"{path} cannot be read as a table ({first_line(error)}). Fix it, or save it again."
        ) from error


def _header_among(
    rows: Iterable[Sequence[Any]], names: set[str], of_texts: bool
) -> tuple[int, int, int]:
    """Rank the likeliest row: by how many of the names it has, by its other words, and by place."""
    keys = ({name_key(cell or "") for cell in row} for row in islice(rows, 50))
    words = ({key for key in row if key in names or any(map(str.isalpha, key))} for row in keys)
    # Every row of texts has words, so they say nothing about a row that has a name.
    ranks = (
        (len(row & names), 0 if of_texts and row & names else len(row - names), -place)
        for place, row in enumerate(words)
    )
    return max(ranks, default=(0, 0, 0))


def _from_frame(source: Any, origin: str, arrays: Any = (), folder: Path | None = None) -> Cells:
    import pandas as pd

    frame = pd.DataFrame(source)
    frame = frame.reset_index(drop=set(frame.index.names) <= {None, "", *frame.columns})
    # A column with gaps becomes objects, because float64 would round long ids.
    columns = [
        (title, cells.to_numpy())
        if cells.dtype.kind in "iuf" and not cells.hasnans
        else (title, cells.astype(object).where(cells.notna(), "").tolist())
        for title, cells in frame.items()
    ]
    return Cells(origin, [*columns, *arrays], folder=folder)


def _from_parquet(path: Path) -> Cells:
    from pyarrow import parquet

    facts = parquet.read_metadata(path)
    if facts.num_rows * facts.num_columns > MOST_CELLS:
        raise InputError(f"{path} is above the limit of {MOST_CELLS:,} cells. Use a part of it.")
    fields = parquet.read_schema(path)
    lists = [field.name for field in fields if is_list_of_numbers(field.type)]
    table = parquet.read_table(
        path, columns=[n for n in fields.names if n not in lists] if lists else None
    )
    arrays = [(n, ArrayCells(facts.num_rows, partial(read_parquet_lists, path, n))) for n in lists]
    return _from_frame(table.to_pandas(integer_object_nulls=True), str(path), arrays, path.parent)


def _from_workbook(path: Path, names: set[str], sheet: str | None, of_texts: bool) -> Cells:
    from openpyxl import load_workbook  # type: ignore[import-untyped]

    require_modest_zip(path)
    values, formulas = (
        load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=data_only)
        for data_only in (True, False)
    )
    pages = {page.title: page for page in values.worksheets}
    if sheet is not None:
        require_choice("sheet", str(sheet), pages)
        pages = {str(sheet): pages[str(sheet)]}
    for title in pages:
        for book in (values, formulas):
            book[title].reset_dimensions()  # some programs state a wrong size
    ranks = {title: _header_among(page.values, names, of_texts) for title, page in pages.items()}
    best, *rivals = sorted(ranks, key=lambda title: -ranks[title][0])
    if rivals and ranks[rivals[0]][0] == ranks[best][0] > 0:
        fix = f"To choose one, set {setting('data.sheet')}"
        raise InputError(f"{path} has the columns in both {best!r} and {rivals[0]!r}. {fix}.")
    cells = list(formulas[best].rows)
    if places := [(c.row - 1, c.column - 1) for c in chain(*cells) if c.data_type == "f"]:
        cells = list(values[best].rows)
    results = [cells[row][at] for row, at in places if cells[row][at].data_type == "n"]
    # A program that does not calculate stores no result for a formula, or 0 for every one.
    has_results = any(cell.value for cell in results)
    if unknown := [c.coordinate for c in results if c.value is None or not has_results]:
        fix = "If they have a value, open the file in a spreadsheet program and save it"
        log.warning(
            "%s stores nothing or 0 for the formulas in %s. %s.", path, listing(unknown), fix
        )
    rows = [["" if c.value is None or c.data_type == "e" else c.value for c in r] for r in cells]
    while rows and all(value == "" for value in rows[-1]):
        rows.pop()
    lines = range(2 - ranks[best][2], len(rows) + 1)
    return Cells(
        str(path),
        _columns_of(rows[-ranks[best][2] :]),
        lines,
        of_texts=of_texts,
        folder=path.parent,
    )


def _columns_of(rows: list[Any]) -> Iterator[tuple[Any, Any]]:
    return ((column[0], column[1:]) for column in zip_longest(*rows, fillvalue=""))


def _from_json_lines(path: Path, encoding: str | None) -> Cells:
    rows = {}
    for number, line in enumerate(_decoded(path, encoding).lstrip("\ufeff").split("\n"), 1):
        if line.strip():
            with suppress(ValueError):
                rows[number] = json.loads(line, parse_constant=lambda _: None)
            if not isinstance(rows.get(number), dict):
                raise InputError(f"{path}, line {number} is not a JSON object. Write one a line.")
    names = dict.fromkeys(chain(*rows.values()))
    columns = ((n, ["" if (c := r.get(n)) is None else c for r in rows.values()]) for n in names)
    return Cells(str(path), columns, list(rows), of_texts=True, folder=path.parent)


def _from_text(path: Path, names: set[str], encoding: str | None, of_texts: bool) -> Cells:
    # The last line is ours. It comes out as an empty row unless a quote is left open.
    text = [*io.StringIO(_decoded(path, encoding).replace("\ufeff", ""), newline=None), "\n"]
    rows_by = partial(_csv.reader, text, skipinitialspace=True)
    marks = "\x1f;\t,|" if of_texts else ";\t,|"  # the first is for a single column
    ranks = {mark: _header_among(rows_by(delimiter=mark), names, of_texts) for mark in marks}
    reader = rows_by(delimiter=(delimiter := max(ranks, key=ranks.__getitem__)))
    header = next(islice(reader, -ranks[delimiter][2], None))
    width, end, rows, sizes = len(header), reader.line_num, {}, {}
    for row in reader:
        start, end = end + 1, reader.line_num
        if row and end == len(text):
            raise InputError(f"{path}, line {start} opens a quote that is never closed. Fix it.")
        lines = text[start - 1 : end]
        are_rows = end > start and all(line.count(delimiter) >= width - 1 for line in lines)
        if are_rows and not (of_texts and _is_well_quoted(lines, delimiter)):
            log.warning(
                "%s: quotes join lines %d to %d into one row. Check them.", path, start, end
            )
        if "".join(row[width:]).strip():
            fix = "Put quotes around a value that holds the delimiter"
            raise InputError(f"{path}, line {start} has more cells than the header. {fix}.")
        rows[start] = row[:width]
        if any(row[1:]):
            sizes[start] = len(row)
    # Blank lines at the end are only layout, but in a single column they may be missing values.
    while rows and not rows[last := next(reversed(rows))] and (width > 1 or last == len(text)):
        del rows[last]
    usual = mode(sizes.values() or [width])
    if odd := listing(line for line, size in sizes.items() if size != usual):
        log.warning("%s: lines %s do not have %d cells, so they may be shifted.", path, odd, usual)
    columns = _columns_of([header, *rows.values()])
    return Cells(
        str(path),
        columns,
        list(rows),
        delimiter if width > 1 else "",
        of_texts=of_texts,
        folder=path.parent,
    )


def _is_well_quoted(lines: list[str], delimiter: str) -> bool:
    with suppress(_csv.Error):
        return bool(list(_csv.reader(lines, delimiter=delimiter, strict=True)))
    return False


def _decoded(path: Path, encoding: str | None) -> str:
    if encoding:
        return path.read_text(str(encoding))
    # A sample of one character turns off the ranking by language, which misreads valid UTF-8.
    sample: Any = {"steps": 1, "chunk_size": 1, "threshold": 100, "preemptive_behaviour": False}
    found = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, **sample).best()
    fix = f"set {setting('data.encoding')}"
    if found is None or "\0" in str(found):
        raise InputError(f"{path} is not text in a known encoding. Save it as UTF-8, or {fix}.")
    if found.encoding == "cp1252":
        log.warning("%s is not UTF-8, so it is read as Windows-1252. If it is not, %s.", path, fix)
    return str(found)


class TableReader(InputFormat):
    """A format whose inputs may come from a table."""

    @abstractmethod
    def open_table(self, source: object, **options: Any) -> Cells:
        """Return the table's cells, which ``read`` takes in place of the table."""


def table_of(inputs: InputFormat, source: object, **options: Any) -> Cells:
    """The table that holds some inputs, for ``predict --keep``."""
    if not isinstance(inputs, TableReader):
        raise InputError("--keep copies a table's columns, but this predictor takes other files.")
    return inputs.open_table(source, **options)
