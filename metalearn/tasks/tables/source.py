"""``Table``: tasks from the rows of a table."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from statistics import median_low
from typing import Self

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing, require_choice, require_flag
from metalearn.core.introspection import repr_of
from metalearn.core.task import Task
from metalearn.tasks.classes import fitted_counts
from metalearn.tasks.episodes import protocols
from metalearn.tasks.source import DataFacts, DataSource, sizes_of
from metalearn.tasks.splits import Findings, spread
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.coding import Column, EncodedRows, encode_columns, raw_columns
from metalearn.tasks.tables.columns import (
    coded_classes,
    fitted_features,
    has_classes,
    labels_in,
    order_in,
    target_values,
    warn_if_identifier,
)
from metalearn.tasks.tables.drawing import Group, RowSampler
from metalearn.tasks.tables.format import TableFormat
from metalearn.tasks.tables.grouping import (
    given_splits,
    lagged_targets,
    rows_by_task,
    split_with_copies,
    without_copies,
)
from metalearn.tasks.tables.reading import read_table

_SAMPLINGS = ("balanced", "random", "stratified", "fully_balanced")
_MOST_POOLED_ROWS, _MOST_POOLED_CELLS = 50_000, 5_000_000


class Table(DataSource):
    """Tasks from the rows of a table, which a column sorts into groups such as customers.

    A task's support and query rows are drawn from one group. Whole groups are held out, and they
    may differ in length. Inputs, and targets in regression, are scaled by the training groups. A
    row without its group, target or order is left out; a missing feature counts as the training
    mean, or as no category.

    Args:
        root: A CSV, TSV, xlsx, Parquet, JSON Lines, npz or npy file, or a DataFrame. A column may
            hold arrays: lists of numbers, or the names of npy files.
        task_column: The column that names each row's group.
        target_column: The column to predict.
        features: By default, all columns but the task's and the target's.
        categorical: Features whose numbers are names.
        order_column: Makes the support rows a run of rows, and the queries those that follow.
        lags: Earlier targets of the same task as further features: a list of how many rows back, or
            a number n for 1 to n. A task's first rows then serve only as lags.
        split_column: Says ``train``, ``val`` or ``test``. A split that it lacks is drawn.
        sampling: How a support set takes classes: ``"balanced"``, with ``shots`` of each; or as
            many rows in all, at ``"random"``, or ``"stratified"`` by the task's own shares. The
            queries have the task's own shares, except with ``"fully_balanced"`` or ``ways``.
        kind: ``"regression"`` or ``"classification"``. By default, a target of texts or of ten
            whole numbers at most has classes.
        ways: Draw so many of a task's classes and shuffle their labels, for classes that differ
            from task to task. By default a label means the same in all tasks.
        shots: The rows in a support set, or for classes the rows of each. By default, what the data
            allows.
        queries: The same for the query set.
        train_ways: The ways of a training task, if they differ from the test's.
        train_shots: The shots of a training task, if they differ from the test's.
        train_queries: The queries of a training task, if they differ from the test's.
        held_out: The share of the groups for validation, and again for the test.
        split_seed: Chooses which groups are held out.
        decimal: The decimal mark, ``"."`` or ``","``, if the file leaves it unclear.
        encoding: A text file's encoding, if it is not UTF-8, UTF-16 or Windows-1252.
        sheet: A workbook's sheet, if several have the columns.
        strict: With ``False``, what may be misread is only a warning, such as a row that is short
            of cells or an id that looks rounded.
        keep_copies: Treat a group that repeats another's rows like any other. By default both go
            to the same split, and a group whose rows are all there twice has each only once.

    Examples:
        >>> import pandas as pd
        >>> rows = pd.DataFrame({"shop": np.arange(200) % 10, "price": np.sin(np.arange(200))})
        >>> rows["sales"] = rows.shop - 2 * rows.price
        >>> shops = Table(rows, task_column="shop", target_column="sales", shots=5)
        >>> shops.task("train", 0).support_x.shape
        torch.Size([5, 1])
    """

    def __init__(
        self,
        root: object,
        *,
        task_column: str,
        target_column: str,
        features: Sequence[str] | None = None,
        categorical: Sequence[str] = (),
        order_column: str | None = None,
        lags: int | Sequence[int] | None = None,
        split_column: str | None = None,
        sampling: str = "balanced",
        kind: str | None = None,
        ways: int | None = None,
        shots: int | None = None,
        queries: int | None = None,
        train_ways: int | None = None,
        train_shots: int | None = None,
        train_queries: int | None = None,
        held_out: float = 0.2,
        split_seed: int = 0,
        decimal: str | None = None,
        encoding: str | None = None,
        sheet: str | None = None,
        strict: bool = True,
        keep_copies: bool = False,
    ) -> None:
        require_choice("sampling", sampling, _SAMPLINGS)
        require_flag("strict", strict)
        require_flag("keep_copies", keep_copies)
        self._sampling, self._findings = sampling, (findings := Findings())

        # Find the columns.
        roles = _names([task_column, target_column, order_column])
        how = {"encoding": encoding, "sheet": sheet}
        cells = read_table(root, expected=roles + _names(features), options=how, strict=strict)
        task, target, *order = roles = list(map(cells.title, roles))
        split = list(map(cells.title, _names(split_column)))
        names = _feature_names(cells, features, roles, split, findings)
        declared = set(map(cells.title, _names(categorical)))
        cells.settle_mark([target, *order, *(n for n in names if n not in declared)], decimal)
        is_classes = has_classes(cells, target, "classification" if ways and not kind else kind)
        if (ways or train_ways) and (
            order or not (is_classes and ways) or sampling == "stratified"
        ):
            fault = "needs classes, no order_column, and a sampling other than 'stratified'"
            raise InputError(f"ways {fault}. Leave ways and train_ways out.", argument="ways")
        y = labels_in(cells, target) if is_classes else target_values(cells, target)
        times = order_in(cells, order[0], is_mark_given=decimal is not None) if order else None
        back, earlier = list[int](), np.empty((len(y), 0))
        if lags:
            if times is None or is_classes:
                raise InputError("lags needs an order_column and numeric targets.", argument="lags")
            back, earlier = lagged_targets(cells, task, order[0], times, y, lags)

        # Group the rows into tasks, and hold some out.
        rows = rows_by_task(cells, task, y != "" if is_classes else ~np.isnan(y), times, findings)
        rows = {name: own[~np.isnan(earlier[own]).any(1)] for name, own in rows.items()}
        findings.leave_out("tasks shorter than the lags", *(n for n in rows if len(rows[n]) < 2))
        rows = {name: own for name, own in rows.items() if len(own) > 1}
        originals = {name: name for name in rows}
        if not keep_copies:
            rows, originals = without_copies(rows, cells.row_hashes([*roles[1:], *names]), findings)
        given = given_splits(cells, split[0], rows) if split else {}
        self._splits = split_with_copies(originals, given, held_out, split_seed, findings)
        rows = {name: rows[name] for name in sorted(chain(*self._splits.values()))}

        # Code the columns by the training rows.
        training = np.concatenate([rows[name] for name in self._splits["train"]])
        columns = fitted_features(cells, names, declared, training, findings)
        if not columns and not lags:
            fault = "has no feature column beside the task and the target"
            raise InputError(f"{cells.origin} {fault}.{findings.and_omissions()}")
        for name in (c.name for c in columns if c.kind == "number" and c.name not in order):
            warn_if_identifier(name, cells.numbers(name))
        codes = None
        if is_classes:
            used = np.concatenate(list(rows.values()))
            classes, codes = coded_classes(target, y, used, None if ways else training, findings)
            rows = {name: own[codes[own] >= 0] for name, own in rows.items()}
            goal = Column(name=target, kind="text", categories=[] if ways else classes)
            self._y = torch.from_numpy(codes)
            if ways:
                self.class_names = classes
        else:
            goal = Column(name=target, spelling=cells.spellings.get(target) or None)
            goal = goal.fitted(y[training], may_log=False)
            self._y = encode_columns([goal], torch.from_numpy(y).unsqueeze(1)).float()
        plain = [column for column in columns if column.kind != "array"]
        raw = torch.cat([raw_columns(plain, cells, quiet=True), torch.from_numpy(earlier)], 1)
        lag_columns = [replace(goal, name=f"{target} (lag {lag})", kind="lag") for lag in back]
        self._form = TableFormat(
            features=[*plain, *lag_columns, *columns[len(plain) :]],
            targets=[goal],
            task_column=task,
            decimal=cells.mark,
            order_column=order[0] if lags else None,
            lags=back,
        )
        self._x, self._latest_lag = EncodedRows(self._form.features, raw, cells), len(plain)

        # Choose the size of an episode, and the tasks that can give one.
        self._times, self._used = times, np.concatenate(list(rows.values()))
        self._classes = len(goal.categories)
        self._groups = {
            name: Group(number, own, *(None if of is None else of[own] for of in (times, codes)))
            for number, (name, own) in enumerate(rows.items())
        }
        counts = {"ways": ways, "train_ways": train_ways} if ways is not None else {}
        counts |= {"train_shots": train_shots, "train_queries": train_queries}
        self._counts = fitted_counts(self._typical(), shots, queries, 5 if is_classes else 10)
        self._protocols = protocols(**counts, **self._counts)
        self._samplers = {split: self._usable(split) for split in self._protocols}
        self._report(int(raw.isnan()[self._used].sum()))

    def build(self, split: str, keys: Tensor) -> list[Task]:
        return [self._task(self._samplers[split], key) for key in keys.tolist()]

    def with_held_out_data(self) -> Self:
        pooled = copy.copy(self)
        samplers = (self._sampler(group, "train") for group in self._groups.values())
        pooled._samplers = self._samplers | {"train": [s for s in samplers if s.is_usable]}
        return pooled

    def training_rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Inputs, targets and task numbers for a pooled model. A large table gives a sample."""
        groups = [self._groups[name] for name in self._splits["train"]]
        rows = np.concatenate([group.rows for group in groups])
        numbers = np.concatenate([np.full(len(group.rows), group.number) for group in groups])
        most = min(_MOST_POOLED_ROWS, _MOST_POOLED_CELLS // self._x.width)
        kept = np.sort(np.random.default_rng(0).permutation(len(rows))[:most])
        return self._x[rows[kept]].flatten(1), self._y[rows[kept]], torch.from_numpy(numbers[kept])

    def __repr__(self) -> str:
        return repr_of(self, **self.facts().chosen_settings, groups=sizes_of(self._splits))

    def describe(self) -> dict[str, object]:
        return {"tasks": self._splits, "content": self._digest}

    @cached_property
    def _digest(self) -> str:
        return self._x.digest(self._used, self._y)

    def _task(self, samplers: list[RowSampler], key: int) -> Task:
        generator = np.random.default_rng(key)
        sampler = samplers[generator.integers(len(samplers))]
        draw = sampler.draw(generator)
        rows = np.concatenate([draw.support, draw.query])
        y, shots = self._y[rows], len(draw.support)
        extras = {"group": torch.tensor(sampler.group.number)}
        if self._times is not None:
            # Counted from the last support row, because float32 would round a timestamp.
            since = self._times[rows] - self._times[draw.support[-1]]
            extras["order"] = torch.from_numpy(since).float()
        if self._form.lags:
            extras["latest_lag"] = self._x.compact[draw.query, self._latest_lag].unsqueeze(1)
        if draw.classes is not None:
            extras["classes"] = classes = torch.from_numpy(draw.classes)
            y = (y[:, None] == classes).long().argmax(1)
        ways = (self._classes or None) if draw.classes is None else len(draw.classes)
        x = self._x[rows]
        return Task(x[:shots], y[:shots], x[shots:], y[shots:], ways=ways, key=key, extras=extras)

    def _typical(self) -> int:
        """The median number of rows that a task has for each class, or in all."""
        groups = self._groups.values()
        if self._form.target.is_continuous or self._times is not None:
            return median_low(len(group.rows) for group in groups) // max(self._classes, 1)
        return median_low(n for g in groups for n in Counter(self._y[g.rows].tolist()).values())

    def _sampler(self, group: Group, split: str) -> RowSampler:
        settings = self._protocols[split], self._classes or 1, self._sampling
        return RowSampler(group, *settings, may_be_short=split == "train")

    def _usable(self, split: str) -> list[RowSampler]:
        samplers = {name: self._sampler(self._groups[name], split) for name in self._splits[split]}
        short = [f"{name}: {len(s.group.rows)}" for name, s in samplers.items() if not s.is_usable]
        shots = self._protocols[split].shots
        self._findings.leave_out(f"tasks with too few rows for {shots} shots", *short)
        if len(short) == len(samplers):
            raise InputError(
                f"No task of the {split} split has rows enough for {shots} shots and a query. "
                f"Lower the shots.{self._findings.and_omissions()}"
            )
        return [sampler for sampler in samplers.values() if sampler.is_usable]

    def _report(self, gaps: int) -> None:
        sizes, (target,) = [len(group.rows) for group in self._groups.values()], self._form.targets
        aim = "Regression" if self._form.target.is_continuous else "Classification"
        used = ", ".join(str(len(samplers)) for samplers in self._samplers.values())
        features = [str(column) for column in self._form.features]
        features[30:] = [f"{len(features) - 30} more"] if len(features) > 30 else []
        self._findings.lines += [
            f"Found {sum(sizes)} rows of {len(sizes)} tasks, with {spread(sizes)} each.",
            f"{aim} of {target.name}{f' ({listing(target.categories)})' * bool(self._classes)} "
            f"from {', '.join(features)}.",
            f"Tasks to train, validate and test on: {used}. {self._describe_protocol()}",
        ]
        if gaps:
            self._findings.lines.append(
                f"{gaps} feature values are missing or of a category that is new in held-out "
                "tasks. They count as the training mean, or as no category."
            )
        self._findings.report()

    def _describe_protocol(self) -> str:
        is_by_class = self._sampling.endswith("balanced") or not self._classes
        is_by_class &= not self._form.target.is_continuous
        test, times = self._protocols["test"], 1 if is_by_class else self._classes or 1
        shots, queries = times * test.shots, times * test.queries
        return f"Each gives {shots} shots and up to {queries} queries{' a class' * is_by_class}."

    def make_input_format(self) -> TableFormat:
        return self._form

    def facts(self) -> DataFacts:
        return DataFacts(chosen_settings=dict(self._counts), findings=self._findings)


def _names(names: object) -> list[str]:
    listed = names if isinstance(names, list | tuple) else [names]
    return [str(name) for name in listed if name is not None]


def _feature_names(
    cells: Cells, features: object, roles: list[str], split: list[str], findings: Findings
) -> list[str]:
    """``roles`` has the task, the target, and the order column if there is one."""
    task, target, *order = roles
    if order and order[0] in (task, target):
        fault = f"is also the {'task' if order[0] == task else 'target'}. Name a column of times"
        raise InputError(f"order_column {fault}.", argument="order_column")
    if features is None:
        findings.leave_out("columns without a name", *(f"column {n}" for n in cells.unnamed))
        features = [name for name in cells.names if name not in (task, target)]
    names = [title for title in map(cells.title, _names(features)) if title not in split]
    if len({task, target, *names}) < 2 + len(names):
        raise InputError(
            f"The task ({task!r}), the target ({target!r}) and the features ({listing(names)}) "
            "must all be different columns."
        )
    return names
