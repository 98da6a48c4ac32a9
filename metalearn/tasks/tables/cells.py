"""A table's columns, by name, as text, numbers or dates."""

import ast
import logging
import re
import unicodedata
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from itertools import compress, zip_longest
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metalearn.core.errors import InputError, listing, quoted, require_choice, suggestion
from metalearn.core.names import name_key
from metalearn.core.targets.base import Label
from metalearn.core.targets.labels import label_sets
from metalearn.core.wording import setting
from metalearn.tasks.splits import Findings
from metalearn.tasks.tables.arrays import ArrayCells, RawColumn, as_array_cells
from metalearn.tasks.tables.settings import Reading
from metalearn.tasks.tables.spellings import (
    MISSING,
    YEAR_FIRST,
    date_readings,
    number_readings,
    split_unit,
)

log = logging.getLogger(__name__)

Columns: TypeAlias = Iterable[tuple[object, RawColumn]]

#: A list of texts or of whole numbers, as pandas, NumPy or JSON writes it into a cell.
_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?[0-9]++"""
_WRITTEN_LIST = re.compile(rf"\[\s*+(?:(?:{_ITEM})[\s,]*+)*+\]")


class Unusable(str):
    """Stands for a cell that is neither a number nor a text. Only labels use a list's items."""

    fault = "is not a single number or text. Write one value in each cell"
    items: Iterable[object] | None = None


class Uncalculated(Unusable):
    fault = "is a formula without its result. Open the file in a spreadsheet program and save it"


