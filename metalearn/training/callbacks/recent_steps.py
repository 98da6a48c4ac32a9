"""The mean metrics and the speed of the steps since the last report."""

import time
from collections.abc import Mapping
from statistics import fmean


class RecentSteps:
    """
    Attributes:
        rows: The metrics of each step that is not reported yet.
    """

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []
        self._since: tuple[int, float] | None = None
        self._started = time.perf_counter()

    def add(self, step: int, metrics: Mapping[str, float], *, is_last: bool) -> None:
        self.rows.append(dict(metrics))
        if self._since is None:
            # The first step's time goes into compiling, so it counts only if it is the only one.
            self._since = (step - 1, self._started) if is_last else (step, time.perf_counter())

    def take(self, step: int) -> tuple[dict[str, float], float | None]:
        """Return the mean of each metric, and the seconds for one step if any were timed."""
        rows, self.rows, now = self.rows, [], time.perf_counter()
        means = {name: fmean(row[name] for row in rows if name in row) for name in rows[-1]}
        (last_step, last_time), self._since = self._since or (step, now), (step, now)
        return means, (now - last_time) / (step - last_step) if step > last_step else None
