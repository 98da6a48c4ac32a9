"""``Series``: tasks from many time series."""

import copy
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from metalearn.core.approximations import stop_gradient
from metalearn.core.errors import InputError, require_count
from metalearn.core.introspection import repr_of
from metalearn.core.names import listed_names
from metalearn.core.task import Task
from metalearn.core.wording import setting
from metalearn.tasks.series.format import Origins, SeriesFormat
from metalearn.tasks.series.history import History
from metalearn.tasks.series.holding_out import hold_out
from metalearn.tasks.series.reading import sorted_rows, wall_times
from metalearn.tasks.source import DataFacts, DataSource, keys_of, sizes_of, uniform
from metalearn.tasks.splits import Findings, spread
from metalearn.tasks.tables.coding import Column
from metalearn.tasks.tables.columns import fitted_features, kind_of
from metalearn.tasks.tables.reading import read_table
from metalearn.tasks.tables.roles import Roles
from metalearn.tasks.tables.settings import Reading
from metalearn.tasks.tables.times import SortedRows, order_in
from metalearn.tasks.timeline import Frequency, smallest_unit, zero_filled

_MOST_STEPS = 2000
#: The share of training tasks that see only the end of their history, as a new series would.
_SHORTENED = 0.2
#: The network's bounds are trained to leave out this share on each side.
_TAIL = 0.05


