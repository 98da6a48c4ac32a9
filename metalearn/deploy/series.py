"""``AdaptedSeries``: how the predictor of a run on series answers."""

import copy
import logging
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing, quoted
from metalearn.core.targets import Values
from metalearn.core.targets.base import Answers
from metalearn.core.task import Task
from metalearn.core.trees import map_tensors
from metalearn.core.wording import setting, worded
from metalearn.deploy.exporting import ByTask, cannot_share
from metalearn.deploy.support import Options
from metalearn.evaluation.estimates import GROUP, Scores
from metalearn.evaluation.evaluator import Evaluator
from metalearn.evaluation.forecasts import (
    Calibration,
    Forecasting,
    adapted_weights,
    forecast_scores,
    task_batches,
)
from metalearn.evaluation.intervals import LEVEL
from metalearn.learner.algorithm import Algorithm
from metalearn.nn import materialize
from metalearn.storage.describing import describe_algorithm, describe_model
from metalearn.storage.specs import Stored
from metalearn.storage.upgrading import FORMAT
from metalearn.tasks.series.format import Origins, SeriesFormat
from metalearn.tasks.series.history import History
from metalearn.tasks.series.reading import Spelling

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

_ARRAYS = ("series", "times", "values")
_GAPS_TO_JUDGE, _SERIES_TO_TRACE = 10, 100


