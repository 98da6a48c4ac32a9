"""A table's earlier targets as features."""

from collections.abc import Iterable, Sequence

import numpy as np

from metalearn.core.errors import InputError, require_count
from metalearn.core.names import name_key
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.columns import kind_of
from metalearn.tasks.tables.grouping import rows_by_name
from metalearn.tasks.tables.times import SortedRows, require_steps
from metalearn.tasks.timeline import Frequency, smallest_unit

_MOST_LAGGED_CELLS = 2**28
#: A series' scale, and the support set of a held-out task, take so many of its latest rows.
LATEST_ROWS = 200


class LaggedTargets:
    """The lags of a training table.

    Attributes:
        lags: A number n stands for 1 to n.
        frequency: ``None`` if the times are irregular, so that lags count rows.
        steps: Each row's place in time, comparable among series.
        earlier, is_usable: What ``lagged`` returns for each row.
        unit: The scale of a series of zeros, or ``None`` if all series share one scale.
    """

    def __init__(
        self,
        cells: Cells,
        task: str,
        order: str,
        times: np.ndarray,
        y: np.ndarray,
        lags: int | Sequence[int],
    ) -> None:
        listed = list(lags) if isinstance(lags, Sequence) else [lags]
        for lag in listed:
            require_count("lags", lag)
        named = rows_by_name(cells.texts(task), name_key).items()
        groups = {name: own[~np.isnan(times[own])] for name, own in named if name}
        if (back := max(listed)) + 2 > (longest := max(map(len, groups.values()), default=0)):
            fault = f"go {back} rows back, but the longest task has {longest}. Use shorter lags"
            raise InputError(f"lags {fault}.", argument="lags")
        self.lags = list(range(1, lags + 1)) if isinstance(lags, int) else sorted(set(listed))
        if len(y) * len(self.lags) > _MOST_LAGGED_CELLS:
            raise InputError(f"lags times rows is above {_MOST_LAGGED_CELLS:,}.", argument="lags")
        series = [in_order(cells, order, n, own, times) for n, own in groups.items() if len(own)]
        self.frequency, self.unit = None, None if cells.legacy else smallest_unit(y)
        if not cells.legacy:
            self.frequency = _regular(times, series, are_dates=kind_of(cells, order) == "date")
        self.steps = np.unique(times, return_inverse=True)[1]
        self.earlier = np.full((len(y), len(self.lags)), np.nan)
        self.is_usable = np.zeros(len(y), bool)
        for own in series:
            steps = steps_of(times[own], self.frequency)
            self.earlier[own], self.is_usable[own] = lagged(y[own], steps, self.lags, cells.legacy)
            if self.frequency:
                self.steps[own] = steps


def persistence_of(y: np.ndarray, latest: np.ndarray, series: Iterable[np.ndarray]) -> float:
    """The share of a value's distance from the mean so far that lasts, in the median series."""
    slopes = []
    for rows in series:
        mean = latest[rows].cumsum() / np.arange(1, len(rows) + 1)
        before, after = latest[rows] - mean, y[rows] - mean
        if len(set(latest[rows])) > 1:
            slopes.append(before @ after / (before @ before))
    return float(np.median(slopes or [0]).clip(0, 1).round(2))


def steps_of(times: np.ndarray, frequency: Frequency | None) -> np.ndarray:
    """The places of one series' sorted rows, which a lag counts back from."""
    return frequency.steps(times, np.zeros(len(times), int)) if frequency else np.arange(len(times))


def lagged(
    values: np.ndarray, steps: np.ndarray, lags: Sequence[int], legacy: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the values so many steps earlier, and whether it can be trained on.

    A missing value takes the last one before it. A row cannot be trained on if a lag lies before
    the first value, or if all its lags are missing.
    """
    known = np.flatnonzero(~np.isnan(values))
    wanted = steps[:, None] - np.array(lags)
    places = steps[known].searchsorted(wanted, "right") - 1
    earlier, found = np.r_[values[known], np.nan][places], np.r_[steps[known], np.nan][places]
    return earlier, (places >= 0).all(1) & (legacy | (found == wanted).any(1))


def in_order(
    cells: Cells, column: str, name: str, rows: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """One task's rows by time. Lags need one row at each time."""
    if (is_missing := np.isnan(times[rows])).any():
        raise InputError(f"{cells.where(column, rows[is_missing][0])} is empty. Lags need a time.")
    rows = rows[times[rows].argsort(kind="stable")]
    require_steps(cells, column, SortedRows(rows, [name], 0 * rows, times[rows]), None)
    return rows


def _regular(times: np.ndarray, series: list[np.ndarray], *, are_dates: bool) -> Frequency | None:
    """The frequency, if all rows fit one and most of them follow each other directly."""
    numbers = np.repeat(np.arange(len(series)), list(map(len, series)))
    own = times[np.concatenate(series)]
    frequency = Frequency.inferred(own, numbers, are_dates=are_dates)
    if frequency.misplaced(own, numbers).any() or frequency.skips_at_round_numbers(own, numbers):
        return None
    gaps = np.diff(frequency.steps(own, numbers))[np.diff(numbers) == 0]
    return frequency if (gaps == 1).mean() > 0.5 else None
