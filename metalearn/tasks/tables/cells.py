"""A table's columns, by name, as text, numbers or dates."""

import logging
import unicodedata
from bisect import bisect
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from metalearn.core.errors import InputError, listing, require_choice, suggestion
from metalearn.core.names import name_key
from metalearn.core.wording import setting
from metalearn.tasks.tables.arrays import ArrayCells, as_array_cells

log = logging.getLogger(__name__)

MISSING = ["", "na", "n/a", "nan", "null", "none", "#n/a", "-", "?", ".", "\u2013", "\u2014"]
SPACERS = " '\u00a0\u202f\u2019"
#: pandas would also take a bare year or 20240131, which are numbers here.
ISO_DATE = r"\d{4}([-/]\d\d|[-/.]\d\d?[-/.]\d\d?([T ][\d:.]+ ?(Z|[-+][\d:]+)?)?)"
_MOST_SHOWN = 20


class Cells:
    """The rows below a header. A cell is a number if its file stores it as one, or else text.

    Attributes:
        names: The columns' names, as the header has them.
        unnamed: The columns, counted from 1, that hold values but have no name.
        lines: Each row's line in its file. Where none are given, an empty row counts as a row.
        skipped: The lines that are empty or repeat the header.
    """

    def __init__(
        self,
        origin: str,
        columns: Any,
        lines: Any = None,
        delimiter: str = "",
        *,
        of_texts: bool = False,
        folder: Path | None = None,
    ) -> None:
        titled = [(" ".join(str(title).split()), cells) for title, cells in columns]
        found = {t: as_array_cells(cells, f"{origin}: {t!r}", folder) for t, cells in titled}
        self._arrays = {title: cells for title, cells in found.items() if cells is not None}
        table = [(title, _tidied(cells)) for title, cells in titled]
        is_filled = np.any([cells != "" for _, cells in table], axis=0) | (lines is None)
        kept = is_filled & ~np.all([cells == title for title, cells in table if title], axis=0)
        kept |= of_texts and len(table) == 1
        if not kept.any():
            raise InputError(f"{origin} has no rows below a header.")
        lines = np.array(lines or range(1, len(kept) + 1))
        self.origin, self._delimiter = origin, delimiter
        self.lines, self.skipped = lines[kept], lines[~kept]
        self.names = [title for title, _ in table if title]
        self.unnamed = [n for n, (title, c) in enumerate(table, 1) if not title and any(c != "")]
        self._kept = kept
        self._columns = {title: cells[kept] for title, cells in table}
        self._titles: dict[str, list[str]] = {}
        for title in self.names:
            self._titles.setdefault(name_key(title), []).append(title)

    def __contains__(self, name: str) -> bool:
        return name_key(name) in self._titles

    def title(self, name: str) -> str:
        """The column's name as the header has it."""
        if name not in self:
            hint = suggestion(name, self.names).replace("Choose from", "It has")
            raise InputError(f"{self.origin} has no column {name!r}. {hint}")
        alike = self._titles[name_key(name)]
        if len(matches := [title for title in alike if title == name] or alike) > 1:
            raise InputError(f"{self.origin} has the columns {listing(matches)}. Rename one.")
        return matches[0]

    def where(self, name: str, row: int) -> str:
        """Name a cell and its content, for the start of a message."""
        return f"{self.origin}, line {self.lines[row]}: {self.texts(name)[row]!r} in {name!r}"

    def texts(self, name: str) -> list[str]:
        """The cells without spaces at their ends. An empty cell is an empty string."""
        cells = self._columns[self.title(name)].tolist()
        return [str(c).removesuffix(".0") if isinstance(c, float) else str(c) for c in cells]

    def holds_arrays(self, name: str) -> bool:
        return self.title(name) in self._arrays

    def arrays(self, name: str) -> np.ndarray:
        """An array column, with a row for each of the table's, in its stored type."""
        if not self.holds_arrays(name):
            raise InputError(f"{self.where(name, 0)} is not an array. Give a list of numbers.")
        return self._arrays[self.title(name)].rows(self._kept)

    def written(self, name: str) -> Any:
        """The text cells as an Arrow array, with nulls for stored numbers and missing values."""
        if (column := self._columns[self.title(name)]).dtype != object:
            return pa.nulls(len(column), pa.large_string())
        texts = pa.array([c if isinstance(c, str) else "" for c in column], pa.large_string())
        texts = pc.if_else(pc.is_in(pc.utf8_lower(texts), pa.array(MISSING)), None, texts)
        return pc.replace_substring(texts, "\u2212", "-")

    def settle_mark(self, names: list[str], given: str | None, trained: str | None = None) -> None:
        """Set ``mark``, the decimal mark, if it is given or these columns show it."""
        if given is not None:
            require_choice("decimal", given, (".", ","))
        self._marks, self._trained_mark = given or ".,", trained
        self._readings = {
            self.title(n): _readings(self.written(n), self._marks)
            for n in names
            if not self.holds_arrays(n)
        }
        self._shown = {mark for r in self._readings.values() if len(r) == 1 for mark in r}
        self.mark = given or (min(self._shown) if len(self._shown) == 1 else None)

    def holds_numbers(self, name: str) -> bool:
        """Whether ``settle_mark`` found only numbers and gaps in the column."""
        return bool(self._readings.get(self.title(name)))

    def numbers(self, name: str, kind: str = "number", advice: str = "") -> np.ndarray:
        """A column whose mark is settled, in float64, with NaN for gaps and dates as days."""
        column = self._columns[self.title(name)]
        values = self._days(name) if kind == "date" else self._parsed(name, advice).copy()
        is_stored = column.dtype != object or np.array([not isinstance(c, str) for c in column])
        values[is_stored] = column[is_stored]
        if (infinite := np.isinf(values)).any():
            raise InputError(f"{self.where(name, int(infinite.argmax()))} is not finite. Empty it.")
        return values

    def _days(self, name: str) -> np.ndarray:
        import pandas as pd  # slow to import

        texts = pd.Series(self.texts(name))
        iso = texts.where(texts.str.fullmatch(ISO_DATE))
        moments = pd.to_datetime(iso, format="ISO8601", errors="coerce", utc=True)
        if (wrong := moments.isna() & ~texts.str.lower().isin(MISSING)).any():
            raise InputError(f"{self.where(name, wrong.argmax())} is not a date like 2024-12-31.")
        since_1970 = moments.dt.tz_localize(None).to_numpy() - np.datetime64(0, "D")
        return since_1970 / np.timedelta64(1, "D")

    def _parsed(self, name: str, advice: str) -> np.ndarray:
        if not (readings := self._readings[self.title(name)]):
            texts, marks = self.written(name), self._marks
            row = bisect(range(len(texts)), 0, key=lambda n: not _readings(texts[: n + 1], marks))
            fault = "is not a number like the others. Write plain numbers, and dates as 2024-12-31"
            raise InputError(f"{self.where(name, row)} {fault}.{advice}")
        point, *comma = readings.values()
        if not comma or not (differs := (point != comma[0]) & ~np.isnan(point)).any():
            return point
        row, usual = int(differs.argmax()), "," if self._delimiter == ";" else "."
        own = "," if "," in self.texts(name)[row] else "."
        if self.mark:
            is_doubtful = self.mark not in (own, usual)
        else:
            is_as_trained = self._delimiter in (",", ";") or self._trained_mark in (None, own)
            if self._shown or own != usual or not is_as_trained:
                fault = f"may have a decimal or a thousands mark. To settle it, {_decimal_fix()}"
                raise InputError(f"{self.where(name, row)} {fault}")
            # Beside 987, the number 1.234 may well be above a thousand.
            is_doubtful = own != self._trained_mark and (own == "," or any(point[~differs] >= 100))
        values = readings[self.mark or own]
        self._readings[self.title(name)] = {self.mark or own: values}  # so that it warns once
        if is_doubtful:
            where = self.where(name, row)
            fix = _decimal_fix()
            log.warning("%s is read as %g. If that is wrong, %s", where, values[row], fix)
        return values