class Series(DataSource):
    """Tasks from a table with a row for each series and time. A task is one forecast.

    Its query is the next ``horizon`` steps of one series, and its support set has earlier forecasts
    of that series with their outcomes. Validation and the test lie later in time than all training
    tasks. Train a ``models.Forecaster`` on it, with ``objective=Series.objective``.

    Args:
        root: A CSV, TSV, xlsx, Parquet or JSON Lines file, or a DataFrame.
        task_column: The column that names each row's series.
        target_column: The column to forecast.
        order_column: The column of times: dates, or whole numbers.
        horizon: The number of steps to forecast.
        season: The steps in a season, or 1 for none. By default it follows from the dates.
        features: By default, all the other columns. One that changes within a series must be known
            ahead.
        categorical: Features whose numbers are names.
        shots: The earlier forecasts in a support set. By default 8 to 24, by the horizon.
        held_out: The share of the series that are tested but not trained on.
        split_seed: Chooses those series.
        decimal: The decimal mark, ``"."`` or ``","``, if the file leaves it unclear.
        encoding: A text file's encoding, if it is not UTF-8 or UTF-16.
        sheet: A workbook's sheet, if several have the columns.
        strict: With ``False``, what may be misread is only a warning.

    Examples:
        >>> import pandas as pd
        >>> months = pd.period_range("2020-01", periods=40, freq="M")
        >>> rows = pd.DataFrame({"shop": "a", "month": months, "sales": np.arange(40) % 12})
        >>> columns = {"task_column": "shop", "target_column": "sales", "order_column": "month"}
        >>> Series(rows, **columns, horizon=6).task("train", 0).query_y.shape
        torch.Size([1, 6])
    """

    def __init__(
        self,
        root: object,
        *,
        task_column: str,
        target_column: str,
        order_column: str,
        horizon: int,
        season: int | None = None,
        features: Sequence[str] | None = None,
        categorical: Sequence[str] = (),
        shots: int | None = None,
        held_out: float = 0.2,
        split_seed: int = 0,
        decimal: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        strict: bool = True,
    ) -> None:
        for name, count in {"horizon": horizon, "season": season, "shots": shots}.items():
            require_count(name, count, optional=name != "horizon")
            if (count or 0) > _MOST_STEPS:
                raise InputError(f"{name} may be at most {_MOST_STEPS:,}.")
        names = task_column, target_column, order_column, None
        how = {"decimal": decimal, "encoding": encoding, "sheet": sheet}
        expected = listed_names(names) + listed_names(features)
        cells = read_table(root, Reading(expected, how, strict=strict))
        roles = Roles(cells, names, features, categorical, forecasts=True)
        found, is_local = _rows_by_time(roles)
        frequency, y = _frequency(roles, found), cells.numbers(roles.target)
        ahead, fixed = _features(roles, found)
        columns = [y, *(column.raw(cells, quiet=True) for column in ahead + fixed)]
        values = np.stack(columns, 1)[found.rows]
        self.history = History(found.names, found.series, found.times, values, frequency)
        self.held_out = hold_out(self.history, horizon, held_out, split_seed)
        self._train_on(self.held_out.is_trained_on, self.held_out.periods.val)
        season = season or frequency.season
        changes = np.abs(np.diff(y[found.rows]))
        self.form = SeriesFormat(
            task_column=roles.task,
            order=Column.of(cells, roles.order, kind_of(cells, roles.order)),
            target=Column.of(cells, roles.target),
            ahead=ahead,
            fixed=fixed,
            frequency=frequency,
            horizon=horizon,
            season=season,
            window=season * math.ceil(max(6 * horizon, 4 * season, 36) / season),
            shots=shots or min(max(200 // horizon, 8), 24),
            stride=max(horizon // 6, 1),
            unit=smallest_unit(y[found.rows[self.held_out.is_trained_on]]),
            decimal=cells.mark,
            is_local=is_local,
            needs_float64=bool(
                np.nanmedian(changes) < 1e-4 * np.nanmedian(np.abs(y))
                or any(c.kind == "date" for c in ahead + fixed)
            ),
        )
        self.spelling = self.form.spelling_of(root, found)
        self._facts = DataFacts(findings=cells.findings)
        self._report(cells.findings)

    @staticmethod
    def objective(
        model: Callable[..., Tensor], x: dict[str, Tensor], y: Tensor, extras: object
    ) -> dict[str, Tensor]:
        """The forecast's absolute error, and the pinball loss of its bounds, in the series' scale.

        Args:
            model: For each window and step, it returns a correction of the first forecast, and the
                distances from there to the lower and the upper bound.
            x: The inputs ``past``, ``steps`` and ``spread``.
            y: The errors of the first forecast, with NaN for those that are not known.
            extras: Not used.
        """
        if (outputs := model(**x)).shape != (*y.shape, 3):
            raise InputError(
                f"A forecast needs outputs of the shape {(*y.shape, 3)}, not {tuple(outputs.shape)}"
                ". Use the model Forecaster, and an algorithm that starts from the model's own "
                "head, such as ALPaCA, ANIL or MAML."
            )
        correction, below, above = outputs.unbind(2)
        errors, is_known = zero_filled(y) - correction, ~y.isnan()
        fixed = stop_gradient(errors)  # the bounds must not pull the forecast from the median
        missed = (-fixed - below).relu() + (fixed - above).relu()
        losses = {"error": errors.abs(), "bounds": _TAIL * (below + above) + missed}
        count = is_known.sum().clamp(min=1)
        return {name: (each * is_known).sum() / count for name, each in losses.items()}

    def build(self, split: str, keys: Tensor) -> Task:
        if split != "train":
            own, count = self.held_out.origins[split], len(keys)
            seen = np.full(count, -np.inf), np.full(count, self.held_out.end_of(split))
            return self.form.tasks(self.history, own.at(keys.numpy() % len(own.series)), seen)[0]
        which, when, is_short, kept = uniform(keys, 0, 4).T
        starts, ends = self._spans[(which * len(self._spans)).astype(int)].T
        # Recent origins are likelier, since they are most like the future.
        rows = self._rows[ends - 1 - (when**1.5 * (ends - starts - 1)).astype(int)]
        origins = Origins(self.history.series[rows], self.history.steps[rows])
        first = origins.steps - 2 - (kept**2 * self.form.window).astype(int)
        before = self.history.steps[self._rows[self._rows.searchsorted(rows) - 1]]
        first = np.where(is_short < _SHORTENED, np.minimum(first, before), -np.inf)
        seen = first, np.full(len(keys), self._end)
        return self.form.tasks(self.history, origins, seen)[0]

    def sample(self, split: str, numbers: Sequence[int], *, seed: int = 0) -> Task:
        keys = keys_of(split, numbers, seed)
        tasks = self.build(split, keys if split == "train" else torch.tensor(list(numbers)))
        return replace(tasks, key=keys)

    def count_tasks(self, split: str, wanted: int) -> int:
        return wanted if split == "train" else min(wanted, len(self.held_out.origins[split].series))

    def with_held_out_data(self) -> Self:
        pooled = copy.copy(self)
        pooled._train_on(self.history.is_observed, math.inf)
        return pooled

    def model_arguments(self) -> dict[str, int]:
        x = self.form.encode(self.form.example_inputs())
        sizes = {"past_width": x["past"].shape[1], "step_width": x["steps"].shape[2]}
        return sizes | {"horizon": self.form.horizon}

    def make_input_format(self) -> SeriesFormat:
        return self.form

    def describe(self) -> dict[str, object]:
        history, digest = self.history, hashlib.sha256()
        for array in (history.series, history.steps, np.nan_to_num(history.values, nan=np.inf)):
            digest.update(array.tobytes())
        return {"tasks": self._splits(), "content": digest.hexdigest()[:16]}

    def __repr__(self) -> str:
        return repr_of(self, horizon=self.form.horizon, series=sizes_of(self._splits()))

    def _splits(self) -> dict[str, list[str]]:
        names, is_new = np.array(self.history.names, object), self.held_out.is_new
        return {"train": names[~is_new].tolist(), "test": names[is_new].tolist()}

    def _train_on(self, is_chosen: np.ndarray, end: float) -> None:
        self._rows, self._end = np.flatnonzero(is_chosen), end
        counts = np.bincount(self.history.series[self._rows])
        self._spans = np.stack([counts.cumsum() - counts, counts.cumsum()], 1)[counts > 1]

    def _report(self, findings: Findings) -> None:
        history, form, held_out = self.history, self.form, int(self.held_out.is_new.sum())
        lengths = np.bincount(history.series).tolist()
        season = f"a season of {form.season} steps"
        if form.season == 1:
            season = f"no season (if there is one, set {setting('data.season')})"
        cuts = [history.times[history.steps >= cut].min() for cut in self.held_out.periods]
        val, test = self.spelling.times(np.array(cuts))
        findings.lines += [
            f"Found {len(lengths)} series, with {spread(lengths)} rows each, in steps of "
            f"{history.frequency} and with {season}.",
            f"Validation starts at {val} and the test at {test}. Training sees neither, nor "
            f"{held_out} held-out series.",
        ]
        for kind, columns in (("Fixed features", form.fixed), ("Features known ahead", form.ahead)):
            findings.lines += [f"{kind}: {', '.join(map(str, columns))}."] * bool(columns)
        findings.report()


def _rows_by_time(roles: Roles) -> tuple[SortedRows, bool]:
    """Also returns whether dates count by their own clocks, as they do if all show one time."""
    cells, order = roles.cells, roles.order
    times, is_local = order_in(cells, order), False
    if kind_of(cells, order) == "date":
        local = wall_times(cells, order, times)
        if is_local := len(np.unique((local[~np.isnan(local)] % 1 * 1440).round())) == 1:
            times = local
    return sorted_rows(cells, roles.task, order, times), is_local


def _frequency(roles: Roles, found: SortedRows) -> Frequency:
    if len(found.names) == len(found.rows):
        fault = "has two rows. Name the column that says which series a row belongs to"
        raise InputError(f"No value of {roles.task!r} {fault}.")
    if (frequency := found.frequency()).skips_at_round_numbers(found.times, found.series):
        raise InputError(
            f"{roles.cells.where(roles.order, found.rows[0])} looks like a code for a period, and "
            "jumps at each year or day. Write dates, such as 2024Q4, 2024-12 or 2024-12-31 23:00."
        )
    found.require_steps(frequency)
    return frequency


def _features(roles: Roles, found: SortedRows) -> tuple[list[Column], list[Column]]:
    """The features that change within some series, and those that do not.

    They are known at every time, so all rows may decide their coding.
    """
    cells, ahead, fixed = roles.cells, list[Column](), list[Column]()
    if arrays := [name for name in roles.features if cells.holds_arrays(name)]:
        fix = f"List the other columns in {setting('data.features')}"
        raise InputError(f"{arrays[0]!r} holds arrays, which a forecast does not take. {fix}.")
    texts = {name: set(cells.texts(name)) for name in roles.features}
    flags = {name for name, own in texts.items() if len(own) == 2 and "" in own}  # as 1 and empty
    roles.categorical |= flags
    for column in fitted_features(roles, found.rows):
        values = column.raw(cells, quiet=True)[found.rows]
        values = np.isnan(values).astype(float) if column.name in flags else values
        is_given = ~np.isnan(values)
        changes = (np.diff(values[is_given]) != 0) & (np.diff(found.series[is_given]) == 0)
        (ahead if changes.any() else fixed).append(column)
    return ahead, fixed
