"""Forecasting the held-out periods of a ``Series``, and scoring that in the user's units."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from metalearn.core.targets.base import Answers
from metalearn.core.trees import concatenated, rows_of
from metalearn.evaluation.estimates import Evaluation, estimate
from metalearn.evaluation.forecasts import Calibration, Forecasting, forecast_scores
from metalearn.evaluation.intervals import LEVEL
from metalearn.learner.algorithm import Algorithm
from metalearn.tasks import Series

#: Calibration takes up to so many forecasts from each period, however few are scored.
_FORECASTS_TO_CALIBRATE_ON = 3000


class Backtest:
    """An algorithm's forecasts of the validation period and of the first ``count`` test tasks.

    Attributes:
        both: The forecasts of both periods, and their true values.
        values, bounds: The test's forecasts and their intervals, calibrated on validation alone.
        groups: The series of each test forecast that has a MASE. One that never changes has none.
    """

    def __init__(self, algorithm: Algorithm, source: Series, count: int) -> None:
        history, held_out, form, periods = source.history, source.held_out, source.form, []
        forecast = Forecasting(algorithm, form, len(history.names))
        for split in ("val", "test"):
            origins = held_out.origins[split].at(slice(max(count, _FORECASTS_TO_CALIBRATE_ON)))
            truth = torch.from_numpy(held_out.outcomes(history, split, origins, form.horizon))
            periods.append((forecast(history, origins), truth))
        self._val, self.both = periods[0], concatenated(periods)
        self.test, self._truth = rows_of(periods[1], slice(count))
        fitted = Calibration.fitted(*self._val)
        self.values, self.bounds = self.test.values(fitted.weight), fitted.bounds(self.test, LEVEL)
        self.origins = origins.at(slice(count))
        self._naive_errors = history.naive_errors(*self.origins, form.season)
        self.groups = torch.from_numpy(self.origins.series[~np.isnan(self._naive_errors)])

    def unadapted(self) -> Tensor:
        """The test's forecasts by the prior, with the weight that suits it on validation."""
        val, test = (f._replace(correction=f.prior_correction) for f in (self._val[0], self.test))
        return test.values(Calibration.fitted(val, self._val[1]).weight)

    def mase(self, values: Tensor) -> Tensor:
        """For each of ``groups``. Like the network's, the values get each series' floor."""
        errors = (values.maximum(self.test.floor) - self._truth).abs().nanmean(1)
        return (errors / torch.from_numpy(self._naive_errors))[~np.isnan(self._naive_errors)]

    def added_to(self, evaluation: Evaluation) -> Evaluation:
        """The evaluation of the same tasks, with the metric ``mase``."""
        if not len(self.groups):
            return evaluation
        mase = estimate(self.mase(self.values)[:, None], self.groups)
        return replace(evaluation, metrics=evaluation.metrics | {"mase": mase})

    def scores(self, is_chosen: np.ndarray) -> dict[str, object]:
        """Of some of the test's forecasts, overall and by step."""
        rows, steps = torch.from_numpy(is_chosen), np.arange(self._truth.shape[1])
        truth, answers = rows_of((self._truth, Answers(self.values, *self.bounds)), rows)
        found = forecast_scores(truth, answers, steps, self._naive_errors[is_chosen])
        return {"series": len(set(self.origins.series[is_chosen]))} | found


def with_mase(evaluation: Evaluation, algorithm: Algorithm, tasks: object) -> Evaluation:
    """Add the metric ``mase`` to the evaluation of a test split, if it is that of a ``Series``."""
    if not isinstance(tasks, Series):
        return evaluation
    return Backtest(algorithm, tasks, evaluation.tasks).added_to(evaluation)