def _readings(texts: Any, marks: Any) -> dict[str, np.ndarray]:
    """The texts as numbers, under each decimal mark that fits them all."""
    readings = {}
    for mark in marks if len(texts) <= 100 else _readings(texts[:100], marks):  # to fail early
        plain, group = texts, f"[{'.,'.replace(mark, '')}{SPACERS}]"
        # Thousands marks are removed only from where they belong, so that 1,5 is never 15.
        grouped = rf"^[-+]?[1-9]\d{{0,2}}({group}\d{{3}})+([{mark}]\d*)?([eE][-+]?\d+)?$"
        if pc.any(has_groups := pc.match_substring_regex(texts, grouped)).as_py():
            plain = pc.if_else(has_groups, pc.replace_substring_regex(texts, group, ""), texts)
        if mark == ",":
            plain = pc.replace_substring(pc.replace_substring(plain, ".", "?"), ",", ".")
        with suppress(pa.ArrowInvalid):
            readings[mark] = plain.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return readings


def _tidied(column: Any) -> np.ndarray:
    if isinstance(column, ArrayCells):
        return np.full(column.count, "[...]", object)
    is_numeric = isinstance(column, np.ndarray) and column.dtype != object
    return column if is_numeric else np.array([_tidied_cell(cell) for cell in column], object)


def _tidied_cell(cell: Any) -> Any:
    if isinstance(cell, str):
        return unicodedata.normalize("NFC", cell.strip())
    if isinstance(cell, np.ndarray) and cell.size > _MOST_SHOWN:
        return "[...]"
    is_number = isinstance(cell, int | float | Decimal | np.number) and not isinstance(cell, bool)
    return cell if is_number else str(cell).removesuffix(" 00:00:00")


def _decimal_fix() -> str:
    return f"set {setting('data.decimal')} to . or ,"
