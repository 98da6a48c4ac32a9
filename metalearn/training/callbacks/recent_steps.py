"""The mean metrics and the speed of the steps since the last report."""

import time
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch


class RecentSteps:
    """
    Attributes:
        rows: The metrics of each step that is not reported yet.
    """

    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []
        self._since: tuple[int, float] | None = None
        self._started = time.perf_counter()

    def add(self, step: int, metrics: Mapping[str, Any], *, is_last: bool) -> None:
        self.rows.append(dict(metrics))
        if self._since is None:
            # The first step's time goes into compiling, so it counts only if it is the only one.
            self._since = (step - 1, self._started) if is_last else (step, time.perf_counter())

    def as_numbers(self) -> list[dict[str, float]]:
        """The rows, with one wait for the device in all."""
        held = [(row, n) for row in self.rows for n, value in row.items() if torch.is_tensor(value)]
        if held:
            device = next((row[n].device for row, n in held if not row[n].is_cpu), "cpu")
            values = torch.stack([row[name].reshape(()).to(device) for row, name in held])
            for (row, name), value in zip(held, values.tolist(), strict=True):
                row[name] = value
        return self.rows

    def take(self, step: int) -> tuple[dict[str, float], float | None]:
        """Return the mean of each metric, and the seconds for one step if any were timed."""
        rows, self.rows, now = self.as_numbers(), [], time.perf_counter()
        means = {name: fmean(row[name] for row in rows if name in row) for name in rows[-1]}
        (last_step, last_time), self._since = self._since or (step, now), (step, now)
        return means, (now - last_time) / (step - last_step) if step > last_step else None
