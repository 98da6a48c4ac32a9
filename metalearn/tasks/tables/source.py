"""``Table``: tasks from the rows of a table."""

import copy
import hashlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import median_low
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing, require_choice, require_count
from metalearn.core.introspection import repr_of
from metalearn.core.names import name_key, warn_of_look_alikes
from metalearn.core.task import Task
from metalearn.core.wording import setting
from metalearn.tasks.classes import fitted_counts
from metalearn.tasks.episodes import protocols
from metalearn.tasks.source import DataFacts, DataSource, sizes_of
from metalearn.tasks.splits import Findings, held_out_splits, spread, warn_of_copies
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.coding import Column, EncodedRows, encode_columns, raw_columns
from metalearn.tasks.tables.columns import (
    fitted_features,
    has_classes,
    labels_in,
    order_in,
    target_values,
)
from metalearn.tasks.tables.drawing import Group, RowSampler
from metalearn.tasks.tables.format import TableFormat
from metalearn.tasks.tables.grouping import (
    given_splits,
    in_order,
    lag_list,
    lagged,
    rows_by_name,
    rows_by_task,
)
from metalearn.tasks.tables.reading import read_table

log = logging.getLogger(__name__)

_MOST_DENSE_CELLS = 2**31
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
            many rows in all, at ``"random"``, or ``"stratified"`` by the task's own shares.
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
        root: Any,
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
    ) -> None:
        roles = [
            str(name) for name in (task_column, target_column, order_column) if name is not None
        ]
        require_choice("sampling", sampling, ("balanced", "random", "stratified"))
        if sampling == "stratified" and (ways is not None or train_ways is not None):
            raise InputError(
                "sampling cannot be 'stratified' with ways, which draws the same number of rows "
                "from each class. Leave one of the two out.",
                argument="sampling",
            )
        expected = [*roles, *_names(features or ())]
        cells = read_table(root, expected=expected, encoding=encoding, sheet=sheet)
        task, target, *order = map(cells.title, roles)
        split = None if split_column is None else cells.title(str(split_column))
        names = [name for name in _feature_names(cells, features, task, target) if name != split]
        if order and order[0] in (task, target):
            raise InputError(
                f"order_column is {order[0]!r}, which is also the "
                f"{'task' if order[0] == task else 'target'}. Name a column of times or positions.",
                argument="order_column",
            )
        given = {cells.title(name) for name in _names(categorical)}
        cells.settle_mark([target, *order, *(n for n in names if n not in given)], decimal)
        is_classes = has_classes(cells, target, "classification" if ways and not kind else kind)
        if (ways or train_ways) and (order or not is_classes or not ways):
            raise InputError(
                "ways needs classes, and no order_column. Leave ways and train_ways out.",
                argument="ways",
            )
        self._findings = findings = Findings()
        if features is None:
            findings.leave_out("columns without a name", *(f"column {n}" for n in cells.unnamed))
        y = labels_in(cells, target) if is_classes else target_values(cells, target)
        times = order_in(cells, order[0], is_mark_given=decimal is not None) if order else None
        is_whole, lags = y != "" if is_classes else ~np.isnan(y), lag_list(lags)
        earlier = np.empty((len(y), 0))
        if lags:
            if times is None or is_classes:
                raise InputError(
                    "lags needs an order_column, and a target of numbers.", argument="lags"
                )
            earlier = _lagged_targets(cells, task, order[0], times, y, lags)
        rows = rows_by_task(cells, task, is_whole, times, findings)
        rows = {name: own[~np.isnan(earlier[own]).any(1)] for name, own in rows.items()}
        findings.leave_out("tasks shorter than the lags", *(n for n in rows if len(rows[n]) < 2))
        rows = {name: own for name, own in rows.items() if len(own) > 1}
        if not rows:
            raise InputError(
                f"No task has {max(lags) + 2} rows. Use shorter lags.", argument="lags"
            )
        given_split = {} if split is None else given_splits(cells, split, rows)
        self._splits = held_out_splits(
            rows, given_split, share=held_out, seed=split_seed, at_least=2, what="tasks"
        )
        training = np.concatenate([rows[name] for name in self._splits["train"]])
        time_column = order[0] if order else None
        columns = fitted_features(
            cells, names, given, training, findings, order=time_column, may_be_none=bool(lags)
        )
        if is_classes:
            goal, rows = self._code_classes(
                cells, target, y, rows, training, is_shared=ways is None
            )
        else:
            goal = Column.fitted(target, "number", y[training], may_log=False)
            self._y = encode_columns([goal], torch.from_numpy(y).unsqueeze(1)).float()
        plain = [column for column in columns if column.kind != "array"]
        raw = torch.cat([raw_columns(plain, cells, quiet=True), torch.from_numpy(earlier)], 1)
        columns[len(plain) : len(plain)] = [
            replace(goal, name=f"{target} (lag {lag})", kind="lag") for lag in lags
        ]
        self._form = TableFormat(
            features=columns,
            targets=[goal],
            task_column=task,
            decimal=cells.mark,
            order_column=time_column if lags else None,
            lags=lags,
        )
        self._x, self._sampling = EncodedRows(columns, raw, cells), sampling
        self._latest_lag = len(plain) if lags else None
        warn_of_copies(self._contents(rows), "tasks")
        self._times, self._used = times, np.concatenate(list(rows.values()))
        self._classes, labels = len(goal.categories), self._y.numpy() if is_classes else None
        groups = {
            name: Group(
                number=number,
                rows=members,
                order=None if times is None else times[members],
                labels=None if labels is None else labels[members],
            )
            for number, (name, members) in enumerate(rows.items())
        }
        counts = {"ways": ways, "train_ways": train_ways} if ways is not None else {}
        counts |= {"train_shots": train_shots, "train_queries": train_queries}
        self._counts = fitted_counts(self._typical(groups), shots, queries, 5 if is_classes else 10)
        self._groups, self._protocols = groups, protocols(**counts, **self._counts)
        self._samplers = self._usable(groups, self._protocols)
        self._report(groups, int(raw.isnan()[self._used].sum()))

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

    def describe(self) -> dict[str, Any]:
        return {"tasks": self._splits, "content": self._digest}

    @cached_property
    def _digest(self) -> str:
        """Runs store this, so it is of the one-hot rows wherever those could fit in memory."""
        is_dense = len(self._used) * self._x.width <= _MOST_DENSE_CELLS and not self._x.has_arrays
        inputs, step = self._x if is_dense else self._x.compact, 2**22 // self._x.width + 1
        digest = hashlib.sha256()
        for table in (inputs, self._y):
            for start in range(0, len(self._used), step):
                part = table[self._used[start : start + step]].float().numpy()
                digest.update(np.round(part, 3) + 0.0)  # adding 0 turns -0 into 0
        return digest.hexdigest()[:16]

    def _task(self, samplers: list[RowSampler], key: int) -> Task:
        generator = np.random.default_rng(key)
        sampler = samplers[generator.integers(len(samplers))]
        draw = sampler.draw(generator)
        rows = np.concatenate([draw.support, draw.query])
        support_y, query_y = self._y[draw.support], self._y[draw.query]
        extras = {"group": torch.tensor(sampler.group.number)}
        if self._times is not None:
            # Counted from the last support row, because float32 would round a timestamp.
            since = self._times[rows] - self._times[draw.support[-1]]
            extras["order"] = torch.from_numpy(since).float()
        if self._latest_lag is not None:
            extras["latest_lag"] = self._x.compact[draw.query, self._latest_lag].unsqueeze(1)
        if draw.classes is not None:
            extras["classes"] = classes = torch.from_numpy(draw.classes)
            support_y, query_y = (
                (y[:, None] == classes).long().argmax(1) for y in (support_y, query_y)
            )
        ways = (self._classes or None) if draw.classes is None else len(draw.classes)
        x, shots = self._x[rows], len(draw.support)
        fields = x[:shots], support_y, x[shots:], query_y
        return Task(*fields, ways=ways, key=key, extras=extras)

    def _code_classes(
        self,
        cells: Cells,
        target: str,
        texts: np.ndarray,
        rows: dict[str, np.ndarray],
        training: np.ndarray,
        *,
        is_shared: bool,
    ) -> tuple[Column, dict[str, np.ndarray]]:
        classes = sorted(set(texts[training] if is_shared else texts) - {""})
        require_count(f"The number of classes in {target!r}", len(classes), minimum=2)
        warn_of_look_alikes(sorted(set(texts) - {""}), "classes")
        codes = {label: code for code, label in enumerate(classes)}
        labels = np.array([codes.get(text, -1) for text in texts])
        self._y = torch.from_numpy(labels)
        if not is_shared:
            self.class_names = classes
        unseen = Counter(
            texts[row] for members in rows.values() for row in members[labels[members] < 0]
        )
        if 2 * unseen.total() > sum(map(len, rows.values())) - len(training):
            raise InputError(
                f"Most held-out rows have a {target!r} that no training task has, such as "
                f"{listing(unseen, 3)}. If each task has its own classes, set "
                f"{setting('data.ways')}. If these are amounts, write plain numbers and set "
                f"{setting('data.kind', 'regression')}."
            )
        why = "rows of a class that no training task has"
        self._findings.leave_out(why, *(f"{label}: {count}" for label, count in unseen.items()))
        known = {name: members[labels[members] >= 0] for name, members in rows.items()}
        return Column(name=target, kind="text", categories=classes if is_shared else []), known

    def _contents(self, rows: dict[str, np.ndarray]) -> Iterator[tuple[str, str, bytes]]:
        """Each task's name and split, and a digest of its rows in any order."""
        table = torch.column_stack([self._x.compact, self._y]).numpy()
        for split, names in self._splits.items():
            for name in names:
                content = b"".join(sorted(map(bytes, table[rows[name]])))
                yield name, split, hashlib.sha256(content).digest()

    def _typical(self, groups: dict[str, Group]) -> int:
        if self._form.target.is_continuous or self._times is not None:
            return median_low(len(group.rows) for group in groups.values()) // max(self._classes, 1)
        labels = (group.labels for group in groups.values() if group.labels is not None)
        return median_low(size for each in labels for size in Counter(each.tolist()).values())

    def _sampler(self, group: Group, split: str) -> RowSampler:
        settings = self._protocols[split], self._classes or 1, self._sampling
        return RowSampler(group, *settings, may_be_short=split == "train")

    def _usable(
        self, groups: dict[str, Group], by_split: dict[str, Any]
    ) -> dict[str, list[RowSampler]]:
        usable = {}
        for split, protocol in by_split.items():
            samplers = {n: self._sampler(groups[n], split) for n in self._splits[split]}
            short = [f"{n}: {len(s.group.rows)}" for n, s in samplers.items() if not s.is_usable]
            self._findings.leave_out(f"tasks with too few rows for {protocol.shots} shots", *short)
            usable[split] = [sampler for sampler in samplers.values() if sampler.is_usable]
            if not usable[split]:
                raise InputError(
                    f"No task of the {split} split has rows enough for {protocol.shots} shots and "
                    f"a query. Lower the shots.{self._findings.and_omissions()}"
                )
        return usable

    def _report(self, groups: dict[str, Group], gaps: int) -> None:
        sizes, (target,) = [len(group.rows) for group in groups.values()], self._form.targets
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
        is_by_class = self._sampling == "balanced" or not self._classes
        is_by_class &= not self._form.target.is_continuous
        shots, queries = (
            self._counts[name] * (1 if is_by_class else self._classes or 1)
            for name in ("shots", "queries")
        )
        return f"Each gives {shots} shots and up to {queries} queries{' a class' * is_by_class}."

    def make_input_format(self) -> TableFormat:
        return self._form

    def facts(self) -> DataFacts:
        return DataFacts(chosen_settings=dict(self._counts), findings=self._findings)


def _names(names: Any) -> list[str]:
    return [str(name) for name in (names if isinstance(names, list | tuple) else [names])]


def _feature_names(
    cells: Cells, features: Sequence[str] | None, task: str, target: str
) -> list[str]:
    others = [name for name in cells.names if name not in (task, target)]
    names = [cells.title(name) for name in _names(others if features is None else features)]
    if task == target or {task, target} & set(names) or len(set(names)) < len(names):
        raise InputError(
            f"The task ({task!r}), the target ({target!r}) and the features ({listing(names)}) "
            "must all be different columns."
        )
    return names


def _lagged_targets(
    cells: Cells, task: str, order: str, times: np.ndarray, y: np.ndarray, lags: list[int]
) -> np.ndarray:
    """Rows without a target keep their place in the series."""
    values = np.full((len(y), len(lags)), np.nan)
    for name, rows in rows_by_name(cells.texts(task), name_key).items():
        if name and len(rows := in_order(cells, order, rows[~np.isnan(times[rows])], times)):
            values[rows] = lagged(y[rows], lags)
    return values
