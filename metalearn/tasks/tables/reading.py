"""From CSV, TSV, Parquet or xlsx to cells under a header.

pandas is imported on use, to keep ``import metalearn`` quick.
"""

import codecs
import csv
import io
import logging
import zipfile
from collections.abc import Collection, Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from metalearn.core.errors import InputError, MetalearnError, first_line, require_choice
from metalearn.tasks.archives import require_modest_zip
from metalearn.tasks.names import name_key
from metalearn.tasks.tables.cells import Cells

log = logging.getLogger(__name__)

MOST_CELLS = 500_000_000
_ROWS_SEARCHED = 50
_DELIMITERS = (";", "\t", ",", "|")
_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".parquet", ".pq", ".xlsx", ".xlsm")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def read_table(
    source: Any,
    *,
    expected: Collection[str],
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Cells:
    """Read a file, or take a DataFrame. The header is the row with the most ``expected`` names."""
    import pandas as pd

    if decimal is not None:
        require_choice("decimal", decimal, (".", ","))
    if not isinstance(source, str | Path):
        frame = pd.DataFrame(source)
        frame = frame.reset_index(drop=not any(frame.index.names))
        return Cells(
            frame, frame.columns, "The table", first_line=1, decimal=decimal, has_blank_lines=False
        )
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name a CSV, TSV, Parquet or xlsx table.")
    with path.open("rb") as file:
        start = file.read(4)
    try:
        if start == b"PAR1":
            return _from_parquet(path, decimal)
        if start.startswith(b"PK\x03"):
            return _from_workbook(path, expected, decimal, sheet)
        if start == b"\xd0\xcf\x11\xe0":
            raise InputError(f"{path} is an old or a locked workbook. Save it as xlsx or CSV.")
        return _from_text(path, expected, decimal, encoding)
    except MetalearnError:
        raise
    except (ValueError, LookupError, OSError, SyntaxError, csv.Error, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read as a table ({first_line(error)}). Mend it, or save it again."
        ) from error


def _header_among(rows: Iterable[Sequence[Any]], expected: Collection[str]) -> tuple[int, int, int]:
    """The likeliest row: how many of the names it has, how many others, and minus its place."""
    wanted = set(map(name_key, expected))
    keys = ({name_key(cell) for cell in row} - {""} for row in islice(rows, _ROWS_SEARCHED))
    words = ({key for key in row if key in wanted or any(map(str.isalpha, key))} for row in keys)
    ranks = ((len(row & wanted), len(row - wanted), -place) for place, row in enumerate(words))
    return max(ranks, default=(0, 0, 0))


def _from_parquet(path: Path, decimal: str | None) -> Cells:
    import pandas as pd
    from pyarrow import parquet

    facts = parquet.read_metadata(path)
    if facts.num_rows * facts.num_columns > MOST_CELLS:
        raise InputError(
            f"{path} has more than the limit of {MOST_CELLS:,} cells. Use a part of it."
        )
    frame = pd.read_parquet(path)
    frame = frame.reset_index(drop=not any(frame.index.names))
    return Cells(
        frame, frame.columns, str(path), first_line=1, decimal=decimal, has_blank_lines=False
    )


def _from_workbook(
    path: Path, expected: Collection[str], decimal: str | None, sheet: str | None
) -> Cells:
    import pandas as pd

    require_modest_zip(path)
    with pd.ExcelFile(path, engine="openpyxl") as book:
        options: dict[str, Any] = {"header": None, "dtype": object, "na_filter": False}
        names = list(map(str, book.sheet_names))
        if sheet is not None:
            require_choice("sheet", str(sheet), names)
        headers = {
            name: _header_among(
                pd.read_excel(book, name, nrows=_ROWS_SEARCHED, **options).to_numpy(), expected
            )
            for name in (names if sheet is None else [str(sheet)])
        }
        best, *rivals = sorted(headers, key=lambda name: -headers[name][0])
        if rivals and headers[rivals[0]][0] == headers[best][0] > 0:
            raise InputError(
                f"{path} has the columns in both {best!r} and {rivals[0]!r}. Set sheet."
            )
        frame, place = pd.read_excel(book, best, **options), -headers[best][2]
    header: Any = frame.iloc[place] if len(frame) else []
    return Cells(frame.iloc[place + 1 :], header, str(path), first_line=place + 2, decimal=decimal)


def _from_text(
    path: Path, expected: Collection[str], decimal: str | None, encoding: str | None
) -> Cells:
    import pandas as pd

    text = io.StringIO(_decoded(path, encoding), newline=None)

    def rows(delimiter: str) -> Any:
        text.seek(0)
        return csv.reader(text, delimiter=delimiter, skipinitialspace=True)

    headers = {delimiter: _header_among(rows(delimiter), expected) for delimiter in _DELIMITERS}
    delimiter = max(headers, key=headers.__getitem__)
    reader = rows(delimiter)
    header: list[str] = next(islice(reader, -headers[delimiter][2], None), [])
    # The first row sets the width. Spare columns let Cells name a row that is too long.
    frame = pd.read_csv(
        io.StringIO(delimiter * (2 * len(header) + 1) + "\n" + text.read()),
        sep=delimiter,
        header=None,
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    ).iloc[1:]
    cells = Cells(frame, header, str(path), first_line=reader.line_num + 1, decimal=decimal)
    cells.delimiter = delimiter if len(header) > 1 else None
    return cells


def _decoded(path: Path, encoding: str | None) -> str:
    content = path.read_bytes()
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode(encoding or ("utf-16" if is_wide else "utf-8"))
    except UnicodeDecodeError:
        if encoding or is_wide:
            raise
        log.warning("%s is not UTF-8, so it is read as Windows-1252. If not, set encoding.", path)
        text = content.decode("cp1252")
    if "\0" in text:
        raise InputError(
            f"{path} is not text in a known encoding. Save it as UTF-8, or set encoding."
        )
    return text.removeprefix("\ufeff")
