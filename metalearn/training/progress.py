"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
import time
from contextlib import ExitStack
from logging import getLogger

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

_SECONDS_BETWEEN_LINES = 10


class Progress(ExitStack):
    def __init__(self, first: int, total: int, meta_batch: int, *, visible: bool) -> None:
        super().__init__()
        self._total, self._meta_batch, self._visible = total, meta_batch, visible
        self._seconds_per_step: float | None = None
        self._last = first, time.perf_counter()
        self._printed_at = -float("inf")
        self._bar: tqdm | None = None
        if visible and sys.stderr.isatty():
            form = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = self.enter_context(
                tqdm(initial=first, total=total, bar_format=form, dynamic_ncols=True)
            )
            if getLogger("metalearn").handlers:
                self.enter_context(logging_redirect_tqdm([getLogger("metalearn")]))

    def restart_clock(self, step: int) -> None:
        """Leave the time so far, spent on compiling, out of the speed."""
        self._last = step, time.perf_counter()

    def update(self, step: int, metrics: dict[str, float]) -> float | None:
        """Show the state after ``step``. Return the tasks per second since the last update."""
        (last_step, last_time), now = self._last, time.perf_counter()
        if step == last_step:
            return None
        self._last = step, now
        latest = (now - last_time) / (step - last_step)
        typical = self._seconds_per_step = 0.8 * (self._seconds_per_step or latest) + 0.2 * latest
        parts = [f"step {step}/{self._total}", f"loss {metrics['loss']:.3f}"]
        if "accuracy" in metrics:
            parts.append(f"accuracy {metrics['accuracy']:.1%}")
        parts.append(f"{self._meta_batch / typical:,.0f} tasks/s")
        parts.append(f"{tqdm.format_interval((self._total - step) * typical)} left")
        if self._bar is not None:
            self._bar.set_description_str(", ".join(parts), refresh=False)
            self._bar.update(step - self._bar.n)
        elif now - self._printed_at >= _SECONDS_BETWEEN_LINES or step == self._total:
            self._printed_at = now
            self.say(", ".join(parts))
        return self._meta_batch / latest

    def say(self, line: str) -> None:
        if self._visible:
            tqdm.write(line, file=sys.stderr)
            sys.stderr.flush()
