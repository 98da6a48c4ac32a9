"""Making forecasts, calibrating them on held-out ones, and scoring them.

The test and a predictor both go through ``Forecasting``, so a run reports what it will deliver.
"""

import math
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from metalearn.core.kernels import in_task
from metalearn.core.targets.base import Answers
from metalearn.core.targets.values import covered
from metalearn.core.task import Task
from metalearn.core.trees import Weights, concatenated
from metalearn.evaluation.divergence import has_diverged, support_loss
from metalearn.evaluation.estimates import Scores
from metalearn.evaluation.evaluator import Evaluator
from metalearn.evaluation.intervals import (
    FEWEST_ERRORS,
    LEVEL,
    error_quantile,
    errors_by_step,
    prior_weights,
)
from metalearn.learner.algorithm import Algorithm
from metalearn.tasks.series.format import Origins, SeriesFormat
from metalearn.tasks.series.history import History

#: The weights that the network's correction may get. Less than all of it is often better, as an
#: average of two forecasts often beats both.
_WEIGHTS = (1.0, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25)
_VALUES_AT_A_TIME = 2**19


class Forecasts(NamedTuple):
    """In the user's units, with a row for each origin and a column for each step.

    Attributes:
        correction, prior_correction: The network's, after and before it has adapted.
        below, above: The network's distances to the bounds, before calibration.
        floor: 0 for a series that has never been negative, and otherwise minus infinity.
        start: The first forecast, by exponential smoothing.
        scale: The unit in which the network saw the series.
    """

    correction: Tensor
    below: Tensor
    above: Tensor
    prior_correction: Tensor
    floor: Tensor
    start: Tensor
    scale: Tensor

    def values(self, weight: float) -> Tensor:
        return (self.start + weight * self.correction).maximum(self.floor)


class Calibration(NamedTuple):
    """What held-out forecasts have shown.

    Attributes:
        weight: The factor on the network's correction.
        errors: For each step, sorted errors in units of the network's distance to that side's
            bound. ``None`` if too few have been measured.
    """

    weight: float = 1.0
    errors: list[list[float]] | None = None

    @staticmethod
    def fitted(found: Forecasts, truth: Tensor) -> "Calibration":
        """``truth`` has NaN for what is not known."""

        def loss(weight: float) -> float:
            errors = (found.values(weight) - truth).abs() / found.scale
            return errors.clamp(max=100).nanmean().item()

        errors = truth - found.values(weight := min(_WEIGHTS, key=loss))
        errors = (errors / found.above).maximum(-errors / found.below)
        # Series often share a shock, so one step's errors may say little more than one error does.
        errors = errors_by_step(errors, fewest_steps=errors.shape[1] // 2)
        is_enough = len(errors) >= FEWEST_ERRORS
        return Calibration(weight, errors.tolist() if is_enough else None).scaled(1)

    def scaled(self, factors: Tensor | float) -> "Calibration":
        """With each step's errors times its factor, but no narrower than the network's own bounds.

        Those were fitted to all earlier times, whereas a held-out period may happen to be calm.
        """
        if self.errors is None:
            return self
        errors = torch.tensor(self.errors, dtype=torch.float64)
        least = 1 / error_quantile(errors, LEVEL).clamp(min=1e-3)
        return self._replace(errors=(errors * least.clamp(min=factors)).tolist())

    def bounds(self, found: Forecasts, level: float) -> tuple[Tensor, Tensor]:
        values = found.values(self.weight)
        factor = 1 if self.errors is None else error_quantile(values.new_tensor(self.errors), level)
        return (values - factor * found.below).maximum(found.floor), values + factor * found.above


def adapted_weights(algorithm: Algorithm, task: Task) -> Weights:
    """A series whose gradient steps diverge gets the prior, in a way that can be traced."""
    weights = algorithm.adapt_to(task)
    if not algorithm.default_steps():
        return weights
    prior = prior_weights(algorithm, task)
    is_lost = has_diverged(*(support_loss(algorithm, task, each) for each in (prior, weights)))
    return {name: prior[name].where(is_lost, weight) for name, weight in weights.items()}


class Forecasting:
    """Adapts an algorithm to many series in batches, and forecasts them. It keeps its graph."""

    def __init__(self, algorithm: Algorithm, form: SeriesFormat, expected: int) -> None:
        self.algorithm, self._form, self._lock = algorithm, form, threading.Lock()
        self._evaluator = Evaluator(algorithm, _outputs, expected_tasks=min(expected, 1000))

    def __call__(self, history: History, origins: Origins) -> Forecasts:
        parts = []
        for task, start, scale in task_batches(self._form, history, origins):
            with self._lock:  # threads share the graph
                parts.append((self._evaluator.scores([task])["outputs"], start, scale))
        outputs, start, scale = concatenated(parts)
        floor = torch.from_numpy(np.where(history.was_negative(*origins), -math.inf, 0))[:, None]
        return Forecasts._make([*(outputs * scale[..., None]).unbind(2), floor, start, scale])


def task_batches(
    form: SeriesFormat, history: History, origins: Origins
) -> Iterator[tuple[Task, Tensor, Tensor]]:
    """``form.tasks`` in parts, so that the memory does not grow with the series."""
    size = max(_VALUES_AT_A_TIME // ((form.shots + 1) * form.window * (1 + len(form.ahead))), 1)
    for first in range(0, len(origins.series), size):
        yield form.tasks(history, origins.at(slice(first, first + size)))


def _outputs(algorithm: Algorithm, task: Task) -> Scores:
    with in_task(task):
        weights = adapted_weights(algorithm, task), prior_weights(algorithm, task)
        adapted, prior = (algorithm.predict(task.query_x, each)[0] for each in weights)
    return {"outputs": torch.cat([adapted, prior[:, :1]], 1).detach()}


def forecast_scores(
    truth: Tensor, found: Answers, steps: np.ndarray, naive_errors: np.ndarray | None = None
) -> dict[str, object]:
    """Plain values, over all steps and for each, with ``None`` for a mean of nothing.

    Args:
        truth: A row for each forecast, with NaN for what is not known.
        steps: For each value, or for each column, how far ahead it is, counted from 0.
        naive_errors: For each row, the divisor of MASE, from ``History.naive_errors``.
    """
    import pandas as pd  # slow to import

    errors = (found.outputs - truth).abs()
    named = {"mae": errors, "mse": errors.square(), "coverage": covered(truth, found)}
    table = pd.DataFrame({name: each.flatten().numpy() for name, each in named.items()})
    means = table.mean()
    if naive_errors is not None:
        scaled = errors / torch.from_numpy(naive_errors)[:, None]
        table["mase"], means["mase"] = scaled.flatten().numpy(), scaled.nanmean(1).nanmean().item()
    by_step = table.groupby(np.broadcast_to(steps, truth.shape).flatten()).mean()
    by_step = by_step.reindex(range(steps.max() + 1)).add_suffix("_by_step").replace(np.nan, None)
    count = {"count": int(table.mae.count())}
    return count | means.replace(np.nan, None).to_dict() | by_step.to_dict("list")
