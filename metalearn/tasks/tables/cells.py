"""A table's columns, by name, as text or as numbers."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from metalearn.core.errors import InputError, listing, suggestion
from metalearn.tasks.names import name_key

_MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a", "-", "?", ".", "\u2013", "\u2014")
_SPACERS = " '\u00a0\u202f\u2019"
_NUMBERS = {
    mark: "[-+]?(?:"
    f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}{_SPACERS}][0-9]{{3}})+)(?:[{mark}][0-9]*)?"
    f"|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    for mark, group in (".,", ",.")
}
_ISO_DATE = r"[0-9]{4}[-/][0-9]{2}(?:[-/][0-9]{2}(?:[T ][0-9:.]+(?:Z|[-+][0-9:]+)?)?)?"
# Amounts, percentages and local dates, which must not pass for categories.
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NUMBER_LIKE = (
    f"[-+($€£ ]*[0-9][-0-9.,:/{_SPACERS}]*(?:[-)%$€£{_SPACERS}]*| [A-Za-z°µ/]{{1,4}})"
    f"|[-0-9. ]*{_MONTH}[-0-9., ]*[0-9]{{2}}"
)


class Cells:
    """The rows below a header, without repeats of the header.

    Args:
        has_blank_lines: Empty rows are only layout, as in a text file or a sheet.

    Attributes:
        names: The columns, as the header has them.
        lines: Each row's number in its file.
        used: The columns that may show which decimal mark the file has.
        trained_mark: That of the file which a model was trained on.
    """

    def __init__(
        self,
        frame: Any,
        header: Iterable[Any],
        origin: str,
        *,
        first_line: int,
        decimal: str | None,
        has_blank_lines: bool = True,
    ) -> None:
        self.origin, self._decimal = origin, decimal
        self.delimiter: str | None = None
        self.trained_mark: str | None = None
        titles = [" ".join(str(title).split()) for title in header]
        columns = [_tidied(frame.iloc[:, place]) for place in range(frame.shape[1])]
        filled = np.array([_is_filled(column) for column in columns]).reshape(
            len(columns), len(frame)
        )
        if (too_long := filled[len(titles) :].any(0)).any():
            raise InputError(
                f"{origin}, line {first_line + too_long.argmax()} has more cells than the header. "
                "Put quotes around a value that holds the delimiter."
            )
        named = [(title, column) for title, column in zip(titles, columns, strict=False) if title]
        repeats = np.all([(column == title).to_numpy(bool) for title, column in named], axis=0)
        kept = (filled.any(0) | (not has_blank_lines)) & ~repeats
        if not kept.any():
            raise InputError(f"{origin} has no rows below a header.")
        self.used = self.names = [title for title, _ in named]
        self.lines = first_line + np.flatnonzero(kept)
        self._columns = [column[kept].reset_index(drop=True) for _, column in named]

    def __contains__(self, name: str) -> bool:
        return name_key(name) in map(name_key, self.names)

    def title(self, name: str) -> str:
        """The column's name as the header has it."""
        matches = [title for title in self.names if name_key(title) == name_key(name)]
        matches = [title for title in matches if title == name] or matches
        if not matches:
            hint = suggestion(name, self.names).replace("Choose from", "It has")
            raise InputError(f"{self.origin} has no column {name!r}. {hint}")
        if len(matches) > 1:
            raise InputError(f"{self.origin} has the columns {listing(matches)}. Rename one.")
        return matches[0]

    def texts(self, name: str) -> list[str]:
        """As typed, but for spaces at the ends. An empty cell is an empty string."""
        column = self._column(name)
        return (
            [_as_text(value) for value in column.tolist()]
            if _is_native(column)
            else column.tolist()
        )

    def labels(self, name: str) -> np.ndarray:
        """``texts``, where a word such as NA is empty too among numbers, but not among codes."""
        missing = _MISSING if self.kind(name) == "number" and not self.has_codes(name) else ()
        return np.array(["" if t.lower() in missing else t for t in self.texts(name)], object)

    def has_codes(self, name: str) -> bool:
        """Such as 007."""
        return any(re.fullmatch("0[0-9]+", text) for text in self.present(name))

    @property
    def mark(self) -> str | None:
        """The decimal mark, if it is given or the numbers show it."""
        return self._decimal or (self._marks_in_use[0] if len(self._marks_in_use) == 1 else None)

    def present(self, name: str) -> set[str]:
        """The different texts that do not stand for a missing number, in lower case."""
        return {text.lower() for text in set(self.texts(name))} - set(_MISSING)

    def kind(self, name: str) -> str:
        """``"number"``, ``"date"`` or ``"text"``, by most of the column's cells."""
        column = self._column(name)
        if _is_native(column):
            return "number"
        present = column[~_is_missing(column)]
        if present.str.fullmatch(_ISO_DATE).mean() > 0.5:
            return "date"
        pattern = "|".join(f"(?:{form})" for form in (*_NUMBERS.values(), _NUMBER_LIKE))
        return "text" if _signed(present).str.fullmatch(pattern).mean() <= 0.5 else "number"

    def numbers(self, name: str, kind: str = "number") -> np.ndarray:
        """float64, with NaN where a value is missing. A date counts in days since 1970."""
        column = self._column(name)
        if _is_native(column) and kind == "number":
            values = column.to_numpy(np.float64, copy=True)
        else:
            column = column.map(_as_text).astype(str) if _is_native(column) else column
            present = _signed(column[~_is_missing(column)])
            values = np.full(len(column), np.nan)
            values[present.index] = (self._days if kind == "date" else self._parsed)(name, present)
        if np.isinf(values).any():
            self._refuse(name, int(np.isinf(values).argmax()), "is not finite. Empty the cell")
        return values

    def _column(self, name: str) -> Any:
        return self._columns[self.names.index(self.title(name))]

    def _days(self, name: str, texts: Any) -> np.ndarray:
        import pandas as pd

        iso = texts.where(texts.str.fullmatch(_ISO_DATE))
        moments = pd.to_datetime(iso, format="ISO8601", errors="coerce", utc=True)
        if moments.isna().any():
            self._refuse(name, moments.isna().idxmax(), "is not a date. Write it as 2024-12-31")
        return ((moments - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(np.float64)

    def _parsed(self, name: str, texts: Any) -> np.ndarray:
        fits = {mark: texts.str.fullmatch(_NUMBERS[mark]) for mark in self._decimal or _NUMBERS}
        marks = [mark for mark in fits if fits[mark].all()]
        if not marks:
            self._refuse(
                name,
                max(fits.values(), key=lambda fit: fit.sum()).idxmin(),
                "is not a number like the others. Write plain numbers, and dates as 2024-12-31; "
                "or, for a feature that does not give the order, list it in data.categorical",
            )
        if len(marks) > 1 and (unclear := texts.str.contains("[.,]")).any():
            marks = [self._mark_for(name, unclear.idxmax())]
        plain = texts.str.replace(f"[{_SPACERS}{'.,'.replace(marks[0], '')}]", "", regex=True)
        return plain.str.replace(",", ".").astype(float).to_numpy()

    def _mark_for(self, name: str, row: int) -> str:
        """Whether 1.234 and 1,234 are near one or above a thousand."""
        if self.mark is not None:
            return self.mark
        guess = "," if "," in self._column(name)[row] else "."
        is_usual = (guess == ",") == (self.delimiter == ";")
        is_as_trained = self.delimiter in (",", ";") or self.trained_mark in (None, guess)
        if not self._marks_in_use and is_usual and is_as_trained:
            return guess
        self._refuse(name, row, "may have a decimal or a thousands mark. Set decimal to '.' or ','")

    @cached_property
    def _marks_in_use(self) -> list[str]:
        marks: set[str] = set()
        for column in map(self._column, self.used):
            if not _is_native(column):
                present = _signed(column[~_is_missing(column)])
                fitting = [m for m, form in _NUMBERS.items() if present.str.fullmatch(form).all()]
                marks.update(fitting if len(fitting) == 1 else ())
        return sorted(marks)

    def _refuse(self, name: str, row: int, fault: str) -> NoReturn:
        value = self.texts(name)[row]
        raise InputError(f"{self.origin}, line {self.lines[row]}: {value!r} in {name!r} {fault}.")


def _is_native(column: Any) -> bool:
    return column.dtype.kind in "iuf"


def _is_filled(column: Any) -> np.ndarray:
    return (column.notna() if _is_native(column) else column != "").to_numpy(bool)


def _is_missing(texts: Any) -> Any:
    return texts.str.lower().isin(_MISSING)


def _signed(texts: Any) -> Any:
    return texts.str.replace("\u2212", "-")


def _as_text(value: Any) -> str:
    if isinstance(value, float):
        return "" if np.isnan(value) else re.sub(r"\.0$", "", repr(value))
    return str(value).removesuffix(" 00:00:00") if not isinstance(value, str) else value


def _tidied(column: Any) -> Any:
    """Numbers stay numbers, where the file stores them so. All else becomes text."""
    from pandas.api.types import infer_dtype

    if column.dtype == object:
        is_list = column.map(lambda value: isinstance(value, np.ndarray | list)).astype(bool)
        column = column.mask(is_list, column[is_list].map(str))
        present = column[column.notna() & (column != "")]
        if infer_dtype(present) in ("integer", "floating", "mixed-integer-float"):
            column = column.where(column != "").infer_objects()
    if _is_native(column):
        return column.astype(float) if column.isna().any() else column
    if infer_dtype(column) != "string":
        column = column.astype(object).map(_as_text, na_action="ignore")
    return column.fillna("").astype(str).str.strip().str.normalize("NFC")
