"""``Table``: tasks from the rows of a table."""

import hashlib
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from statistics import median_low
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing, require_count
from metalearn.core.task import Task
from metalearn.tasks.classes import fitted_counts
from metalearn.tasks.episodes import protocols
from metalearn.tasks.findings import Findings, spread
from metalearn.tasks.names import name_key, warn_of_look_alikes
from metalearn.tasks.source import TaskSource
from metalearn.tasks.splits import held_out_splits, warn_of_copies
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.coding import Column, EncodedRows, encode_columns, raw_columns
from metalearn.tasks.tables.columns import (
    TARGET_ADVICE,
    fitted_features,
    has_classes,
    labels_in,
    order_in,
)
from metalearn.tasks.tables.drawing import Group, RowSampler
from metalearn.tasks.tables.format import TableFormat
from metalearn.tasks.tables.reading import read_table

log = logging.getLogger(__name__)

_MOST_DENSE_CELLS = 2**31


class Table(TaskSource):
    """Tasks from the rows of a table. Whole tasks are held out, and they may differ in length.

    Inputs, and targets in regression, are scaled by the training tasks. A row without its task,
    target or order is left out; a missing feature counts as the training mean, or as no category.

    Args:
        root: A CSV, TSV, Parquet or xlsx file, or a DataFrame.
        features: By default, all columns but the task's and the target's.
        categorical: Features whose numbers are names.
        order_column: Makes the support rows a run of rows, and the queries those that follow.
        kind: ``"regression"`` or ``"classification"``. By default, a target of texts or of ten
            whole numbers at most has classes.
        ways: Draw so many of a task's classes and shuffle their labels, for classes that differ
            from task to task. By default a label means the same in all tasks.
        shots, queries: Rows for each task, or for each class. They default to what the data allows.
        held_out: The share of the tasks for validation, and for the test.
        decimal, encoding, sheet: The decimal mark, the text encoding and a workbook's sheet. They
            are needed only for a file that leaves them unclear.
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
        expected = [*roles, *_names(features or ())]
        cells = read_table(root, expected=expected, encoding=encoding, sheet=sheet)
        task, target, *order = map(cells.title, roles)
        names = _feature_names(cells, features, task, target)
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
        y = labels_in(cells, target) if is_classes else cells.numbers(target, advice=TARGET_ADVICE)
        times = order_in(cells, order[0], is_mark_given=decimal is not None) if order else None
        rows = _rows_by_task(cells, task, y != "" if is_classes else ~np.isnan(y), times, findings)
        self._splits = held_out_splits(
            rows, {}, share=held_out, seed=split_seed, at_least=2, what="tasks"
        )
        training = np.concatenate([rows[name] for name in self._splits["train"]])
        columns = fitted_features(cells, names, given, training, findings)
        if is_classes:
            goal, rows = self._code_classes(
                cells, target, y, rows, training, is_shared=ways is None
            )
        else:
            goal = Column.fitted(target, "number", y[training], may_log=False)
            self._y = encode_columns([goal], torch.from_numpy(y).unsqueeze(1)).float()
        self._form = TableFormat(
            features=columns, targets=[goal], task_column=task, decimal=cells.mark
        )
        raw = raw_columns(columns, cells, quiet=True)
        self._x = EncodedRows(columns, raw)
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
        self._samplers = self._usable(groups, protocols(**counts, **self._counts))
        self._report(groups, int(raw.isnan()[self._used].sum()))

    def build(self, split: str, keys: Tensor) -> list[Task]:
        return [self._task(self._samplers[split], key) for key in keys.tolist()]

    def describe(self) -> dict[str, Any]:
        return {"tasks": self._splits, "content": self._digest}

    @cached_property
    def _digest(self) -> str:
        """Runs store this, so it is of the one-hot rows wherever those could fit in memory."""
        is_dense = len(self._used) * self._x.width <= _MOST_DENSE_CELLS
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
                f"{listing(unseen, 3)}. If each task has its own classes, set data.ways. If these "
                "are amounts, write plain numbers and set data.kind=regression."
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
        if self._y.is_floating_point() or self._times is not None:
            return median_low(len(group.rows) for group in groups.values()) // max(self._classes, 1)
        labels = (group.labels for group in groups.values() if group.labels is not None)
        return median_low(size for each in labels for size in Counter(each.tolist()).values())

    def _usable(
        self, groups: dict[str, Group], by_split: dict[str, Any]
    ) -> dict[str, list[RowSampler]]:
        usable = {}
        for split, protocol in by_split.items():
            samplers = {
                n: RowSampler(groups[n], protocol, self._classes or 1) for n in self._splits[split]
            }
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
        aim = "Classification" if target.kind == "text" else "Regression"
        used = ", ".join(str(len(samplers)) for samplers in self._samplers.values())
        features = [str(column) for column in self._form.features]
        features[30:] = [f"{len(features) - 30} more"] if len(features) > 30 else []
        self._findings.lines += [
            f"Found {sum(sizes)} rows of {len(sizes)} tasks, with {spread(sizes)} each.",
            f"{aim} of {target.name}{f' ({listing(target.categories)})' * bool(self._classes)} "
            f"from {', '.join(features)}.",
            f"Tasks to train, validate and test on: {used}. Each gives {self._counts['shots']} "
            f"shots and up to {self._counts['queries']} queries"
            f"{' a class' * (target.kind == 'text')}.",
        ]
        if gaps:
            self._findings.lines.append(
                f"{gaps} feature values are missing or of a category that is new in held-out "
                "tasks. They count as the training mean, or as no category."
            )
        self._findings.report()

    def make_input_format(self) -> TableFormat:
        return self._form

    def findings_in_data(self) -> dict[str, Any]:
        return self._findings.as_dict()

    def settings_chosen_from_data(self) -> dict[str, Any]:
        return dict(self._counts)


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


def _rows_by_task(
    cells: Cells, column: str, has_target: np.ndarray, times: np.ndarray | None, findings: Findings
) -> dict[str, np.ndarray]:
    tasks = cells.texts(column)
    is_whole = (
        has_target & (np.array(tasks, object) != "") & (True if times is None else ~np.isnan(times))
    )
    why = "rows without a task, a target or an order"
    findings.leave_out(why, *(f"line {line}" for line in cells.lines[~is_whole]))
    # Two spellings of one task must not land on both sides of the split.
    spellings = sorted(set(tasks), reverse=True)
    usual = {name_key(name): name for name in spellings}
    spelt = {name: usual[name_key(name)] for name in spellings}
    if merged := [name for name in spellings if spelt[name] != name]:
        findings.lines.append(
            f"Joined to a task of the same name in another case: {listing(merged)}."
        )
    warn_of_look_alikes(sorted(usual.values()), "tasks")
    if rounded := [
        name for name in spellings if re.fullmatch(r"[0-9][.,][0-9]+[eE]\+[1-9][0-9]", name)
    ]:
        log.warning(
            "Warning: %s in %r look like long ids that were rounded, so different tasks may have "
            "merged. Export that column as text.",
            listing(rounded, 3),
            column,
        )
    rows = defaultdict(list)
    for row in np.flatnonzero(is_whole) if times is None else np.argsort(times, kind="stable"):
        if is_whole[row]:
            rows[spelt[tasks[row]]].append(row)
    # A task of one row is often a row of totals, which must not affect the split or the scaling.
    findings.leave_out("tasks of one row", *(name for name in rows if len(rows[name]) == 1))
    if all(len(members) == 1 for members in rows.values()):
        raise InputError(
            f"No value of {column!r} has two usable rows. Name the column that groups rows into "
            f"tasks.{findings.and_omissions()}"
        )
    return {name: np.array(rows[name]) for name in sorted(rows) if len(rows[name]) > 1}
