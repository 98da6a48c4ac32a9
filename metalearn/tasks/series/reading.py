"""Between a table of series and a ``History``, and writing times as that table does."""

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from metalearn.core.errors import InputError
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.columns import names_in
from metalearn.tasks.tables.grouping import rows_by_name
from metalearn.tasks.tables.times import SortedRows
from metalearn.tasks.timeline import dates_of, days_of

if TYPE_CHECKING:
    import pandas as pd

#: Forms of dates that pandas does not guess.
_PERIOD_FORMS = ("%YQ%q", "%Y-Q%q", "%Y Q%q", "%G-W%V", "%b %Y", "%b-%y")


def sorted_rows(cells: Cells, task: str, order: str, times: np.ndarray) -> SortedRows:
    """Series are numbered as they first occur."""
    names = np.where(np.isnan(times), "", np.array(names_in(cells, task), object))
    groups = rows_by_name(names.tolist())
    lines = (f"line {line}" for line in cells.lines[groups.pop("", [])])
    cells.findings.leave_out("rows without a series or a time", *lines)
    if not groups:
        raise InputError(f"{cells.origin} has no row with {task!r} and {order!r}. Fill them in.")
    return SortedRows(cells, order, groups, times)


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


def date_form_of(found: SortedRows, is_local: bool, usual: str | None) -> str:
    """A form that writes the table's dates as it does, or else ISO's. ``usual`` is tried first."""
    from pandas.tseries.api import guess_datetime_format

    days, places = (each[-60:] for each in np.unique(found.times, return_index=True))
    written = np.array(found.cells.texts(found.order), object)[found.rows[places]].tolist()
    with warnings.catch_warnings(action="ignore"):  # it warns of a day that comes first
        guesses = [guess_datetime_format(written[-1], first) for first in (False, True)]
    for form in filter(None, [usual, *guesses, *_PERIOD_FORMS]):
        if "%z" not in form and _written(days, form).tolist() == written:
            return form
    has_zone = not is_local and any("%z" in form for form in guesses if form)
    return "%Y-%m-%d" + " %H:%M:%S" * bool((days % 1).any() or has_zone) + "+00:00" * has_zone


def _written(days: np.ndarray, form: str) -> np.ndarray:
    dates = dates_of(days)
    return np.array((dates.to_period("D") if "%q" in form else dates).strftime(form), object)