@dataclass(frozen=True, eq=False)
class AdaptedSeries:
    """It keeps the algorithm and the series' rows, and adapts to them when it forecasts.

    So new rows need no run and no training. It has the methods of ``AdaptedModel``.

    Attributes:
        ends: For each series, the time after which it is continued.
        spelling: That of the latest table.
    """

    target: ClassVar = Values()

    inputs: SeriesFormat
    forecasting: Forecasting
    calibration: Calibration
    history: History
    ends: np.ndarray
    spelling: Spelling

    @classmethod
    def of(
        cls, form: SeriesFormat, algorithm: Algorithm, kept: Stored, table: object, options: Options
    ) -> Self:
        """``kept`` is the run's ``intervals.json``, if it has one."""
        history, found = form.read_series(form.open_table(table, **options), form.columns)
        spelling = form.spelling_of(table, found)
        gaps = np.diff(history.steps)[np.diff(history.series) == 0]
        if len(gaps) >= _GAPS_TO_JUDGE and (apart := np.gcd.reduce(gaps)) > 1:
            raise InputError(
                f"The run was trained on steps of {form.frequency}, but these rows are {apart} "
                "such steps apart. Train on series of their own frequency."
            )
        forecasting = Forecasting(copy.deepcopy(algorithm), form, len(history.names))
        calibration = Calibration(kept["weight"], kept["errors"]) if kept else Calibration()
        made = cls(form, forecasting, calibration, history, history.ends(form.horizon), spelling)
        return made._observed()._traced()

    @classmethod
    def from_file(cls, file: Stored, form: SeriesFormat, algorithm: Algorithm) -> Self:
        algorithm.load_state_dict(file["weights"])
        own, calibration = file["series"], Calibration(**file["intervals"])
        series, times, values, ends = (own[name].numpy() for name in (*_ARRAYS, "ends"))
        history = History(own["names"], series, times, values, form.frequency)
        forecasting, spelling = Forecasting(algorithm, form, len(ends)), Spelling(**own["spelling"])
        return cls(form, forecasting, calibration, history, ends, spelling)._traced()

    def to_file(self) -> dict[str, object]:
        algorithm = self.forecasting.algorithm
        description = describe_model(algorithm) | describe_algorithm(algorithm)
        if description["algorithm"] is None:
            problem = description["algorithm_problem"]
            raise InputError(f"This predictor cannot be saved, since {problem}. Keep its run.")
        rows = {name: torch.from_numpy(vars(self.history)[name]) for name in _ARRAYS}
        rows["ends"] = torch.from_numpy(self.ends)
        return {
            "format": FORMAT,
            "kind": "predictor",
            **description,
            "inputs": self.inputs.describe(),
            "weights": {name: w.cpu() for name, w in algorithm.state_dict().items()},
            "intervals": self.calibration._asdict(),
            "series": {"names": self.tasks, **rows, "spelling": asdict(self.spelling)},
        }

    @property
    def model(self) -> torch.nn.Module:
        return self.forecasting.algorithm.model

    @property
    def tasks(self) -> list[str]:
        return self.history.names

    def forecast(self, future: object, options: Options, level: float | None) -> "pd.DataFrame":
        import pandas as pd  # slow to import

        form = self.inputs
        history = self.history if future is None else self._asked(future, options)[0]
        series, ahead = np.divmod(np.arange(len(self.ends) * form.horizon), form.horizon)
        times = form.frequency.after(self.ends[series], ahead + 1, self.history.times)
        is_kept = self._has_features(history, series, ahead, times)
        keys = self.spelling.columns(self.tasks, series[is_kept], times[is_kept])
        found = self._answers(history, self._origins, level)
        named = ("prediction", found.outputs), ("lower", found.lower), ("upper", found.upper)
        columns = {n: each.flatten().numpy()[is_kept] for n, each in named if each is not None}
        if clash := columns.keys() & (own := (form.task_column, form.order.name)):
            raise InputError(f"The output has its own column {min(clash)!r}. Rename yours.")
        return pd.DataFrame(dict(zip(own, keys, strict=True)) | columns)

    def predict(
        self, inputs: object, options: Options, level: float | None, threshold: float | None
    ) -> Answers:
        cells = self.inputs.open_table(inputs, **options)
        history, series, ahead = self._asked(cells, options)
        if (series < 0).any():
            raise InputError(
                f"{cells.where(self.inputs.order.name, series.argmin())} is not {self._reach}. Add "
                "the series' latest rows to the predictor, or leave this row out."
            )
        numbers, rows = np.unique(series, return_inverse=True)
        found = self._answers(history, self._origins.at(numbers), level)
        return map_tensors(lambda each: each[rows, ahead, None], found)

    def score(
        self, labelled: object, options: Options, threshold: float | None
    ) -> dict[str, object]:
        form, cells = self.inputs, self.inputs.open_table(labelled, **options)
        (history, series, ahead), targets = self._asked(cells, options), form.target.raw(cells)
        if not (is_scored := (series >= 0) & ~np.isnan(targets)).any():
            raise InputError(
                f"{cells.origin} has no {form.target.name!r} {self._reach}. Give such rows."
            )
        if others := listing(cells.lines[~is_scored].tolist()):
            log.warning("Left out, without a target or not %s: lines %s.", self._reach, others)
        numbers, rows = np.unique(series[is_scored], return_inverse=True)
        truth, origins = np.full((len(numbers), form.horizon), math.nan), self._origins.at(numbers)
        truth[rows, ahead[is_scored]] = targets[is_scored]
        found = self._answers(history, origins, None if self.calibration.errors is None else LEVEL)
        naive_errors = self.history.naive_errors(*origins, form.season)
        steps = np.arange(form.horizon)
        return forecast_scores(torch.from_numpy(truth), found, steps, naive_errors)

    def with_examples(self, support: object, options: Options) -> Self:
        form = self.inputs
        rows, found = form.read_series(form.open_table(support, **options), [form.target])
        spelling = form.spelling_of(support, found, self.spelling.date_form)
        history = self.history.joined(rows)
        ends = np.r_[self.ends, np.full(len(history.names) - len(self.ends), -np.inf)]
        np.maximum.at(ends, history.numbers_of(rows.names), rows.ends(form.horizon))
        return replace(self, history=history, ends=ends, spelling=spelling)._observed()

    def without(self, inputs: object, classes: Iterable[object], options: Options) -> Self:
        raise InputError(
            "A predictor of series cannot remove rows. Correct a value by adding its row again, or "
            "make the predictor again from its run and the rows that remain."
        )

    def only(self, name: str) -> Self | None:
        return self._only(numbers) if (numbers := self.history.numbers_of([name]))[0] >= 0 else None

    def copied_to(self, device: torch.device) -> Self:
        algorithm = copy.deepcopy(self.forecasting.algorithm).to(device)
        forecasting = Forecasting(algorithm, self.inputs, len(self.ends))
        return replace(self, forecasting=forecasting)._traced()

    def exported(self) -> torch.nn.Module:
        """Each series keeps the weights that it adapts to now."""

        def adapt(view: Algorithm, task: Task) -> Scores:
            """Several series keep only their heads, so note whether anything else has changed."""
            weights = map_tensors(Tensor.detach, adapted_weights(view, task))
            if is_one:
                return map_tensors(Tensor.clone, weights)
            head = {name: weights[name].clone() for name in view.find_head().names()}
            prior = view.model.named_parameters()
            moved = [(weights[name] != own).any() for name, own in prior if name not in head]
            return head | {"(others)": torch.stack(moved).any()}

        batches = (task for task, *_ in task_batches(self.inputs, self.history, self._origins))
        algorithm, is_one = self.forecasting.algorithm, len(self.ends) == 1
        stacked = Evaluator(algorithm, adapt, expected_tasks=1).scores(batches)
        stacked.pop(GROUP, None)
        if not is_one and stacked.pop("(others)").any():
            raise cannot_share("more than the head")
        own = {name: rows[0].float() for name, rows in stacked.items()} if is_one else {}
        model = materialize(self.model, own)
        is_signed = torch.tensor([*self.history.was_negative(*self._origins), False])[:, None]
        network = _Exported(self.inputs, model.cpu().float(), self.calibration.weight, is_signed)
        return (network if is_one else ByTask(network, model, stacked, self.inputs.horizon)).eval()

    @cached_property
    def _origins(self) -> Origins:
        last = self.history.last_rows(self.history.times <= self.ends[self.history.series])
        return Origins(np.arange(len(self.ends)), self.history.steps[last] + 1)

    @property
    def _reach(self) -> str:
        return f"among the next {self.inputs.horizon} steps of a series that the predictor has"

    def _only(self, numbers: np.ndarray) -> Self:
        return replace(self, history=self.history.only(numbers), ends=self.ends[numbers])

    def _observed(self) -> Self:
        """The series that have a value to start from."""
        if not (has_value := np.isfinite(self.ends)).any():
            raise InputError("No row has a target, so there is nothing to continue. Fill some in.")
        if empty := listing(np.array(self.tasks, object)[~has_value]):
            log.warning("Left out, without any target: the series %s.", empty)
        return self._only(np.flatnonzero(has_value))

    def _traced(self) -> Self:
        """Forecast once, so that the first request is as quick as the others."""
        self._answers(self.history, self._origins.at(slice(_SERIES_TO_TRACE)), None)
        return self

    def _asked(self, table: object, options: Options) -> tuple[History, np.ndarray, np.ndarray]:
        """The history with a table's features that are known ahead, and never with its targets.

        Also returns each row's series, or -1 if the row is out of reach, and its step ahead.
        """
        form, cells = self.inputs, self.inputs.open_table(table, **options)
        rows, found = form.read_series(cells, form.ahead)
        values, known = np.full_like(rows.values, math.nan), slice(1, 1 + len(form.ahead))
        values[:, known] = rows.values[:, known]
        own = self.history.numbers_of(rows.names)[rows.series]
        steps = (form.frequency.places(rows.times) - form.frequency.places(self.ends)[own]).round()
        series, ahead = np.full((2, len(cells.lines)), -1)
        series[found.rows] = np.where((steps > 0) & (steps <= form.horizon), own, -1)
        ahead[found.rows] = steps - 1
        return self.history.joined(replace(rows, values=values)), series, ahead

    def _has_features(
        self, history: History, series: np.ndarray, ahead: np.ndarray, times: np.ndarray
    ) -> np.ndarray:
        """Which steps can be forecast: those with a row, if there are features known ahead."""
        if not (names := [column.name for column in self.inputs.ahead]):
            return np.ones(len(series), bool)
        rows = history.rows_at(series, self._origins.steps[series] + ahead)
        first = (has_row := rows >= 0).argmin()
        example = f"{quoted(self.tasks[series[first]])} at {self.spelling.times(times[[first]])[0]}"
        if not has_row.any():
            raise InputError(
                f"This forecast needs the future values of {listing(names)}, such as those of "
                f"{example}. Give them in {worded(python='future=TABLE', command='--future FILE')}"
                f". If they are not known ahead, train without them: {setting('data.features')} "
                "lists the columns to use."
            )
        if count := (~has_row).sum():
            log.warning("Left out, without future features: %d steps, such as %s.", count, example)
        gaps = np.isnan(history.values[rows[has_row], 1:]).sum(0)
        for column, count in zip(self.inputs.ahead, gaps, strict=False):
            if count and column.kind != "text":
                log.warning("%d future rows lack %r, which counts as usual.", count, column.name)
        return has_row

    def _answers(self, history: History, origins: Origins, level: float | None) -> Answers:
        if level is not None and self.calibration.errors is None:
            raise InputError(
                "This predictor has no held-out errors to make intervals from. Make it from a run "
                "that has finished, and whose validation and test had nine values or more."
            )
        values = (found := self.forecasting(history, origins)).values(self.calibration.weight)
        if len(wrong := origins.series[~values.isfinite().all(1).numpy()]):
            fault = "is not finite. Look for an extreme value in its rows"
            raise InputError(f"The forecast of {quoted(history.names[wrong[0]])} {fault}.")
        return Answers(values, *(() if level is None else self.calibration.bounds(found, level)))


class _Exported(torch.nn.Module):
    """From raw windows to forecasts. ``is_signed`` has a row for each series and one for others."""

    def __init__(
        self, form: SeriesFormat, model: torch.nn.Module, weight: float, is_signed: Tensor
    ) -> None:
        super().__init__()
        self.model, self._form, self._weight, self._is_signed = model, form, weight, is_signed

    def forward(self, raw: Tensor, series: Tensor | None = None) -> Tensor:
        x, start, scale = self._form.prepared(raw)
        values = start + self._weight * scale * self.model(**x)[..., 0]
        is_signed = self._is_signed[:1] if series is None else self._is_signed[series]
        is_signed = is_signed | (raw[:, : self._form.window, 0] < 0).any(1, keepdim=True)
        return torch.where(is_signed, values, values.clamp(min=0))
