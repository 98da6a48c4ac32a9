"""Between a table of series and a ``History``, and writing times as that table does."""

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from metalearn.core.errors import InputError
from metalearn.core.names import label_key
from metalearn.tasks.splits import Findings
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.columns import names_in
from metalearn.tasks.tables.times import SortedRows, require_steps
from metalearn.tasks.timeline import dates_of, days_of

if TYPE_CHECKING:
    import pandas as pd

#: Forms of dates that pandas does not guess.
_PERIOD_FORMS = ("%YQ%q", "%Y-Q%q", "%Y Q%q", "%G-W%V", "%b %Y", "%b-%y")


def sorted_rows(
    cells: Cells, task: str, order: str, times: np.ndarray, findings: Findings
) -> SortedRows:
    """Series are numbered as they first occur. Two rows for one time are refused."""
    import pandas as pd  # slow to import

    places, spellings = pd.factorize(np.array(names_in(cells, task), object))
    is_whole = (spellings != "")[places] & ~np.isnan(times)
    lines = (f"line {line}" for line in cells.lines[~is_whole])
    findings.leave_out("rows without a series or a time", *lines)
    if not len(rows := np.flatnonzero(is_whole)):
        raise InputError(f"{cells.origin} has no row with {task!r} and {order!r}. Fill them in.")
    series, _ = pd.factorize(np.array(list(map(label_key, spellings)), object)[places[rows]])
    names = spellings[places[rows[np.unique(series, return_index=True)[1]]]].tolist()
    by_time = np.lexsort((times[rows], series))
    found = SortedRows(rows[by_time], names, series[by_time], times[rows[by_time]])
    require_steps(cells, order, found, None)
    return found


def wall_times(cells: Cells, order: str, days: np.ndarray) -> np.ndarray:
    """Dates with a time zone, as their own clocks show them. Others stay as they are."""
    import pandas as pd

    places, texts = pd.factorize(pd.Series(cells.texts(order)))
    zones = texts.str.extract(r":\d\d(?:\.\d+)? ?([-+])(\d\d):?(\d\d)?$").fillna("0")
    minutes = np.where(zones[0] == "-", -1, 1) * (60 * zones[1].astype(int) + zones[2].astype(int))
    return days_of(dates_of(days + minutes.to_numpy()[places] / 1440)) if minutes.any() else days


@dataclass(frozen=True)
class Spelling:
    """How a table wrote its series and times, so that forecasts can be joined to it.

    Attributes:
        date_form: The ``strftime`` form of its dates, or ``None`` for numbers.
        dtypes: The types of those two columns, if it was a DataFrame.
        is_local: Whether times are those of the table's own time zone, and not of UTC.
    """

    date_form: str | None
    dtypes: list[str | None]
    is_local: bool

    def times(self, times: np.ndarray) -> np.ndarray:
        if self.date_form is None:
            return times.round(6) if (times % 1).any() else times.astype(np.int64)
        unique, places = np.unique(times, return_inverse=True)
        return _written(unique, self.date_form)[places]

    def columns(self, names: list[str], series: np.ndarray, times: np.ndarray) -> "list[pd.Series]":
        """The two columns, in the types that the table had or that ``read_csv`` would give them."""
        import pandas as pd

        are_numbers = all(re.fullmatch("0|-?[1-9][0-9]{0,17}", name) for name in names)
        own = np.array(names, np.int64 if are_numbers else object)[series]
        columns = [pd.Series(own.tolist()), pd.Series(self.times(times).tolist())]
        for place, dtype in enumerate(self.dtypes):
            if dtype and dtype.startswith("datetime") and place == 1:
                dates = pd.Series(dates_of(times))
                if zone := dtype.partition(", ")[2].removesuffix("]"):
                    how = {"ambiguous": True, "nonexistent": "shift_forward"}
                    dates = dates.dt.tz_localize(zone if self.is_local else "UTC", **how)
                columns[place] = dates.astype(dtype)
            elif dtype and dtype != "object":
                with suppress(TypeError, ValueError):  # a later table may have other kinds of name
                    columns[place] = columns[place].astype(dtype)
        return columns


def date_form_of(texts: list[str], days: np.ndarray, is_local: bool, usual: str | None) -> str:
    """A form that writes the table's dates as it does, or else ISO's."""
    from pandas.tseries.api import guess_datetime_format

    unique, rows = np.unique(days, return_index=True)
    sample = rows[~np.isnan(unique)][-60:]
    with warnings.catch_warnings(action="ignore"):  # it warns of a day that comes first
        guesses = [guess_datetime_format(texts[sample[-1]], first) for first in (False, True)]
    has_hours, written = (days[sample] % 1).any(), [texts[row] for row in sample]
    for form in filter(None, [usual, *guesses, *_PERIOD_FORMS]):
        if "%z" not in form and _written(days[sample], form).tolist() == written:
            return form
    has_zone = not is_local and any("%z" in form for form in guesses if form)
    return "%Y-%m-%d" + " %H:%M:%S" * bool(has_hours or has_zone) + "+00:00" * has_zone


def _written(days: np.ndarray, form: str) -> np.ndarray:
    dates = dates_of(days)
    return np.array((dates.to_period("D") if "%q" in form else dates).strftime(form), object)
