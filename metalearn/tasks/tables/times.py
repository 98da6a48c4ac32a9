"""A table's order column: reading its times, and checking that they make series."""

import numpy as np

from metalearn.core.errors import InputError, quoted
from metalearn.core.wording import setting
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.columns import kind_of
from metalearn.tasks.timeline import Frequency

#: Dates that are also numbers. %j fits a week's number too.
_NUMERIC_DATES = ("%m.%Y", "%Y.%m", "%m%Y", "%d%m%Y", "%m%d%Y", "%Y.%j")
_UNPADDED_DATES = ("%Y%m", "%Y%m%d", "%Y%j")


def order_in(cells: Cells, name: str, form: str | None = None) -> np.ndarray:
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
    for form in () if cells.how.options.get("decimal") else forms:
        dates = pd.to_datetime(texts, format=form, errors="coerce")
        if dates.dt.year.between(1900, 2100).all() and not dates.is_monotonic_increasing:
            cells.how.doubt(
                f"{cells.where(name, (dates < dates.cummax()).idxmax())} looks like a date, and "
                "as a number it would be out of order. Write dates as 2024-12 or 2024-12-31. If "
                f"these are numbers, set {setting('data.decimal')} to their decimal mark."
            )
            break
    return values


class SortedRows:
    """The rows of some series, sorted by series and time. Each has one row at a time.

    Attributes:
        groups: The rows of each series.
        rows, series, times: All the rows, and the number of the series and the time of each.
    """

    def __init__(
        self, cells: Cells, order: str, groups: dict[str, np.ndarray], times: np.ndarray
    ) -> None:
        self.cells, self.order, self.names = cells, order, list(groups)
        self.groups = {name: own[times[own].argsort(kind="stable")] for name, own in groups.items()}
        self.rows = np.concatenate(list(self.groups.values()))
        self.series = np.repeat(np.arange(len(groups)), list(map(len, groups.values())))
        self.times = times[self.rows]
        for row in self.rows[np.isnan(self.times)][:1]:
            raise InputError(f"{cells.where(order, row)} is empty. Lags need a time.")
        for at in np.flatnonzero((np.diff(self.series) == 0) & (np.diff(self.times) == 0))[:1]:
            raise InputError(
                f"{cells.where(order, self.rows[at + 1])} occurs twice for {self._name(at)}: line "
                f"{cells.lines[self.rows[at]]} has it too. A series has one row at each time, so "
                "combine those rows, or give them different series' names."
            )

    def frequency(self) -> Frequency:
        are_dates = kind_of(self.cells, self.order) == "date"
        return Frequency.inferred(self.times, self.series, are_dates=are_dates)

    def require_steps(self, frequency: Frequency) -> None:
        for at in np.flatnonzero(frequency.misplaced(self.times, self.series))[:1]:
            raise InputError(
                f"{self.cells.where(self.order, self.rows[at])} does not follow the row before it "
                f"in {self._name(at)} by whole steps of {frequency}. Correct the time. If the "
                "times are irregular, number each series' rows and train on those numbers."
            )

    def _name(self, at: int) -> str:
        return quoted(self.names[self.series[at]])
