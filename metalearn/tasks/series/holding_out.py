"""Which periods and series a run on series keeps from training, and where it forecasts from."""

import hashlib
import math
from typing import NamedTuple

import numpy as np

from metalearn.core.errors import InputError, require_count, require_share
from metalearn.core.wording import setting
from metalearn.tasks.series.format import Origins
from metalearn.tasks.series.history import History
from metalearn.tasks.timeline import Periods

#: With fewer series than this, each is validated and tested from several origins, if it is long.
_FEWEST_FORECASTS = 200
_FEWEST_TRAINING_STEPS = 4


class HeldOut(NamedTuple):
    """What training must not see.

    Attributes:
        is_new: For each series, whether it is only tested.
        is_trained_on: For each row, whether it has a target that training may see.
        origins: The forecasts of ``"val"`` and of ``"test"``, in a random order.
    """

    periods: Periods
    is_new: np.ndarray
    is_trained_on: np.ndarray
    origins: dict[str, Origins]

    def end_of(self, split: str) -> float:
        """The step from which a split's forecasts are not scored."""
        return self.periods.test if split == "val" else math.inf

    def outcomes(self, history: History, split: str, origins: Origins, horizon: int) -> np.ndarray:
        """The true values of some of a split's forecasts, with NaN for those outside its period."""
        steps = origins.steps[:, None] + np.arange(horizon)
        values = history.targets_at(origins.series[:, None], steps)
        return np.where(steps < self.end_of(split), values, np.nan)


def hold_out(history: History, horizon: int, share: float, seed: int) -> HeldOut:
    require_share("held_out", share)
    require_count("split_seed", seed, minimum=0)
    count, is_observed = len(history.names), history.is_observed
    firsts, lasts = np.full(count, 2**38), np.full(count, -(2**38))
    np.minimum.at(firsts, history.series[is_observed], history.steps[is_observed])
    np.maximum.at(lasts, history.series[is_observed], history.steps[is_observed])
    spans = lasts - firsts + 1
    if not (is_long := spans >= horizon + _FEWEST_TRAINING_STEPS).any():
        raise InputError(
            f"horizon is {horizon}, but the longest series has {max(spans.max(), 0)} steps. The "
            f"test takes a horizon of them, and training needs {_FEWEST_TRAINING_STEPS} more. "
            "Lower the horizon."
        )
    spare = (int(np.median(spans[is_long])) - 3 * horizon) // 6
    more = int(np.clip(spare, 0, (_FEWEST_FORECASTS - 1) // is_long.sum()))
    periods = Periods.before(firsts[is_long], lasts[is_long], horizon + more)
    digests = [hashlib.sha256(ascii((seed, name)).encode()).digest() for name in history.names]
    is_new = np.array(digests).argsort().argsort() < int(share * count)
    is_trained_on = is_observed & (history.steps < periods.val) & ~is_new[history.series]
    found, known = HeldOut(periods, is_new, is_trained_on, {}), np.flatnonzero(~is_new)
    # A series that goes on after the test's period is tested at its own end.
    tested = Origins(np.arange(count), np.maximum(lasts + 1 - horizon - more, periods.test))
    seen = np.r_[0, is_observed.cumsum()]
    for split, first in {"val": Origins(known, 0 * known + periods.val), "test": tested}.items():
        steps = (first.steps[:, None] + np.arange(more + 1)).flatten()
        own = Origins(first.series.repeat(more + 1), steps)
        ends = np.minimum(steps + horizon, found.end_of(split)).astype(int)
        # A forecast needs a value to be scored on, and a recent one to start from.
        recent, before, until = (
            seen[history.rows_before(own.series, step)[1]]
            for step in (steps - 2 * horizon - 2, steps, ends)
        )
        usable = np.flatnonzero((recent < before) & (before < until))
        found.origins[split] = own.at(np.random.default_rng(seed).permutation(usable))
    can_train = (np.bincount(history.series[is_trained_on]) > 1).any()
    if not (can_train and all(len(each.series) for each in found.origins.values())):
        raise InputError(
            "The series overlap too little in time to train on one period, validate on the next "
            f"and test on a third. Lower {setting('data.horizon')} or {setting('data.held_out')}, "
            "or number each series' rows from 1 and use those as its times."
        )
    return found
