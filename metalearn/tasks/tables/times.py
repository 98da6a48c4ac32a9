"""A table's order column: reading its times, and checking that they make series."""

from typing import NamedTuple

import numpy as np

from metalearn.core.errors import InputError, quoted
from metalearn.core.wording import setting
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.columns import kind_of
from metalearn.tasks.timeline import Frequency

#: Dates that are also numbers. %j fits a week's number too.
_NUMERIC_DATES = ("%m.%Y", "%Y.%m", "%m%Y", "%d%m%Y", "%m%d%Y", "%Y.%j")
_UNPADDED_DATES = ("%Y%m", "%Y%m%d", "%Y%j")


def order_in(cells: Cells, name: str, decimal: str | None, form: str | None = None) -> np.ndarray:
    """The order column's values. Dates that look like numbers and sort wrongly are refused."""
    import pandas as pd  # slow to import

    if kind_of(cells, name) == "date":
        return cells.days(name, form)
    values = cells.numbers(name)
    rows = np.argsort(values, kind="stable")[: np.isfinite(values).sum()]
    texts = pd.Series(cells.texts(name))[rows].drop_duplicates().str.replace(",", ".")
    forms = [*_NUMERIC_DATES, *(_UNPADDED_DATES if texts.str.len().nunique() > 1 else ())]
    if texts.str.match("0[0-9]").any():  # without a leading zero, 10.23 is an ordinary number
        forms += "%m.%y", "%d.%m", "%d%m%y", "%m%d%y"
    for form in () if decimal else forms:
        dates = pd.to_datetime(texts, format=form, errors="coerce")
        if dates.dt.year.between(1900, 2100).all() and not dates.is_monotonic_increasing:
            cells.how.doubt(
                f"{cells.where(name, (dates < dates.cummax()).idxmax())} looks like a date, and "
                "as a number it would be out of order. Write dates as 2024-12 or 2024-12-31. If "
                f"these are numbers, set {setting('data.decimal')} to their decimal mark."
            )
            break
    return values


class SortedRows(NamedTuple):
    """Rows of a table, sorted by series and time, with each one's series and time."""

    rows: np.ndarray
    names: list[str]
    series: np.ndarray
    times: np.ndarray


def require_steps(cells: Cells, order: str, found: SortedRows, frequency: Frequency | None) -> None:
    """Refuse two rows of a series at one time, and with a frequency a row between its steps."""
    rows, names, series, times = found
    for at in np.flatnonzero((np.diff(series) == 0) & (np.diff(times) == 0))[:1]:
        raise InputError(
            f"{cells.where(order, rows[at + 1])} occurs twice for {quoted(names[series[at]])}: "
            f"line {cells.lines[rows[at]]} has it too. A series has one row at each time, so "
            "combine those rows, or give them different series' names."
        )
    for at in np.flatnonzero(frequency.misplaced(times, series))[:1] if frequency else ():
        raise InputError(
            f"{cells.where(order, rows[at])} does not follow the row before it in "
            f"{quoted(names[series[at]])} by whole steps of {frequency}. Correct the time. If the "
            "times are irregular, number each series' rows and train on those numbers."
        )
