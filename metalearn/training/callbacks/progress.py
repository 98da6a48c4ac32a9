"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack
from logging import getLogger
from statistics import fmean

import torch
from torch import Tensor
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import metalearn as ml
from metalearn.evaluation.estimates import Evaluation
from metalearn.training.callback import Callback

_SECONDS_BETWEEN_LINES = 10
#: Scoring that ends sooner than this gets no line of its own.
_SECONDS_BEFORE_FIRST_LINE = 2


class Progress(Callback):
    """Shows the state of a run on standard error."""

    def __init__(self) -> None:
        self._recent, self._open = RecentSteps(), ExitStack()
        self._seconds_per_step = self._next_step_line = self._next_phase_line = self._started = 0.0
        self._bar: tqdm | None = None
        self._description = ""

    def on_start(self, trainer: "ml.Trainer") -> None:
        # The bar borrows the logger's handlers, which two threads could not both give back.
        if sys.stderr.isatty() and threading.current_thread() is threading.main_thread():
            form, start = "{percentage:3.0f}%|{bar}| {desc}", trainer.step
            bar = tqdm(initial=start, total=trainer.steps, bar_format=form, dynamic_ncols=True)
            self._bar = self._open.enter_context(bar)
            if getLogger("metalearn").handlers:
                self._open.enter_context(logging_redirect_tqdm([getLogger("metalearn")]))

    def on_step(self, trainer: "ml.Trainer", step: int, metrics: Mapping[str, Tensor]) -> None:
        shown = {n: metrics[n] for n in ("loss", "accuracy", "return") if n in metrics}
        is_last, now = step == trainer.steps, time.perf_counter()
        self._recent.add(step, shown, is_last=is_last)
        # Slow steps are reported by the clock, since log_every of them may take many minutes.
        is_overdue = 0 < self._next_step_line < now - _SECONDS_BETWEEN_LINES
        self._next_step_line = self._next_step_line or now
        if step % trainer.log_every and not (is_last or is_overdue):
            return
        means, latest = self._recent.take(step)
        if latest is None:
            return
        typical = self._seconds_per_step = 0.8 * (self._seconds_per_step or latest) + 0.2 * latest
        main = "return" if "return" in means else "loss"
        parts = [f"step {step}/{trainer.steps}", f"{main} {means[main]:.3f}"]
        if "accuracy" in means:
            parts.append(f"accuracy {means['accuracy']:.1%}")
        parts.append(f"{trainer.meta_batch / typical:,.0f} tasks/s")
        parts.append(f"{tqdm.format_interval((trainer.steps - step) * typical)} left")
        self._description = ", ".join(parts)
        if self._bar is not None:
            self._next_step_line = now
            self._bar.set_description_str(self._description, refresh=False)
            self._bar.update(step - self._bar.n)
        elif now >= self._next_step_line or is_last:
            self._next_step_line = now + _SECONDS_BETWEEN_LINES
            say(self._description)

    def on_progress(self, trainer: object, phase: str, done: int, total: int) -> None:
        now = time.perf_counter()
        if done == 0:
            self._started = now
            self._next_phase_line = max(self._next_phase_line, now + _SECONDS_BEFORE_FIRST_LINE)
        elif done == total and self._bar is not None:
            self._bar.set_description_str(self._description)
        elif done < total and now >= self._next_phase_line:
            left = tqdm.format_interval((total - done) * (now - self._started) / done)
            unit = "examples" if phase == "embedding" else "tasks"
            line = f"{phase} {done}/{total} {unit}, {left} left"
            self._next_phase_line = now + (_SECONDS_BETWEEN_LINES if self._bar is None else 0.2)
            if self._bar is None:
                say(line)
            else:
                self._bar.set_description_str(line)

    def on_validation(self, trainer: "ml.Trainer", step: int, evaluation: Evaluation) -> None:
        if step:
            mark = " *" if trainer.best_step == step else ""
            say(f"Validation at step {step}: {evaluation}{mark}")

    def on_test(self, trainer: "ml.Trainer", step: int, evaluation: Evaluation) -> None:
        tested_step = step if trainer.best_step is None else trainer.best_step
        say(f"Test, with the weights of step {tested_step}: {evaluation}")

    def on_end(self, trainer: "ml.Trainer") -> None:
        self._open.close()


def say(line: str) -> None:
    tqdm.write(line, file=sys.stderr)
    sys.stderr.flush()


class RecentSteps:
    """The metrics and the speed of the steps since the last report.

    Attributes:
        rows: The metrics of each step that is not reported yet.
    """

    def __init__(self) -> None:
        self.rows: list[dict[str, Tensor | float]] = []
        self._since: tuple[int, float] | None = None
        self._started = time.perf_counter()

    def add(self, step: int, metrics: Mapping[str, Tensor | float], *, is_last: bool) -> None:
        self.rows.append(dict(metrics))
        if self._since is None:
            # The first step's time goes into compiling, so it counts only if it is the only one.
            self._since = (step - 1, self._started) if is_last else (step, time.perf_counter())

    def as_numbers(self) -> list[dict[str, float]]:
        """The rows as Python numbers. They leave the device in one transfer."""
        tensors = [v.reshape(()) for row in self.rows for v in row.values() if torch.is_tensor(v)]
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), "cpu")
        read = iter(torch.stack([t.to(device) for t in tensors]).tolist() if tensors else ())
        for row in self.rows:
            row |= {name: next(read) for name, value in row.items() if torch.is_tensor(value)}
        return [{name: float(value) for name, value in row.items()} for row in self.rows]

    def take(self, step: int) -> tuple[dict[str, float], float | None]:
        """Return the mean of each metric, and the seconds for one step if any were timed."""
        rows, self.rows, now = self.as_numbers(), [], time.perf_counter()
        means = {name: fmean(row[name] for row in rows if name in row) for name in rows[-1]}
        (last_step, last_time), self._since = self._since or (step, now), (step, now)
        return means, (now - last_time) / (step - last_step) if step > last_step else None