class Cells:
    """The rows below a header. A cell is a number if its file stores it as one, or else text.

    Args:
        lines: Each row's line, or else the first row's number if an empty row counts as a row.

    Attributes:
        names: The columns' names, as the header has them.
        unnamed: The columns, counted from 1, that hold values but have no name.
        lines: Each row's line in its file.
        findings: What was found in the table, and what was left out of it.
        unfit: The decimal marks and forms of dates that some cell of each column rules out. The
            parts of one table share it.
        spellings: The unit, or the form of the dates, of each column that has been read with one.
    """

    def __init__(
        self, origin: str | Path, how: Reading, columns: Columns, lines: Sequence[int] | int = 1
    ) -> None:
        self.origin, self.how, self.findings = origin, how, Findings()
        self.legacy, self.label_separator = how.legacy, how.options.get("label_separator")
        titled = [(" ".join(str(title).split()), cells) for title, cells in columns]
        self._arrays = {t: as_array_cells(cells, origin, t) for t, cells in titled}
        table = [(t, _tidied(cells, how.legacy)) for t, cells in titled]
        is_filled = np.any([cells != "" for _, cells in table], axis=0) | isinstance(lines, int)
        kept = is_filled & ~np.all([cells == title for title, cells in table if title], axis=0)
        kept |= how.of_texts and len(table) == 1
        if not kept.any():
            raise InputError(f"{origin} has no rows below a header.")
        numbers = lines + np.arange(len(kept)) if isinstance(lines, int) else np.array(lines)
        self._kept, self.lines, self._skipped = kept, numbers[kept], numbers[~kept].tolist()
        self.names = [title for title, _ in table if title]
        self.unnamed = [n for n, (title, c) in enumerate(table, 1) if not title and any(c != "")]
        self.spellings: dict[str, str] = {}
        self.unfit = defaultdict[str, set[str]](set)
        self._columns = {title: cells[kept] for title, cells in table}
        self._unchecked = {title for title, cells in table if cells.dtype == object}
        self._titles: dict[str, list[str]] = {}
        for title in self.names:
            self._titles.setdefault(name_key(title), []).append(title)

    def __contains__(self, name: str) -> bool:
        return name_key(name) in self._titles

    def title(self, name: str) -> str:
        """The column's name as the header has it."""
        if name not in self:
            hint = suggestion(name, self.names).replace("Choose from", "It has")
            raise InputError(f"{self.origin} has no column {quoted(name)}. {hint}")
        alike = self._titles[name_key(name)]
        if len(matches := [title for title in alike if title == name] or alike) > 1:
            raise InputError(f"{self.origin} has the columns {listing(matches)}. Rename one.")
        return matches[0]

    def where(self, name: str, row: int | np.integer) -> str:
        """Name a cell and its content, for the start of a message."""
        cell = _as_text(self._columns[self.title(name)].item(row))
        return f"{self.origin}, line {self.lines[row]}: {quoted(cell)} in {quoted(name)}"

    def report_skipped(self) -> None:
        """Name the lines that are empty or repeat the header, where each row gets an answer."""
        if lines := listing(self._skipped):
            log.warning("%s has no input in lines %s, so they get no answer.", self.origin, lines)

    def texts(self, name: str) -> list[str]:
        """The cells without spaces at their ends. An empty cell is an empty string."""
        return list(map(_as_text, self._column(name).tolist()))

    def label_lists(self, name: str) -> Sequence[Label] | None:
        """Each row's labels, or ``None`` if the column has no lists and no separator is given."""
        cells = self._columns[title := self.title(name)].tolist()
        items = [cell.items if isinstance(cell, Unusable) else None for cell in cells]
        has_lists = any(own is not None for own in items)
        if (stored := self._arrays[title]) and not has_lists:
            cells = list(
                compress(stored.lists(), self._kept) if stored.lists else self.arrays(name)
            )
        elif has_lists and not self.legacy:
            cells = [c if own is None else list(own) for c, own in zip(cells, items, strict=True)]
        elif not self.legacy and (lists := _written_lists(cells)):
            cells = lists
        elif self.label_separator is None:
            return None
        else:
            cells = self.texts(name)
        return label_sets(cells, self.label_separator)

    def labels(self, name: str) -> Sequence[Label]:
        """Each row's class, with ``""`` for a missing one, or else a tuple of its labels."""
        return self.label_lists(name) or self.texts(name)

    def holds_arrays(self, name: str) -> bool:
        return self._arrays[self.title(name)] is not None

    def arrays(self, name: str) -> np.ndarray:
        """An array column, with a row for each of the table's, in its stored type."""
        if (found := self._arrays[self.title(name)]) is None:
            raise InputError(f"{self.where(name, 0)} is not an array. Give a list of numbers.")
        return found.rows(self._kept)

    def comparable(self, name: str) -> np.ndarray | list[int]:
        """A value for each row, which is equal where the cells are."""
        if self.holds_arrays(name):
            return [hash(array.tobytes()) for array in self.arrays(name)]
        return self._columns[name]

    def written(self, name: str) -> pa.Array:
        """The text cells, with nulls for stored numbers and missing values."""
        if (column := self._columns[self.title(name)]).dtype != object:
            return pa.nulls(len(column), pa.large_string())
        texts = pa.array([c if isinstance(c, str) else "" for c in column], pa.large_string())
        texts = pc.if_else(pc.is_in(pc.utf8_lower(texts), pa.array(MISSING)), None, texts)
        return pc.replace_substring(texts, "\u2212", "-")

    def settle_mark(self, names: list[str], trained: str | None = None) -> None:
        """Parse these columns, and set ``mark`` to the decimal mark if it is given or evident."""
        if (given := self.how.options.get("decimal")) is not None:
            require_choice("decimal", given, (".", ","))
        self._marks, self._trained_mark, self._readings = given or ".,", trained, {}
        for title in (self.title(name) for name in names if not self.holds_arrays(name)):
            readings = number_readings(texts := self.written(title), marks := self._marks_of(title))
            if not (readings or self.legacy or self._is_stored(title).any()):
                texts, self.spellings[title] = split_unit(texts)
                readings = number_readings(texts, marks)
            self.unfit[title] |= set(marks) - set(readings or marks)
            self._readings[title] = readings
        self._shown = {mark for r in self._readings.values() if len(r) == 1 for mark in r}
        self.mark = given or (min(self._shown) if len(self._shown) == 1 else None)

    def holds_numbers(self, name: str) -> bool:
        """Whether ``settle_mark`` found only numbers and gaps in the column."""
        return bool(self._readings.get(self.title(name)))

    def numbers(self, name: str, advice: str = "") -> np.ndarray:
        """A column that ``settle_mark`` has parsed, in float64 with NaN for gaps."""
        column, is_stored = self._column(name), self._is_stored(name)
        values = self._parsed(self.title(name), advice).copy()
        values[is_stored] = column[is_stored]
        if (infinite := np.isinf(values)).any():
            raise InputError(f"{self.where(name, infinite.argmax())} is not finite. Empty it.")
        return values

    def days(self, name: str, trained_form: str | None = None) -> np.ndarray:
        """A column of dates as days since 1970, in the one form that fits all of its cells."""
        form, days = (fitting := self._fitting_dates(name, trained_form)).popitem()
        if form in ("", trained_form):
            return days
        for other in fitting.values():
            if (differs := (other != days) & ~np.isnan(days)).any():
                fault = "can be read as two different dates. Write dates as 2024-12-31"
                raise InputError(f"{self.where(name, differs.argmax())} {fault}.")
        self.spellings[self.title(name)] = "" if fitting else form
        return days

    def survey(self, numeric: Sequence[str], date_forms: Mapping[str, str | None]) -> None:
        """After ``settle_mark``: refuse cells that are no numbers, and add dates to ``unfit``."""
        for name in (name for name in numeric if not self.holds_numbers(name)):
            self.numbers(name)
        for name, trained_form in date_forms.items():
            self._fitting_dates(name, trained_form)

    def _marks_of(self, title: str) -> str:
        return "".join(mark for mark in self._marks if mark not in self.unfit[title])

    def _fitting_dates(self, name: str, trained_form: str | None) -> dict[str, np.ndarray]:
        """The days under each form that fits. ISO's form or the trained one needs no others."""
        texts, fitting, first_wrong = self.texts(name), dict[str, np.ndarray](), 0
        is_given = np.array([text.lower() not in MISSING for text in texts])
        unfit = self.unfit[self.title(name)]
        for form, days in (pair for pair in date_readings(texts) if pair[0] not in unfit):
            if (is_wrong := np.isnan(days) & is_given).any():
                first_wrong = max(first_wrong, int(is_wrong.argmax()))
                unfit.add(form)
            elif form in ("", trained_form):
                return {form: days}
            # 31/12/24 also fits 2031-12-24, but such a reading scatters the dates over decades.
            elif form != YEAR_FIRST or all(
                np.nanstd(days) <= np.nanstd(d) for d in fitting.values()
            ):
                fitting[form] = days
            else:
                unfit.add(form)
        if not fitting:
            raise InputError(f"{self.where(name, first_wrong)} is not a date like 2024-12-31.")
        return fitting

    def _column(self, name: str) -> np.ndarray:
        """The cells. Those that cannot be used matter only now that their column is."""
        column = self._columns[title := self.title(name)]
        if title in self._unchecked:
            self._unchecked.remove(title)
            for row in [row for row, cell in enumerate(column) if isinstance(cell, Unusable)][:1]:
                self.how.doubt(f"{self.where(name, row)} {column[row].fault}.")
        return column

    def _is_stored(self, name: str) -> np.ndarray:
        """Which cells the file stores as numbers."""
        if (column := self._columns[self.title(name)]).dtype != object:
            return np.ones(len(column), bool)
        return np.array([not isinstance(cell, str) for cell in column])

    def _parsed(self, title: str, advice: str) -> np.ndarray:
        if not (readings := self._readings[title]):
            texts, marks = self.written(title), self._marks_of(title)
            rows = range(len(texts))
            row = bisect(
                rows, 0, key=lambda n: not number_readings(split_unit(texts[: n + 1])[0], marks)
            )
            fault = "is not a number like the others. Use one unit, and write dates as 2024-12-31"
            raise InputError(f"{self.where(title, row % len(texts))} {fault}.{advice}")
        point, *comma = readings.values()
        if not comma or not (differs := (point != comma[0]) & ~np.isnan(point)).any():
            return point
        # What is left are cells such as 1.234 and 1,234, which fit both marks.
        row, usual = differs.argmax(), "," if self.how.delimiter == ";" else "."
        own = "," if "," in self._columns[title][row] else "."
        where, fix = self.where(title, row), f"set {setting('data.decimal')} to . or ,"
        fault = f"{where} may have a decimal or a thousands mark. To settle it, {fix}"
        if not self.mark:
            is_as_trained = self.how.delimiter in (",", ";") or self._trained_mark in (None, own)
            if self._shown or own != usual or not is_as_trained:
                raise InputError(fault)
            if own != self._trained_mark and any(point[~differs] >= 100):
                self.how.doubt(fault)  # beside 987, 1.234 may well be above a thousand
        values = readings[mark := self.mark or own]
        self._readings[title] = {mark: values}  # so that it is reported once
        if mark not in (own, usual) or (not self.mark and own == "," != self._trained_mark):
            log.warning("%s is read as %g. If that is wrong, %s", where, values[row], fix)
        return values


