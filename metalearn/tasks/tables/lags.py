"""A table's earlier targets as features."""

from collections.abc import Iterable, Sequence

import numpy as np

from metalearn.core.errors import InputError, require_count
from metalearn.tasks.tables.times import SortedRows
from metalearn.tasks.timeline import Frequency

_MOST_LAGGED_CELLS = 2**28
#: A series' scale, and the support set of a held-out task, take so many of its latest rows.
LATEST_ROWS = 200


def listed_lags(lags: int | Sequence[int], series: SortedRows) -> list[int]:
    """A number n stands for 1 to n."""
    listed = list(lags) if isinstance(lags, Sequence) else [lags]
    for lag in listed:
        require_count("lags", lag)
    if (back := max(listed)) + 2 > (longest := max(map(len, series.groups.values()))):
        fault = f"go {back} rows back, but the longest group has {longest}. Use shorter lags"
        raise InputError(f"lags {fault}.", argument="lags")
    listed = list(range(1, lags + 1)) if isinstance(lags, int) else sorted(set(listed))
    if len(series.rows) * len(listed) > _MOST_LAGGED_CELLS:
        raise InputError(f"lags times rows is above {_MOST_LAGGED_CELLS:,}.", argument="lags")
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
