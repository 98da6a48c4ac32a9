"""From a table's cells to coded rows, grouped into tasks and splits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.names import name_key
from metalearn.core.targets import Labels
from metalearn.tasks.splits import held_out_splits
from metalearn.tasks.tables.coding import Column, EncodedRows, encode_columns, raw_columns
from metalearn.tasks.tables.columns import (
    coded_classes,
    coded_labels,
    fitted_features,
    has_classes,
    kind_of,
    labels_in,
    target_values,
    warn_if_identifier,
)
from metalearn.tasks.tables.format import TableFormat
from metalearn.tasks.tables.grouping import (
    given_splits,
    rows_by_group,
    rows_by_name,
    without_copies,
)
from metalearn.tasks.tables.lags import listed_lags, persistence_of, regular_frequency
from metalearn.tasks.tables.roles import Roles
from metalearn.tasks.tables.times import SortedRows, order_in
from metalearn.tasks.timeline import Periods, smallest_unit

#: With lags, the share of a typical series' time that the test takes.
_TEST_SHARE = 0.3


class PreparedTable:
    """A table as tensors. ``hold_out`` and then ``code`` complete it. It does not keep the cells.

    Attributes:
        rows: The usable rows of each group, in the order of ``times``.
        times: Each row's value in the order column, or else 0.
        splits: The groups of each split.
        form: How the columns are coded.
        x, y: The coded inputs and targets of every row.
        classes: The names of the labels in ``y``.
        steps, periods: With lags, each row's place in time, and when validation and the test begin.
        several: The target, if a row may have several labels.
    """

    def __init__(self, roles: Roles, kind: str | None, lags: int | Sequence[int] | None) -> None:
        cells, target, self.is_ordered = roles.cells, roles.target, bool(roles.order)
        if lags and not kind and kind_of(cells, target) == "number":  # such as small counts
            kind = "regression"
        self.has_classes = has_classes(cells, target, kind)
        self._y = y = labels_in(cells, target) if self.has_classes else target_values(cells, target)
        self.several = Labels.asked_by(y, cells.label_separator) if self.has_classes else None
        self.times = order_in(cells, roles.order) if roles.order else np.zeros(len(y))
        self.form = TableFormat(task_column=roles.task, decimal=cells.mark, legacy=cells.legacy)
        has_target = y != "" if self.has_classes else ~np.isnan(y)
        self.rows = rows_by_group(cells, roles.task, has_target, self.times)
        self._earlier = np.empty((len(y), 0))
        self.periods: Periods | None = None
        if lags:
            self._add_lags(roles, lags)

    def _add_lags(self, roles: Roles, lags: int | Sequence[int]) -> None:
        cells, order, times = roles.cells, roles.order, self.times
        if not order or self.has_classes:
            raise InputError("lags needs an order_column and numeric targets.")
        named = rows_by_name(cells.texts(roles.task), name_key).items()  # also without a target
        series = SortedRows(cells, order, {n: r[~np.isnan(times[r])] for n, r in named if n}, times)
        form = replace(self.form, order_column=order, lags=listed_lags(lags, series))
        if not cells.legacy:
            form = replace(form, frequency=regular_frequency(series), unit=smallest_unit(self._y))
        self.form = replace(form, order_form=cells.spellings.get(order))
        self._earlier, is_usable = form.lagged(series, times, self._y)
        self.steps = np.unique(times, return_inverse=True)[1]
        if form.frequency:
            self.steps[series.rows] = form.frequency.steps(series.times, series.series)
        rows = {name: own[is_usable[own]] for name, own in self.rows.items()}
        short = (name for name in rows if len(rows[name]) < 2)
        cells.findings.leave_out("groups shorter than the lags", *short)
        self.rows = {name: own for name, own in rows.items() if len(own) > 1}

    def hold_out(self, roles: Roles, share: float, seed: int, keep_copies: bool) -> None:
        """Split the groups. A copy, or one of nearly the same name, stays with its original."""
        given, kin = given_splits(roles.cells, roles.split, self.rows) if roles.split else {}, None
        if not keep_copies:
            self.rows, kin = without_copies(roles, self._y, self.rows, given)
        self.splits = held_out_splits(self.rows, given, share, seed, "groups", at_least=2, kin=kin)
        if self.form.unit:
            firsts, lasts = self.steps[[own[[0, -1]] for own in self.rows.values()]].T
            length = max(round(_TEST_SHARE * np.median(lasts - firsts + 1)), 1)
            self.periods = Periods.before(firsts, lasts, length)
            series = (self.rows[name][: self.bounds(name)[1]] for name in self.splits["train"])
            persistence = persistence_of(self._y, self._earlier[:, 0], series)
            self.form = replace(self.form, persistence=persistence)

    def bounds(self, name: str) -> list[int]:
        """Where a group's rows of each period begin, and where the last period's end."""
        steps = self.steps[self.rows[name]]
        return [0, *steps.searchsorted(self.periods or ()).tolist(), len(steps)]

    def code(self, roles: Roles, *, has_own_classes: bool) -> None:
        """Fit the coding on the training groups alone, and apply it to all."""
        cells, target, numbers = roles.cells, roles.target, self.form.lags
        training = np.concatenate([self.rows[name] for name in self.splits["train"]])
        if not (columns := fitted_features(roles, training)) and not numbers:
            fault = "has no feature column beside the group and the target"
            raise InputError(f"{cells.origin} {fault}.{cells.findings.and_omissions()}")
        for name in (c.name for c in columns if c.kind == "number" and c.name != roles.order):
            warn_if_identifier(name, cells.numbers(name))
        if self.has_classes:
            known = np.arange(len(self._y)) if has_own_classes else training
            if self.several:
                self.classes, codes = coded_labels(roles, self._y, known)
            else:
                self.classes, codes = coded_classes(roles, self._y, self.used, known)
                self.rows = {name: own[codes[own] >= 0] for name, own in self.rows.items()}
            shared = [] if has_own_classes else self.classes
            goal = Column(name=target, kind="text", categories=shared)
            self.y = torch.from_numpy(codes)
        else:
            goal = Column.of(cells, target)
            if not self.form.unit:  # or else each task is scaled as it is drawn
                goal = goal.fitted(self._y[training], may_log=False)
            self.y = encode_columns([goal], torch.from_numpy(self._y).unsqueeze(1)).float()
        plain = [column for column in columns if column.kind != "array"]
        raw = torch.cat([raw_columns(plain, cells, quiet=True), torch.from_numpy(self._earlier)], 1)
        lags = [replace(goal, name=f"{target} (lag {lag})", kind="lag") for lag in numbers]
        features = [*plain, *lags, *columns[len(plain) :]]
        self.form = replace(self.form, features=features, targets=[goal])
        self.x = EncodedRows(features, raw, cells)
        first = sum(len(column.categories) or 1 for column in plain)
        self.lag_places = slice(first, first + len(lags))  # in ``x``
        self.gaps = int(raw.isnan()[self.used].sum())

    def examples(self, rows: np.ndarray, known: np.ndarray) -> tuple[Tensor, Tensor, Tensor | None]:
        """The inputs and targets of one group's rows, and its scale if it has its own.

        The scale comes from the ``known`` rows, as a predictor's comes from its support set.
        """
        if not self.form.unit:
            return self.x[rows], self.y[rows], None
        x, y, earlier = self.x[rows], torch.from_numpy(self._y), torch.from_numpy(self._earlier)
        centre, scale = self.form.series_scale(y[known], earlier[known])[0]
        start = self.form.baselines(earlier[rows], centre)
        x[:, self.lag_places] = (earlier[rows] - start) / scale
        return x, ((y[rows, None] - start) / scale).float(), scale.float()

    @property
    def used(self) -> np.ndarray:
        return np.concatenate(list(self.rows.values()))

    @cached_property
    def digest(self) -> str:
        return self.x.digest(self.used, self.y)
