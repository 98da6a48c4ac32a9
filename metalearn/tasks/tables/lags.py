"""A task's earlier targets, as features."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from metalearn.core.errors import InputError, require_count
from metalearn.tasks.tables.cells import Cells


def lag_list(lags: Any) -> list[int]:
    """A number n means 1 to n."""
    for lag in lags if isinstance(lags, list | tuple) else [lags or 1]:
        require_count("lags", lag)
    return sorted(set(lags)) if isinstance(lags, list | tuple) else list(range(1, (lags or 0) + 1))


def lagged(series: np.ndarray, lags: Sequence[int]) -> np.ndarray:
    """For each place, the values so many places earlier. A gap takes the last value before it."""
    known = np.maximum.accumulate(np.where(np.isnan(series), -1, np.arange(len(series))))
    filled = np.where(known < 0, np.nan, series[known])
    places = np.arange(len(series))[:, None] - np.array(lags)
    return np.where(places < 0, np.nan, filled[places.clip(0)])


def in_order(cells: Cells, column: str, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
    """One task's rows by time. Lags need one row at each time."""
    if (is_missing := np.isnan(times[rows])).any():
        raise InputError(f"{cells.where(column, rows[is_missing][0])} is empty. Lags need a time.")
    rows = rows[times[rows].argsort(kind="stable")]
    if (is_repeat := np.diff(times[rows]) == 0).any():
        raise InputError(
            f"{cells.where(column, rows[1:][is_repeat][0])} occurs twice in one task. Lags need "
            "one row at each time, so combine those rows, or make each series a task."
        )
    return rows
