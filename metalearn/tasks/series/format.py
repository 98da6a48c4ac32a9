"""The input format of series: tables become a ``History``, and its windows become tasks."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.task import Task
from metalearn.tasks.input_format import random_batch, stored_as
from metalearn.tasks.series.history import History
from metalearn.tasks.series.reading import Spelling, date_form_of, sorted_rows, wall_times
from metalearn.tasks.series.smoothing import calendar_inputs, feature_inputs, smoothed
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.coding import Column, encode_columns
from metalearn.tasks.tables.columns import kind_of
from metalearn.tasks.tables.reading import TableReader, read_table
from metalearn.tasks.tables.settings import Reading
from metalearn.tasks.tables.times import SortedRows, order_in
from metalearn.tasks.timeline import Frequency

#: Errors of the first forecast are cut at so many scales: a support set's, and a query's.
_MOST_SUPPORT_ERROR, _MOST_QUERY_ERROR = 8.0, 100.0


class Origins(NamedTuple):
    """Forecasts to make: each one's series, and the step of its first value."""

    series: np.ndarray
    steps: np.ndarray

    def at(self, places: np.ndarray | slice) -> "Origins":
        return Origins(self.series[places], self.steps[places])


@stored_as("series")
@dataclass(frozen=True, kw_only=True)
class SeriesFormat(TableReader):
    """A table with a row for each series and time.

    A raw input has a row for each of ``window + horizon`` steps, with the target, the step's
    number, and the features in order. The targets of the last ``horizon`` rows are not read.

    Args:
        ahead, fixed: The features that change and are known ahead, and those of a whole series.
        unit: The scale of a series of zeros.
        shots, stride: A support set has so many earlier windows, so many steps apart.
        is_local: Whether dates with a time zone count by their own clocks, as days and months do.
        needs_float64: Whether float32 would round the changes of some training series.
    """

    task_column: str
    order: Column
    target: Column
    ahead: list[Column]
    fixed: list[Column]
    frequency: Frequency
    horizon: int
    season: int
    window: int
    shots: int
    stride: int
    unit: float
    decimal: str | None
    is_local: bool
    needs_float64: bool

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        parts: dict[str, object] = {"frequency": Frequency(**settings["frequency"])}
        parts |= {key: Column(**settings[key]) for key in ("order", "target")}
        parts |= {key: [Column(**c) for c in settings[key]] for key in ("ahead", "fixed")}
        return cls(**{**settings, **parts})

    def settings(self) -> dict[str, object]:
        return asdict(self)

    def open_table(self, source: object, **options: str | None) -> Cells:
        columns = self.order, *self.columns
        names = [self.task_column, *(column.name for column in columns)]
        cells = read_table(source, Reading(names, options))
        numeric = [c.name for c in columns if c.kind != "text" and c.name in cells]
        cells.settle_mark(numeric, self.decimal)
        return cells

    def read(self, inputs: object, **options: str | None) -> History:
        return self.read_series(self.open_table(inputs, **options), self.columns)[0]

    @property
    def columns(self) -> list[Column]:
        """Those of a history's values."""
        return [self.target, *self.ahead, *self.fixed]

    def read_series(self, cells: Cells, needs: list[Column]) -> tuple[History, SortedRows]:
        """Also returns the table's rows behind it. Only the columns in ``needs`` must be there."""
        if (self.order.kind == "date") != (kind_of(cells, order := self.order.name) == "date"):
            fault = f"is not a {self.order.kind}, as the times were in training. Write one"
            raise InputError(f"{cells.where(order, 0)} {fault}.")
        times = order_in(cells, order, self.order.spelling)
        times = wall_times(cells, order, times) if self.is_local else times
        found = sorted_rows(cells, self.task_column, order, times)
        found.require_steps(self.frequency)
        values = [
            column.raw(cells) if column in needs or column.name in cells else times * np.nan
            for column in self.columns
        ]
        cells.findings.report()
        raw = np.stack(values, 1)[found.rows]
        return History(found.names, found.series, found.times, raw, self.frequency), found

    def spelling_of(self, source: object, found: SortedRows, usual: str | None = None) -> Spelling:
        """``found`` has the rows of the table ``source``."""
        import pandas as pd  # slow to import

        titles = map(found.cells.title, (self.task_column, self.order.name))
        types = dict(source.dtypes) if isinstance(source, pd.DataFrame) else {}
        date_form = date_form_of(found, self.is_local, usual) if self.order.kind == "date" else None
        return Spelling(date_form, [str(types.get(t, "")) or None for t in titles], self.is_local)

    def windows(self, history: History, origins: Origins, earlier: int = 0) -> Tensor:
        """Raw inputs, which begin so many steps earlier. They have the future's targets too."""
        steps = origins.steps[:, None] + np.arange(-self.window - earlier, self.horizon)
        rows = history.rows_at(origins.series[:, None], steps)
        raw = np.where(rows[..., None] < 0, np.nan, history.values[rows])
        if count := len(self.fixed):
            raw[..., -count:] = history.latest_values[origins.series, None, -count:]
        return torch.from_numpy(np.insert(raw, 1, steps, axis=2))

    def prepared(self, raw: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """The network's inputs, and the start and the scale of ``start + scale * correction``."""
        found = smoothed(raw[:, : self.window, 0], self.season, self.horizon, self.unit)
        past, steps = [found.past], [found.steps]
        if self.season > 1:
            steps.append(calendar_inputs(raw[:, self.window :, 1], self.season))
        if self.ahead:
            own = raw[:, :, 2 : 2 + len(self.ahead)].flatten(0, 1)
            coded = []
            for column, cells in zip(self.ahead, own.split(1, 1), strict=True):
                # An empty category means none of them, such as no holiday.
                is_unknown = cells.isnan() & (column.kind != "text")
                coded.append(torch.where(is_unknown, math.nan, encode_columns([column], cells)))
            by_time = torch.cat(coded, 1).float().unflatten(0, (-1, raw.shape[1]))
            is_gap = F.pad(raw[:, : self.window, :1].isnan(), (0, 0, 0, self.horizon))
            by_time = torch.where(is_gap, math.nan, by_time)
            steps.append(feature_inputs(by_time, found.weights, self.season))
        if self.fixed:
            past.append(encode_columns(self.fixed, raw[:, -1, -len(self.fixed) :]).float())
        x = {"past": torch.cat(past, 1), "steps": torch.cat(steps, 2), "spread": found.spread}
        return x, found.forecast, found.scale

    def encode(self, raw: Tensor) -> dict[str, Tensor]:
        return self.prepared(raw)[0]

    def tasks(
        self, history: History, origins: Origins, seen: tuple[np.ndarray, np.ndarray] | None = None
    ) -> tuple[Task, Tensor, Tensor]:
        """A batch of tasks, and each one's first forecast and scale.

        The query is the window at the origin, and the support set has earlier ones. A target is
        the error of the first forecast, in scales, or NaN if it is not known at the origin.

        Args:
            seen: The steps at which each task's known targets start and end. By default, it
                knows all before its origin.
        """
        raw, horizon = self.windows(history, origins, self.shots * self.stride), self.horizon
        limits = seen or (np.full(len(raw), -np.inf), origins.steps)
        first, end = (torch.from_numpy(limit)[:, None] for limit in limits)
        raw[..., 0].masked_fill_((raw[..., 1] < first) | (raw[..., 1] >= end), math.nan)
        future = raw[:, None, -horizon:, 0].clone()
        raw[:, -horizon:, 0] = math.nan
        windows = raw.unfold(1, self.window + horizon, self.stride).transpose(2, 3)
        x, start, scale = self.prepared(windows.flatten(0, 1))
        start, scale = (each.unflatten(0, (len(raw), -1)) for each in (start, scale))
        errors = (torch.cat([windows[:, :-1, -horizon:, 0], future], 1) - start) / scale
        has_past = (~windows[:, :-1, :-horizon, 0].isnan()).sum(2, keepdim=True) > 1
        support = errors[:, :-1].where(has_past, math.nan)
        x = {name: each.unflatten(0, (len(raw), -1)) for name, each in x.items()}
        task = Task(
            {name: each[:, :-1] for name, each in x.items()},
            support.clamp(-_MOST_SUPPORT_ERROR, _MOST_SUPPORT_ERROR).float(),
            {name: each[:, -1:] for name, each in x.items()},
            errors[:, -1:].clamp(-_MOST_QUERY_ERROR, _MOST_QUERY_ERROR).float(),
            extras={"group": torch.from_numpy(origins.series)},
        )
        return task, start[:, -1], scale[:, -1]

    def example_inputs(self) -> Tensor:
        raw = 1 + random_batch((self.window + self.horizon, 2 + len(self.ahead) + len(self.fixed)))
        raw[..., 1], raw[0, : -self.horizon - 3] = torch.arange(raw.shape[1]), math.nan
        for place, column in enumerate([*self.ahead, *self.fixed], 2):
            raw[..., place] = column.typical(raw[..., place])
        return raw