def columns_of(rows: Iterable[Sequence[object]]) -> Columns:
    """The columns of rows whose first is the header."""
    return ((column[0], column[1:]) for column in zip_longest(*rows, fillvalue=""))


def _as_text(cell: object) -> str:
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def _written_lists(cells: list[object]) -> list[object] | None:
    """The items, if every cell is a written list. Pairs of numbers may name ranges, as [0, 5]."""
    if not all(isinstance(c, str) and (not c or _WRITTEN_LIST.fullmatch(c)) for c in cells):
        return None
    rows = [re.findall(_ITEM, str(cell)) for cell in cells]
    if all(not c or re.fullmatch(r"\[-?\d+\W+\d+\]", str(c)) for c in cells):
        return None
    return [[ast.literal_eval(x) if x[0] in "'\"" else x for x in row] for row in rows]


def _tidied(column: RawColumn, legacy: bool) -> np.ndarray:
    if isinstance(column, ArrayCells):
        return np.array([Unusable("[...]")] * column.count, object)
    if isinstance(column, np.ndarray) and column.dtype != object:
        return np.asarray(column)
    return np.array([_tidied_cell(cell, legacy) for cell in column], object)


def _tidied_cell(cell: object, legacy: bool) -> object:
    if legacy and isinstance(cell, bytes | timedelta):
        return str(cell).removesuffix(" 00:00:00")
    if isinstance(cell, bytes):  # some Parquet writers do not mark their strings as UTF-8
        with suppress(UnicodeDecodeError):
            cell = cell.decode()
    if isinstance(cell, str):
        return cell if isinstance(cell, Unusable) else unicodedata.normalize("NFC", cell.strip())
    if isinstance(cell, timedelta):
        return cell / timedelta(days=1)
    if isinstance(cell, list | tuple | set | frozenset | np.ndarray):
        # Numbers print slowly. An array of texts keeps its text, which may name a legacy class.
        has_numbers = isinstance(cell, np.ndarray) and cell.dtype != object
        listed = Unusable("[...]" if has_numbers else cell)
        listed.items = cell
        return listed
    if isinstance(cell, Iterable | complex):
        return Unusable(cell)
    is_number = isinstance(cell, int | float | Decimal | np.number) and not isinstance(cell, bool)
    return cell if is_number else str(cell).removesuffix(" 00:00:00")
