"""``Table``."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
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
from metalearn.tasks.names import label_key, name_key
from metalearn.tasks.source import TaskSource
from metalearn.tasks.splits import held_out_splits
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.coding import Column, encode_columns, raw_columns
from metalearn.tasks.tables.columns import fitted_features, has_classes
from metalearn.tasks.tables.drawing import Group, RowSampler
from metalearn.tasks.tables.format import TableFormat
from metalearn.tasks.tables.reading import read_table

log = logging.getLogger(__name__)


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
        decimal, encoding, sheet: For a file that leaves them unclear.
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
        cells = read_table(root, expected=expected, decimal=decimal, encoding=encoding, sheet=sheet)
        task, target, *order = map(cells.title, roles)
        names = _feature_names(cells, features, task, target)
        given = [cells.title(name) for name in _names(categorical)]
        cells.used = [target, *order, *(name for name in names if name not in given)]
        is_classes = has_classes(cells, target, "classification" if ways and not kind else kind)
        if (ways or train_ways) and (order or not is_classes or not ways):
            raise InputError(
                "ways needs classes, and no order_column. Leave ways and train_ways out.",
                argument="ways",
            )
        self._findings = findings = Findings()
        y = cells.labels(target) if is_classes else cells.numbers(target)
        times = cells.numbers(order[0], cells.kind(order[0])) if order else None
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
        self._x = encode_columns(columns, raw).float()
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
        self._report(groups, int(raw[self._used].isnan().sum()))

    def build(self, split: str, keys: Tensor) -> list[Task]:
        return [self._task(self._samplers[split], key) for key in keys.tolist()]

    def describe(self) -> dict[str, Any]:
        content = (
            np.round(
                torch.cat([self._x[self._used].flatten(), self._y[self._used].flatten()]).numpy(), 3
            )
            + 0.0
        )
        return {"tasks": self._splits, "content": hashlib.sha256(content).hexdigest()[:16]}

    def _task(self, samplers: list[RowSampler], key: int) -> Task:
        generator = np.random.default_rng(key)
        sampler = samplers[generator.integers(len(samplers))]
        draw = sampler.draw(generator)
        support_y, query_y = self._y[draw.support], self._y[draw.query]
        extras = {"group": torch.tensor(sampler.group.number)}
        if self._times is not None:  # from the last support row on, which float32 can hold
            since = (
                self._times[np.concatenate([draw.support, draw.query])]
                - self._times[draw.support[-1]]
            )
            extras["order"] = torch.from_numpy(since).float()
        if draw.classes is not None:
            extras["classes"] = classes = torch.from_numpy(draw.classes)
            support_y, query_y = (
                (y[:, None] == classes).long().argmax(1) for y in (support_y, query_y)
            )
        ways = (self._classes or None) if draw.classes is None else len(draw.classes)
        fields = self._x[draw.support], support_y, self._x[draw.query], query_y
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
        forms = Counter(map(label_key, classes))
        if alike := [label for label in classes if forms[label_key(label)] > 1]:
            log.warning(
                "Warning: %s count as different classes. If they are one, write it one way.",
                listing(alike),
            )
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
        self._findings.lines += [
            f"Found {sum(sizes)} rows of {len(sizes)} tasks, with {spread(sizes)} each.",
            f"{aim} of {target.name}{f' ({listing(target.categories)})' * bool(self._classes)} "
            f"from {', '.join(map(str, self._form.features))}.",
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
    rows = defaultdict(list)
    for row in np.flatnonzero(is_whole) if times is None else np.argsort(times, kind="stable"):
        if is_whole[row]:
            rows[spelt[tasks[row]]].append(row)
    # Such as a row of totals, which must shape neither the split nor the scaling.
    findings.leave_out("tasks of one row", *(name for name in rows if len(rows[name]) == 1))
    if all(len(members) == 1 for members in rows.values()):
        raise InputError(
            f"No value of {column!r} has two usable rows. Name the column that groups rows into "
            f"tasks.{findings.and_omissions()}"
        )
    return {name: np.array(rows[name]) for name in sorted(rows) if len(rows[name]) > 1}
