"""From an xlsx workbook to cells under a header."""

import io
import re
from itertools import chain
from pathlib import Path
from typing import Any

import openpyxl  # type: ignore[import-untyped]
from openpyxl.utils.escape import unescape  # type: ignore[import-untyped]

from metalearn.core.errors import InputError, require_choice
from metalearn.core.wording import setting
from metalearn.tasks.files import require_modest_zip
from metalearn.tasks.tables.cells import Cells, Uncalculated, columns_of
from metalearn.tasks.tables.settings import Reading, require_few_cells


def read_workbook(path: Path, how: Reading) -> Cells:
    require_modest_zip(path)
    values, formulas = (
        openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=data_only)
        for data_only in (True, False)
    )
    for page in (*values.worksheets, *formulas.worksheets):
        page.reset_dimensions()  # some programs state a wrong size
    titles = [page.title for page in values.worksheets]
    if (sheet := how.options.get("sheet")) is not None:
        require_choice("sheet", str(sheet), titles)
        titles = [str(sheet)]
    ranks = {title: how.rank_header(values[title].values) for title in titles}
    best, *rivals = sorted(ranks, key=lambda title: -ranks[title][0])
    if rivals and ranks[rivals[0]][0] == ranks[best][0] > 0:
        fix = f"To choose one, set {setting('data.sheet')}"
        raise InputError(f"{path} has the columns in both {best!r} and {rivals[0]!r}. {fix}.")
    cells, header = list(formulas[best].rows), -ranks[best][2]
    if places := [(c.row - 1, c.column - 1) for c in chain(*cells) if c.data_type == "f"]:
        cells = list(values[best].rows)
    require_few_cells(path, len(cells) * (width := max(map(len, cells), default=0)))
    rows = [[*(_value_of(c, how) for c in row), *[""] * (width - len(row))] for row in cells]
    # A program that does not calculate stores no result for a formula, or 0 for every one.
    results = [(row, at) for row, at in places if cells[row][at].data_type == "n"]
    has_results = any(rows[row][at] for row, at in results)
    for row, at in results:
        if rows[row][at] == "" or not has_results:
            rows[row][at] = Uncalculated(rows[row][at])
    # A read-only sheet does not list its merged ranges, and the other kind holds far more memory.
    with values[best]._get_source() as xml:
        ranges = re.findall(rb'<(?:\w+:)?mergeCell ref="([A-Z0-9:]+)"', xml.read())
    for merged in () if how.legacy else ranges:
        left, top, right, bottom = openpyxl.utils.range_boundaries(merged.decode())
        if header + 1 < top <= len(rows) and left <= width:
            value = rows[top - 1][left - 1]
            right = left if isinstance(value, str) else min(right, width)  # a wide text is a note
            for below in rows[top - 1 : bottom]:
                below[left - 1 : right] = [value] * (right - left + 1)
    while rows and all(value == "" for value in rows[-1]):
        rows.pop()
    return Cells(path, how, columns_of(rows[header:]), range(header + 2, len(rows) + 1))


def _value_of(cell: Any, how: Reading) -> object:
    if cell.value is None or cell.data_type == "e":
        return ""
    # openpyxl leaves escapes such as _x000D_, for a carriage return, in the text.
    return unescape(cell.value) if isinstance(cell.value, str) and not how.legacy else cell.value
