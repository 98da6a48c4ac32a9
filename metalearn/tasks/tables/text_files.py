"""From CSV, TSV and JSON Lines files to cells under a header."""

import importlib.util
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice, tee
from pathlib import Path
from statistics import mode
from types import ModuleType

from metalearn.core.errors import InputError, listing
from metalearn.core.wording import setting
from metalearn.tasks.tables.cells import Cells, columns_of
from metalearn.tasks.tables.settings import Reading, require_few_cells


def _own_csv_parser() -> ModuleType:
    """A separate instance of the csv module, so that allowing long cells affects no other code."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(parser := importlib.util.module_from_spec(spec))
    parser.field_size_limit(2**31 - 1)
    return parser


_csv = _own_csv_parser()
_rows = partial(_csv.reader, skipinitialspace=True)
_JSON = json.JSONDecoder(parse_constant=lambda _: None)


def _lines(path: Path, how: Reading) -> Iterator[str]:
    with path.open("rb") as start:
        encoding = how.options.get("encoding") or json.detect_encoding(start.read(4))
    # Before format 3, what was not Unicode was read as Windows-1252.
    may_be_1252 = how.legacy and encoding == "utf-8" and not how.options.get("encoding")
    try:
        with path.open(encoding="latin-1" if may_be_1252 else encoding) as file:
            for line in map(_as_before_format_3, file) if may_be_1252 else file:
                if "\0" in line:
                    raise UnicodeError("a null character")
                yield line.replace("\ufeff", "")
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {encoding.upper()} text. Save it as UTF-8, or name its encoding, such "
            f"as {setting('data.encoding', 'cp1252')} for Windows in Western Europe and the "
            "Americas."
        ) from error


def _as_before_format_3(line: str) -> str:
    with suppress(UnicodeError):
        return line.encode("latin-1").decode()
    return line.encode("latin-1").decode("cp1252")


def read_json_lines(path: Path, how: Reading) -> Iterator[Cells]:
    def objects() -> Iterator[tuple[int, dict[str, object]]]:
        for number, line in enumerate(_lines(path, how), 1):
            row = None
            with suppress(ValueError):
                row = _JSON.decode(line)
            if isinstance(row, dict):
                yield number, row
            elif line.strip():
                raise InputError(f"{path}, line {number} is not a JSON object. Write one a line.")

    # A part may lack some of the keys, so all are collected first.
    if not (names := dict.fromkeys(name for _, row in objects() for name in row)):
        raise InputError(f"{path} has no rows. Write a JSON object in each line.")
    remaining = objects()
    while rows := dict(islice(remaining, how.rows_in_a_part(len(names)))):
        require_few_cells(path, len(names) * len(rows))
        columns = {n: ["" if r.get(n) is None else r[n] for r in rows.values()] for n in names}
        yield Cells(path, replace(how, of_texts=True), columns.items(), list(rows))


def _records(path: Path, how: Reading, mark: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each row's first line number, its cells, and its lines."""
    (lines, copies), start = tee(_lines(path, how)), 1
    # If this further line ends up inside a row, a quote was left open.
    reader = _rows(chain(lines, "\n"), delimiter=mark)
    for row in reader:
        own = list(islice(copies, count := reader.line_num + 1 - start))
        if len(own) == count:
            yield start, row, own
        elif row:
            raise InputError(f"{path}, line {start} opens a quote that is never closed. Fix it.")
        start += count


def read_delimited(path: Path, how: Reading) -> Iterator[Cells]:
    marks = "\x1f;\t,|" if how.of_texts else ";\t,|"  # the first is for a single column

    def rank(mark: str, count: int | None = None) -> tuple[int, int, int]:
        return how.rank_header(islice(_rows(_lines(path, how), delimiter=mark), count))

    ranks = {mark: rank(mark) for mark in marks}
    # Without an expected name, a text with commas would look more like a header than the real one.
    if how.of_texts and not max(ranks.values())[0]:
        first = next((n for n, line in enumerate(_lines(path, how), 1) if line.strip()), 0)
        ranks = {mark: rank(mark, first) for mark in marks}
    delimiter = max(ranks, key=ranks.__getitem__)
    records = islice(_records(path, how, delimiter), -ranks[delimiter][2], None)
    _, header, _ = next(records, (0, [], []))
    width, rows, sizes = len(header), dict[int, list[str]](), dict[int, int]()
    how, size = replace(how, delimiter=delimiter * (width > 1)), how.rows_in_a_part(width)

    def part(*, is_last: bool) -> Cells:
        usual = mode(sizes.values() or [width])
        # The last row may be one of totals, and a text without its label is reported as such.
        checked = () if how.of_texts else list(sizes)[: -1 if is_last else None]
        if odd := listing(number for number in checked if sizes[number] != usual):
            fault = f"do not have {usual} cells, so they may be shifted. Write every delimiter"
            how.doubt(f"{path}: lines {odd} {fault}.")
        require_few_cells(path, width * len(rows))
        return Cells(path, how, columns_of([header, *rows.values()]), list(rows))

    for start, row, own in records:
        are_rows = len(own) > 1 and all(line.count(delimiter) >= width - 1 for line in own)
        if are_rows and not (how.of_texts and _is_well_quoted(own, delimiter)):
            end = start + len(own) - 1
            how.doubt(f"{path}: quotes join lines {start} to {end} into one row. Remove them.")
        if "".join(row[width:]).strip():
            fix = "Put quotes around a value that holds the delimiter"
            raise InputError(f"{path}, line {start} has more cells than the header. {fix}.")
        if len(rows) >= size and "".join(row).strip() and row != header:  # a part needs a row
            yield part(is_last=False)
            rows, sizes = {}, {}
        rows[start] = row[:width]
        if any(row[1:]):
            sizes[start] = len(row)
    # Blank lines at the end are only layout, but in a single column they may be missing values.
    while width > 1 and rows and not rows[last := next(reversed(rows))]:
        del rows[last]
    yield part(is_last=True)


def _is_well_quoted(lines: list[str], delimiter: str) -> bool:
    with suppress(_csv.Error):
        return bool(list(_csv.reader(lines, delimiter=delimiter, strict=True)))
    return False
