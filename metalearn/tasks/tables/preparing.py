"""From a table's cells to coded rows, grouped into tasks and splits."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing
from metalearn.core.names import loose_key
from metalearn.core.targets import Labels
from metalearn.tasks.splits import Findings, held_out_splits
from metalearn.tasks.tables.cells import Cells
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
from metalearn.tasks.tables.grouping import given_splits, rows_by_task, without_copies
from metalearn.tasks.tables.lags import LaggedTargets, persistence_of
from metalearn.tasks.tables.times import order_in
from metalearn.tasks.timeline import Periods

#: With lags, the share of a typical series' time that the test takes.
_TEST_SHARE = 0.3


class Roles(NamedTuple):
    """The columns that the user has named. With ``features=None``, all the others are features."""

    task: str
    target: str
    order: str | None
    split: str | None
    features: list[str] | None
    categorical: list[str]


class PreparedTable:
    """A table as tensors. ``hold_out`` and then ``code`` complete it.

    Attributes:
        rows: The usable rows of each task, in the order of ``times`` if there are any.
        splits: The tasks of each split.
        form: How the columns are coded.
        x, y: The coded inputs and targets of every row.
        classes: The names of the labels in ``y``.
        lagged, periods: With lags, the earlier targets, and when validation and the test begin.
        several: The target, if a row may have several labels.
    """

    def __init__(
        self,
        cells: Cells,
        roles: Roles,
        kind: str | None,
        lags: int | Sequence[int] | None,
        decimal: str | None,
    ) -> None:
        self.findings = findings = Findings()
        self._task, self._target = task, target = cells.title(roles.task), cells.title(roles.target)
        self._order = None if roles.order is None else cells.title(roles.order)
        self._split = None if roles.split is None else cells.title(roles.split)
        self._declared = set(map(cells.title, roles.categorical))
        self._features = self._feature_names(cells, roles.features)
        if lags and roles.features is None and not cells.legacy:
            # Every forecast lies beyond the times that were trained on, where a model is arbitrary.
            self._features = [name for name in self._features if name != self._order]
        numeric = [target, self._order, *(n for n in self._features if n not in self._declared)]
        cells.settle_mark([name for name in numeric if name], decimal)
        if lags and not kind and kind_of(cells, target) == "number":  # such as small counts
            kind = "regression"
        self.has_classes = has_classes(cells, target, kind)
        self._y = y = labels_in(cells, target) if self.has_classes else target_values(cells, target)
        self.several = Labels.asked_by(y, cells.label_separator) if self.has_classes else None
        self.times = order_in(cells, self._order, decimal) if self._order else None
        self.lagged: LaggedTargets | None = None
        if lags:
            if self._order is None or self.times is None or self.has_classes:
                raise InputError("lags needs an order_column and numeric targets.", argument="lags")
            self.lagged = LaggedTargets(cells, task, self._order, self.times, y, lags)
        has_target = y != "" if self.has_classes else ~np.isnan(y)
        rows = rows_by_task(cells, task, has_target, self.times, findings)
        if self.lagged:
            rows = {name: own[self.lagged.is_usable[own]] for name, own in rows.items()}
        findings.leave_out("tasks shorter than the lags", *(n for n in rows if len(rows[n]) < 2))
        self.rows = {name: own for name, own in rows.items() if len(own) > 1}
        self.periods: Periods | None = None

    def hold_out(self, cells: Cells, share: float, seed: int, keep_copies: bool) -> None:
        """Split the tasks. A copy, or a task of nearly the same name, stays with its original."""
        given, kin = given_splits(cells, self._split, self.rows) if self._split else {}, None
        if not keep_copies:
            hashes = cells.row_hashes([*filter(None, [self._order]), *self._features], self._y)
            self.rows, originals = without_copies(self.rows, hashes, given, self.findings)
            kin = {name: loose_key(original) for name, original in originals.items()}
        self.splits = held_out_splits(self.rows, given, share, seed, "tasks", at_least=2, kin=kin)
        if self.lagged and not cells.legacy:
            firsts, lasts = self.lagged.steps[[own[[0, -1]] for own in self.rows.values()]].T
            length = max(round(_TEST_SHARE * np.median(lasts - firsts + 1)), 1)
            self.periods = Periods.before(firsts, lasts, length)

    def code(self, cells: Cells, *, has_own_classes: bool) -> None:
        """Fit the coding on the training tasks alone, and apply it to all."""
        target, findings, lagged = self._target, self.findings, self.lagged
        training = np.concatenate([self.rows[name] for name in self.splits["train"]])
        columns = fitted_features(cells, self._features, self._declared, training, findings)
        if not columns and not lagged:
            fault = "has no feature column beside the task and the target"
            raise InputError(f"{cells.origin} {fault}.{findings.and_omissions()}")
        for name in (c.name for c in columns if c.kind == "number" and c.name != self._order):
            warn_if_identifier(name, cells.numbers(name))
        if self.has_classes:
            known = None if has_own_classes else training
            if self.several:
                self.classes, codes = coded_labels(target, self._y, known, findings)
            else:
                self.classes, codes = coded_classes(target, self._y, self.used, known, findings)
                self.rows = {name: own[codes[own] >= 0] for name, own in self.rows.items()}
            shared = [] if has_own_classes else self.classes
            goal = Column(name=target, kind="text", categories=shared)
            self.y = torch.from_numpy(codes)
        else:
            goal = Column(name=target, spelling=cells.spellings.get(target) or None)
            if not (lagged and lagged.unit):  # or else each task is scaled as it is drawn
                goal = goal.fitted(self._y[training], may_log=False)
            self.y = encode_columns([goal], torch.from_numpy(self._y).unsqueeze(1)).float()
        plain = [column for column in columns if column.kind != "array"]
        raw, numbers = raw_columns(plain, cells, quiet=True), lagged.lags if lagged else []
        raw = torch.cat([raw, torch.from_numpy(lagged.earlier)], 1) if lagged else raw
        lags = [replace(goal, name=f"{target} (lag {lag})", kind="lag") for lag in numbers]
        self.form = TableFormat(
            features=[*plain, *lags, *columns[len(plain) :]],
            targets=[goal],
            task_column=self._task,
            decimal=cells.mark,
            order_column=self._order if lags else None,
            lags=numbers,
            order_form=cells.spellings.get(self._order) if lagged and self._order else None,
            frequency=lagged.frequency if lagged else None,
            unit=lagged.unit if lagged else None,
            legacy=cells.legacy,
        )
        if lagged and self.periods:
            series = (self.rows[name] for name in self.splits["train"])
            series = (own[lagged.steps[own] < self.periods.val] for own in series)
            persistence = persistence_of(self._y, lagged.earlier[:, 0], series)
            self.form = replace(self.form, persistence=persistence)
        self.x = EncodedRows(self.form.features, raw, cells)
        first = sum(len(column.categories) or 1 for column in plain)
        self.lag_columns = {lag: first + place for place, lag in enumerate(numbers)}
        self.gaps = int(raw.isnan()[self.used].sum())

    def examples(self, rows: np.ndarray, known: np.ndarray) -> tuple[Tensor, Tensor, Tensor | None]:
        """The inputs and targets of one task's rows. If it has its own scale, that is returned too.

        The scale comes from the ``known`` rows, as a predictor's comes from its support set.
        """
        x, lagged = self.x[rows], self.lagged
        if not (lagged and lagged.unit):
            return x, self.y[rows], None
        y, earlier = torch.from_numpy(self._y), torch.from_numpy(lagged.earlier)
        centre, scale = self.form.series_scale(y[known], earlier[known])[0]
        start = self.form.baselines(earlier[rows], centre)
        x[:, list(self.lag_columns.values())] = ((earlier[rows] - start) / scale).float()
        return x, ((y[rows, None] - start) / scale).float(), scale.float()

    @property
    def used(self) -> np.ndarray:
        return np.concatenate(list(self.rows.values()))

    @cached_property
    def digest(self) -> str:
        return self.x.digest(self.used, self.y)

    def _feature_names(self, cells: Cells, given: list[str] | None) -> list[str]:
        task, target = self._task, self._target
        if self._order in (task, target):
            fault = f"is also the {'task' if self._order == task else 'target'}"
            raise InputError(f"order_column {fault}. Name one of times.", argument="order_column")
        if given is None:
            unnamed = (f"column {number}" for number in cells.unnamed)
            self.findings.leave_out("columns without a name", *unnamed)
            given = [name for name in cells.names if name not in (task, target)]
        names = [title for title in map(cells.title, given) if title != self._split]
        if len({task, target, *names}) < 2 + len(names):
            raise InputError(
                f"The task ({task!r}), the target ({target!r}) and the features ({listing(names)}) "
                "must all be different columns."
            )
        return names
