"""A table's earlier targets as features."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_count
from metalearn.tasks.tables.times import SortedRows
from metalearn.tasks.timeline import Frequency, mean_of, scale_of, zero_filled

_MOST_LAGGED_CELLS = 2**28
#: A series' scale, and the support set of a held-out task, take so many of its latest rows.
LATEST_ROWS = 200


@dataclass(frozen=True, kw_only=True)
class Lags:
    """The part of a table's format that says how earlier targets are found and scaled.

    Args:
        order_column, lags: Of a forecast, whose features include earlier targets.
        order_form: The form of that column's local dates in training.
        frequency: With it a lag counts time, and without it rows.
        unit: If each series has a scale of its own, that of a series of zeros.
        persistence: With ``unit``, the latest lag's weight in a row's ``baselines``.
        legacy: Read files as before format 3, when it was trained.
    """

    order_column: str | None = None
    lags: list[int] = field(default_factory=list)
    order_form: str | None = None
    frequency: Frequency | None = None
    unit: float | None = None
    persistence: float = 0.0
    legacy: bool = False

    def steps_of(self, times: np.ndarray) -> np.ndarray:
        """The places of one series' sorted rows, which a lag counts back from."""
        return self.frequency.steps(times, 0 * times) if self.frequency else np.arange(len(times))

    def lagged(
        self, series: SortedRows, times: np.ndarray, y: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each row, the earlier values of ``y``, and whether it can be trained on.

        A missing value takes the last one before it. A row cannot be trained on if a lag lies
        before the first value, or if all its lags are missing.
        """
        earlier, is_usable = np.full((len(y), len(self.lags)), np.nan), np.zeros(len(y), bool)
        for rows in series.groups.values():
            steps, is_known = self.steps_of(times[rows]), ~np.isnan(y[rows])
            wanted = steps[:, None] - self.lags
            places = steps[is_known].searchsorted(wanted, "right") - 1
            earlier[rows] = np.r_[y[rows][is_known], np.nan][places]
            is_exact = np.r_[steps[is_known], np.nan][places] == wanted
            is_usable[rows] = (places >= 0).all(1) & (self.legacy | is_exact.any(1))
        return earlier, is_usable

    def scale_of(self, values: Tensor) -> Tensor:
        """For each row of values, their mean, and their mean distance from it."""
        centre = mean_of(values)
        return torch.cat([centre, scale_of(values, values - centre, self.unit or 1)], 1)

    def series_scale(self, y: Tensor, earlier: Tensor) -> Tensor:
        """Of shape (1, 2): the mean of a series' last rows, and their distance from baselines."""
        latest = torch.cat([y.reshape(len(y), -1), earlier], 1)[-LATEST_ROWS:].double()
        centre = mean_of(values := latest.reshape(1, -1))
        deviations = (latest - self.baselines(latest[:, 1:], centre)).reshape(1, -1)
        return torch.cat([centre, scale_of(values, deviations, self.unit or 1)], 1)

    def baselines(self, earlier: Tensor, centre: Tensor) -> Tensor:
        """What an output of 0 predicts for each row. Its lags and its target count from there.

        Weight decay and adaptation shrink towards it, so for series that wander it must be the
        latest value, and for noisy ones their mean.
        """
        return centre + self.persistence * zero_filled(earlier[:, :1] - centre)


def listed_lags(lags: int | Sequence[int], series: SortedRows) -> list[int]:
    """A number n stands for 1 to n."""
    listed = list(lags) if isinstance(lags, Sequence) else [lags]
    for lag in listed:
        require_count("lags", lag)
    if (back := max(listed)) + 2 > (longest := max(map(len, series.groups.values()))):
        fault = f"go {back} rows back, but the longest group has {longest}. Use shorter lags"
        raise InputError(f"lags {fault}.")
    listed = list(range(1, lags + 1)) if isinstance(lags, int) else sorted(set(listed))
    if len(series.rows) * len(listed) > _MOST_LAGGED_CELLS:
        raise InputError(f"lags times rows is above {_MOST_LAGGED_CELLS:,}.")
    return listed


def regular_frequency(found: SortedRows) -> Frequency | None:
    """The frequency, if all rows fit one and most of them follow each other directly."""
    frequency, rows = found.frequency(), (found.times, found.series)
    if frequency.misplaced(*rows).any() or frequency.skips_at_round_numbers(*rows):
        return None
    gaps = np.diff(frequency.steps(*rows))[np.diff(found.series) == 0]
    return frequency if (gaps == 1).mean() > 0.5 else None


def persistence_of(y: np.ndarray, latest: np.ndarray, series: Iterable[np.ndarray]) -> float:
    """The share of a value's distance from the mean so far that lasts, in the median series."""
    slopes = []
    for rows in series:
        mean = latest[rows].cumsum() / np.arange(1, len(rows) + 1)
        before, after = latest[rows] - mean, y[rows] - mean
        if len(set(latest[rows])) > 1:
            slopes.append(before @ after / (before @ before))
    return float(np.median(slopes or [0]).clip(0, 1).round(2))
