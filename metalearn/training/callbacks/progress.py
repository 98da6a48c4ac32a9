"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack
from logging import getLogger
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

import metalearn as ml
from metalearn.core.trees import map_tensors, tensors_in
from metalearn.evaluation.estimates import Evaluation
from metalearn.training.callback import Callback

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_BARS = 10, 0.5


class Progress(Callback):
    """Shows the state of a run on standard error, by the clock, since steps differ so in length."""

    def __init__(self) -> None:
        self._recent, self._open = RecentSteps(), ExitStack()
        self._shown_at = self._phase_began = time.perf_counter()
        self._bar: tqdm | None = None

    def on_start(self, trainer: "ml.Trainer") -> None:
        # The bar borrows the logger's handlers, which two threads could not both give back.
        if sys.stderr.isatty() and threading.current_thread() is threading.main_thread():
            form, start = "{percentage:3.0f}%|{bar}| {desc}", trainer.step
            bar = tqdm(initial=start, total=trainer.steps, bar_format=form, dynamic_ncols=True)
            self._bar = self._open.enter_context(bar)
            if getLogger("metalearn").handlers:
                self._open.enter_context(logging_redirect_tqdm([getLogger("metalearn")]))

    def on_step(self, trainer: "ml.Trainer", step: int, metrics: Mapping[str, Tensor]) -> None:
        self._recent.add(metrics)
        if self._is_due() or step == trainer.steps:
            means, seconds = self._recent.take()
            main = "return" if "return" in means else "loss"
            parts = [f"step {step}/{trainer.steps}", f"{main} {means[main]:.3f}"]
            if "accuracy" in means:
                parts.append(f"accuracy {means['accuracy']:.1%}")
            if seconds:
                parts.append(f"{trainer.meta_batch / seconds:,.0f} tasks/s")
                parts.append(f"{tqdm.format_interval((trainer.steps - step) * seconds)} left")
            self._show(", ".join(parts), step)

    def on_progress(self, trainer: "ml.Trainer | None", phase: str, done: int, total: int) -> None:
        if done == 0:
            self._phase_began = time.perf_counter()
        elif done < total and self._is_due():
            left = (total - done) * (time.perf_counter() - self._phase_began) / done
            unit = "examples" if phase == "embedding" else "tasks"
            line = f"{phase} {done}/{total} {unit}, {tqdm.format_interval(left)} left"
            self._show(line, trainer.step if trainer else 0)

    def on_validation(self, trainer: "ml.Trainer", step: int, evaluation: Evaluation) -> None:
        if step:
            say(f"Validation at step {step}: {evaluation}{' *' * (trainer.best_step == step)}")

    def on_test(self, trainer: "ml.Trainer", step: int, evaluation: Evaluation) -> None:
        tested_step = step if trainer.best_step is None else trainer.best_step
        say(f"Test, with the weights of step {tested_step}: {evaluation}")

    def on_end(self, trainer: "ml.Trainer") -> None:
        if self._bar is not None:
            self._show(f"step {trainer.step}/{trainer.steps}", trainer.step)
        self._open.close()

    def _is_due(self) -> bool:
        pause = _SECONDS_BETWEEN_LINES if self._bar is None else _SECONDS_BETWEEN_BARS
        return time.perf_counter() >= self._shown_at + pause

    def _show(self, line: str, step: int) -> None:
        self._shown_at = time.perf_counter()
        if self._bar is None:
            say(line)
        else:
            self._bar.n = step
            self._bar.set_description_str(line)


def say(line: str) -> None:
    tqdm.write(line, file=sys.stderr)
    sys.stderr.flush()


class RecentSteps:
    """The metrics and the speed of the steps since the last report.

    Attributes:
        rows: The metrics of each step that is not reported yet.
    """

    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []
        self._ends: list[float] = []  # the first step, which may compile, only starts the clock

    def add(self, metrics: Mapping[str, Tensor | float]) -> None:
        self.rows.append(dict(metrics))
        self._ends.append(time.perf_counter())

    def as_numbers(self) -> list[dict[str, float]]:
        """The rows as Python numbers. They leave the device in one transfer."""
        tensors = [tensor.reshape(()) for tensor in tensors_in(self.rows)]
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), "cpu")
        read = iter(torch.stack([t.to(device) for t in tensors]).tolist() if tensors else ())
        return map_tensors(lambda _: next(read), self.rows)

    def take(self) -> tuple[dict[str, float], float]:
        """Return the mean of each metric, and the seconds for one step, or 0 if none was timed."""
        rows, ends, now = self.as_numbers(), self._ends, time.perf_counter()
        self.rows, self._ends = [], [now]
        means = {name: fmean(row[name] for row in rows if name in row) for name in rows[-1]}
        return means, (now - ends[0]) / (len(ends) - 1) if ends[1:] else 0
