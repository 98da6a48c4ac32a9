"""``History``: the rows of many series, and windows of them by time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from metalearn.core.errors import InputError, quoted
from metalearn.core.names import label_key
from metalearn.tasks.timeline import Frequency

#: Steps lie within half of this, so that one integer holds a row's series and its step.
_SPAN = 2**40


@dataclass(frozen=True, eq=False)
class History:
    """Rows, sorted by series and time. Only rows are kept, so a gap takes no memory.

    Attributes:
        names: The series' names. A series is known by its place here.
        series, times: Each row's series and time.
        values: Each row's target and then its raw features, with NaN for what is missing.
    """

    names: list[str]
    series: np.ndarray
    times: np.ndarray
    values: np.ndarray
    frequency: Frequency

    @cached_property
    def steps(self) -> np.ndarray:
        return self.frequency.steps(self.times, self.series)

    @cached_property
    def is_observed(self) -> np.ndarray:
        return ~np.isnan(self.values[:, 0])

    @cached_property
    def latest_values(self) -> np.ndarray:
        """For each series, the last value that it has in each column."""
        import pandas as pd  # slow to import

        return pd.DataFrame(self.values).groupby(self.series).last().to_numpy()

    def last_rows(self, is_chosen: np.ndarray) -> np.ndarray:
        """The last chosen row of each series, or -1."""
        rows = np.full(len(self.names), -1)
        np.maximum.at(rows, self.series[is_chosen], np.flatnonzero(is_chosen))
        return rows

    def ends(self, horizon: int) -> np.ndarray:
        """The time after which each series is continued, or minus infinity if it has no value.

        Empty targets at the end of a series are missing values if another series was observed that
        late, and they are less than a horizon. Otherwise their rows are the future.
        """
        observed = self.last_rows(self.is_observed)
        latest = self.steps[self.is_observed].max(initial=-_SPAN)
        rows = self.last_rows(self.steps <= latest)
        rows = np.where(self.steps[rows] - self.steps[observed] < horizon, rows, observed)
        return np.where(observed < 0, -np.inf, self.times[rows])

    def rows_at(self, series: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The row of each series and step, or -1."""
        wanted = series * _SPAN + steps
        rows = self._keys.searchsorted(wanted).clip(max=len(self._keys) - 1)
        return np.where(self._keys[rows] == wanted, rows, -1)

    def targets_at(self, series: np.ndarray, steps: np.ndarray) -> np.ndarray:
        rows = self.rows_at(series, steps)
        return np.where(rows < 0, np.nan, self.values[rows, 0])

    def rows_before(self, series: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The start and the end of each series' rows before its step."""
        bounds = series * _SPAN - _SPAN // 2, series * _SPAN + steps
        return self._keys.searchsorted(bounds[0]), self._keys.searchsorted(bounds[1])

    def was_negative(self, series: np.ndarray, origins: np.ndarray) -> np.ndarray:
        return self._sum_before(self.values[:, 0] < 0, series, origins) > 0

    def naive_errors(self, series: np.ndarray, origins: np.ndarray, season: int) -> np.ndarray:
        """MASE's divisor: the mean absolute change over a season before each origin.

        A series that is shorter than that uses one step. It is NaN if nothing changes.
        """
        changes = np.abs(self.values[:, 0] - self.targets_at(self.series, self.steps - season))
        total = self._sum_before(np.nan_to_num(changes), series, origins)
        count = self._sum_before(~np.isnan(changes), series, origins)
        errors = np.where(total > 0, total / count.clip(1), np.nan)
        if season == 1 or count.all():
            return errors
        return np.where(count, errors, self.naive_errors(series, origins, 1))

    def numbers_of(self, names: list[str]) -> np.ndarray:
        """Each name's place among the series, or -1."""
        own = {label_key(name): number for number, name in enumerate(self.names)}
        return np.array([own.get(label_key(name), -1) for name in names], np.int64)

    def only(self, numbers: np.ndarray) -> Self:
        """These series. Their numbers must rise."""
        kept, names = np.isin(self.series, numbers), [self.names[n] for n in numbers]
        series = numbers.searchsorted(self.series[kept])
        return type(self)(names, series, self.times[kept], self.values[kept], self.frequency)

    def joined(self, other: "History") -> Self:
        """With the other's rows. Where both have a cell, the other's replaces this one's."""
        import pandas as pd  # slow to import

        numbers = self.numbers_of(other.names)
        new = np.flatnonzero(numbers < 0)
        numbers[new] = len(self.names) + np.arange(len(new))
        names = self.names + [other.names[n] for n in new]
        keys = np.r_[self.series, numbers[other.series]], np.r_[self.times, other.times]
        table = pd.DataFrame(np.r_[self.values, other.values]).groupby(list(keys)).last()
        series, times = (np.array(table.index.get_level_values(level)) for level in (0, 1))
        if (is_wrong := self.frequency.misplaced(times, series)).any():
            raise InputError(
                f"The new times of {quoted(names[series[is_wrong][0]])} do not continue its "
                f"earlier ones in steps of {self.frequency}. Write them as those were written."
            )
        return type(self)(names, series, times, table.to_numpy(copy=True), self.frequency)

    @cached_property
    def _keys(self) -> np.ndarray:
        return self.series * _SPAN + self.steps

    def _sum_before(self, by_row: np.ndarray, series: np.ndarray, steps: np.ndarray) -> np.ndarray:
        # A running sum over all series would lose a small series after a large one.
        bounds = zip(*self.rows_before(series, steps), strict=True)
        return np.array([by_row[start:end].sum() for start, end in bounds])
