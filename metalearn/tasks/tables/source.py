"""``Table``: tasks from the rows of a table."""

import copy
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from statistics import median_low
from typing import Self

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing, require_choice
from metalearn.core.introspection import repr_of
from metalearn.core.names import listed_names
from metalearn.core.task import Task
from metalearn.core.trees import concatenated
from metalearn.tasks.classes import fitted_counts
from metalearn.tasks.episodes import protocols
from metalearn.tasks.source import (
    DataFacts,
    DataSource,
    remembering_arguments,
    require_flags,
    sizes_of,
)
from metalearn.tasks.splits import SPLITS, spread
from metalearn.tasks.tables.drawing import Draw, Group, LabelRowSampler, RowSampler
from metalearn.tasks.tables.format import TableFormat
from metalearn.tasks.tables.lags import LATEST_ROWS
from metalearn.tasks.tables.preparing import PreparedTable, Roles
from metalearn.tasks.tables.reading import read_table
from metalearn.tasks.tables.settings import Reading, offering_leniency
from metalearn.tasks.timeline import Periods

_SAMPLINGS = ("balanced", "random", "stratified", "fully_balanced")
_MOST_POOLED_ROWS, _MOST_POOLED_CELLS = 50_000, 5_000_000


@remembering_arguments
class Table(DataSource):
    """Tasks from the rows of a table, which a column sorts into groups such as customers.

    A task's support and query rows are drawn from one group. Whole groups are held out, and they
    may differ in length. Inputs, and targets in regression, are scaled by the training groups. A
    row without its group, target or order is left out; a missing feature counts as the training
    mean, or as no category.

    Numbers are standardised, after a logarithm if they are non-negative with a skew above 2. Dates
    and durations count as days. Among numbers, ``NA``, ``NaN``, ``null``, ``none``, ``?``, ``.``
    and a dash are missing, but a text is missing only if it is empty. At most ten different texts
    such as ``8GB`` and ``1TB`` are categories. Arrays of sparse counts get log(1 + x), and other
    arrays are standardised, channel by channel if they have several axes. A workbook's merged
    range counts for all its rows. Years before 1678 or after 2261 need pandas 3.

    Group names that differ only in case or spacing are joined. A short group gives fewer queries,
    and in training fewer shots. A held-out group with no row left for a query is left out.

    Args:
        root: A CSV, TSV, xlsx, Parquet, JSON Lines, npz or npy file, or a DataFrame. A column may
            hold arrays: lists of numbers, or the names of npy files. A plain npy file has the
            columns ``0``, ``1`` and so on.
        task_column: The column that names each row's group.
        target_column: The column to predict.
        features: By default, all columns but the task's and the target's.
        categorical: Features whose numbers are names.
        order_column: Makes the support rows a run of rows, and the queries those that follow.
            Rows with the same value all go to the support set, or all to the queries.
        lags: Earlier targets of the same group as further features: a list of how many steps back,
            or a number n for 1 to n. A lag counts time if that is regular, and otherwise rows. A
            missing value takes the last one before it. The time is then no feature by default.
            The target and its lags count from a baseline between the latest lag and the group's
            mean, and get a scale from the group's latest 200 support rows.
            Validation and the test lie later in time than training, and adapt to all of a group's
            earlier rows, of which there must be ``shots``.
        split_column: Says ``train``, ``val`` or ``test``. A split that it lacks is drawn.
        sampling: How a support set takes classes: ``"balanced"``, with ``shots`` of each; or as
            many rows in all, at ``"random"``, or ``"stratified"`` by the task's own shares. The
            queries have the task's own shares, except with ``"fully_balanced"`` or ``ways``.
        kind: ``"regression"`` or ``"classification"``. By default, a target of texts or of ten
            whole numbers at most has classes.
        label_separator: A row may have several labels, which this text joins. Lists of labels need
            none. Without an order, a support set then has ``shots`` positive rows of each.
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
        encoding: A text file's encoding, if it is not UTF-8 or UTF-16.
        sheet: A workbook's sheet, if several have the columns.
        strict: With ``False``, what may be misread is only a warning, such as a row that is short
            of cells or an id that looks rounded.
        keep_copies: Treat a group that repeats another's rows like any other. By default both go
            to the same split, and a group whose rows are all there twice has each only once.
        legacy: Read the file as runs before format 3 did. Resuming such a run sets it.

    Examples:
        >>> import pandas as pd
        >>> rows = pd.DataFrame({"shop": np.arange(200) % 10, "price": np.sin(np.arange(200))})
        >>> rows["sales"] = rows.shop - 2 * rows.price
        >>> shops = Table(rows, task_column="shop", target_column="sales", shots=5)
        >>> shops.task("train", 0).support_x.shape
        torch.Size([5, 1])
    """

    @offering_leniency()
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
        label_separator: str | None = None,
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
        legacy: bool = False,
    ) -> None:
        require_choice("sampling", sampling, _SAMPLINGS)
        require_flags(strict=strict, keep_copies=keep_copies, legacy=legacy)
        self._keeps_copies = keep_copies
        order, split = (None if n is None else str(n) for n in (order_column, split_column))
        named = None if features is None else listed_names(features)
        task, target = str(task_column), str(target_column)
        roles = Roles(task, target, order, split, named, listed_names(categorical))
        expected = listed_names([task, target, order, *(named or ())])
        how = {"encoding": encoding, "sheet": sheet, "label_separator": label_separator}
        cells = read_table(root, Reading(expected, how, strict=strict, legacy=legacy))
        kind = kind or ("classification" if ways else None)
        data = PreparedTable(cells, roles, kind, lags, decimal)
        can_draw_classes = ways and data.has_classes and not order and sampling != "stratified"
        if (ways or train_ways) and not can_draw_classes:
            fault = "needs classes, no order_column, and a sampling other than 'stratified'"
            raise InputError(f"ways {fault}. Leave ways and train_ways out.", argument="ways")
        data.hold_out(cells, held_out, split_seed, keep_copies)
        data.code(cells, has_own_classes=bool(ways))
        if ways:
            self.class_names = data.classes
        self._data, self._sampling, self._classes = data, sampling, len(data.form.classes)
        labels = data.y.numpy() if data.has_classes else None
        self._groups = {
            name: Group(n, own, *(None if of is None else of[own] for of in (data.times, labels)))
            for n, (name, own) in enumerate(data.rows.items())
        }
        counts = fitted_counts(self._typical(), shots, queries, 5 if data.has_classes else 10)
        self._facts = DataFacts(
            target=data.several, chosen_settings=dict(counts), findings=data.findings
        )
        counts |= {"ways": ways, "train_ways": train_ways} if ways is not None else {}
        self._protocols = protocols(**counts, train_shots=train_shots, train_queries=train_queries)
        self._samplers = {split: self._usable(split) for split in self._protocols}
        self._report()

    def build(self, split: str, keys: Tensor) -> list[Task]:
        return [self._task(split, key) for key in keys.tolist()]

    def with_held_out_data(self) -> Self:
        pooled = copy.copy(self)
        samplers = (self._sampler(group, "train", None) for group in self._groups.values())
        pooled._samplers = self._samplers | {"train": [s for s in samplers if s.is_usable]}
        return pooled

    def identities(self, split: str) -> set[Hashable]:
        samplers = () if self._keeps_copies else self._samplers[split]
        return {self._data.x.digest(sampler.group.rows, self._data.y) for sampler in samplers}

    def training_rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Inputs, targets and task numbers for a pooled model. A large table gives a sample."""
        data, groups = self._data, [self._groups[name] for name in self._data.splits["train"]]
        if data.periods:
            groups = [sampler.group for sampler in self._samplers["train"]]
        rows = np.concatenate([group.rows for group in groups])
        numbers = np.concatenate([np.full(len(group.rows), group.number) for group in groups])
        most = min(_MOST_POOLED_ROWS, _MOST_POOLED_CELLS // data.x.width)
        kept = np.sort(np.random.default_rng(0).permutation(len(rows))[:most])
        parts = np.split(rows[kept], np.flatnonzero(np.diff(numbers[kept])) + 1)
        x, y = concatenated([data.examples(own, own)[:2] for own in parts])
        return x.flatten(1), y, torch.from_numpy(numbers[kept])

    def held_out_runs(self) -> Iterator[Task]:
        """With lags, a task for each series whose queries are all its rows after training's period.

        Its ``extras`` have each query's step, and the place of each lag in the inputs. The series
        are in a random order.
        """
        data, groups, shots = self._data, list(self._groups.values()), self._protocols["test"].shots
        assert data.lagged and data.periods
        for number in np.random.default_rng(0).permutation(len(groups)):
            group, rows = groups[number], groups[number].rows
            cut = max(int((data.lagged.steps[rows] < data.periods.val).sum()), shots)
            if cut < len(rows):
                task = self._drawn(group, Draw(rows[:cut], rows[cut:]), 0, "test")
                steps = data.lagged.steps[rows] if data.form.frequency else np.arange(len(rows))
                task.extras["steps"] = torch.from_numpy(steps[cut:])
                task.extras["lag_columns"] = data.lag_columns
                yield task

    def __repr__(self) -> str:
        return repr_of(self, **self.facts().chosen_settings, groups=sizes_of(self._data.splits))

    def describe(self) -> dict[str, object]:
        return {"tasks": self._data.splits, "content": self._data.digest}

    def make_input_format(self) -> TableFormat:
        return self._data.form

    def _task(self, split: str, key: int) -> Task:
        samplers, generator = self._samplers[split], np.random.default_rng(key)
        sampler = samplers[generator.integers(len(samplers))]
        return self._drawn(sampler.group, sampler.draw(generator), key, split)

    def _drawn(self, group: Group, draw: Draw, key: int, split: str) -> Task:
        data, known = self._data, draw.support
        if data.periods:
            known = group.rows[: np.argmax(group.rows == draw.query[0])]
            if split != "train":  # it adapts to its history, as a predictor will
                draw = draw._replace(support=known[-max(LATEST_ROWS, len(draw.support)) :])
        rows, shots = np.concatenate([draw.support, draw.query]), len(draw.support)
        (x, y, scale), ways = data.examples(rows, known), self._classes or None
        extras = {"group": torch.tensor(group.number)} | ({} if scale is None else {"scale": scale})
        if data.times is not None:
            # Counted from the last support row, because float32 would round a timestamp.
            times = data.times[rows]
            extras["order"] = torch.from_numpy(times - times[shots - 1]).float()
        if data.form.lags:
            extras["latest_lag"] = x[shots:, min(data.lag_columns.values()), None]
        if draw.classes is not None:
            extras["classes"] = classes = torch.from_numpy(draw.classes)
            y = y[:, classes] if data.several else (y[:, None] == classes).long().argmax(1)
            ways = len(classes)
        return Task(x[:shots], y[:shots], x[shots:], y[shots:], ways=ways, key=key, extras=extras)

    def _typical(self) -> int:
        """The median number of rows that a task has for each class, or in all."""
        data, rows = self._data, self._data.rows.values()
        if data.lagged and data.periods:
            counts = [int((data.lagged.steps[own] < data.periods.val).sum()) for own in rows]
            return median_low([count for count in counts if count] or [0])
        if not data.has_classes or data.times is not None:
            return median_low(map(len, rows)) // max(self._classes, 1)
        if data.several:
            return median_low(n for own in rows for n in data.y[own].sum(0).tolist() if n)
        return median_low(n for own in rows for n in Counter(data.y[own].tolist()).values())

    def _sampler(self, group: Group, split: str, periods: Periods | None) -> RowSampler:
        settings = self._protocols[split], self._classes or 1, self._sampling
        if periods and self._data.lagged and group.order is not None:
            steps = self._data.lagged.steps[group.rows]
            bounds = 0, *steps.searchsorted(periods), len(steps)
            first, end = bounds[SPLITS.index(split) :][:2]
            group = group._replace(rows=group.rows[:end], order=group.order[:end])
            return RowSampler(group, *settings, may_be_short=split == "train", first_query=first)
        kind = LabelRowSampler if self._data.several and group.order is None else RowSampler
        return kind(group, *settings, may_be_short=split == "train")

    def _usable(self, split: str) -> list[RowSampler]:
        periods, names = self._data.periods, self._data.splits[split]
        samplers = {n: self._sampler(self._groups[n], split, periods) for n in names}
        if periods and not any(sampler.is_usable for sampler in samplers.values()):
            # None of its own tasks has rows in its period, which is held out in all of them.
            samplers = {n: self._sampler(g, split, periods) for n, g in self._groups.items()}
        short = [f"{name}: {len(s.group.rows)}" for name, s in samplers.items() if not s.is_usable]
        shots, when = self._protocols[split].shots, f" in the {split} period" if periods else ""
        self._data.findings.leave_out(f"tasks with too few rows for {shots} shots{when}", *short)
        if len(short) == len(samplers):
            raise InputError(
                f"No task of the {split} split has rows enough for {shots} shots and a query. "
                f"Lower the shots.{self._data.findings.and_omissions()}"
            )
        return [sampler for sampler in samplers.values() if sampler.is_usable]

    def _report(self) -> None:
        data, used = self._data, ", ".join(str(len(each)) for each in self._samplers.values())
        sizes, aim = list(map(len, data.rows.values())), data.form.targets[0].name
        aim = f"Classification of {aim}" if data.has_classes else f"Regression of {aim}"
        aim += f" ({listing(data.form.classes)})" if self._classes else ""
        features = [str(column) for column in data.form.features]
        features[30:] = [f"{len(features) - 30} more"] if len(features) > 30 else []
        data.findings.lines += [
            f"Found {sum(sizes)} rows of {len(sizes)} tasks, with {spread(sizes)} each.",
            f"{aim} from {', '.join(features)}.",
            f"Tasks to train, validate and test on: {used}. {self._describe_protocol()}",
        ]
        if data.periods:
            step = data.form.frequency
            counted = f"steps of {step}" if step else "rows, as the times are irregular"
            data.findings.lines.append(
                f"Lags count {counted}. Validation and the test lie later in time than training, "
                "and adapt to all earlier rows."
            )
        if data.gaps:
            data.findings.lines.append(
                f"{data.gaps} feature values are missing or of a category that is new in held-out "
                "tasks. They count as the training mean, or as no category."
            )
        data.findings.report()

    def _describe_protocol(self) -> str:
        is_balanced = self._sampling.endswith("balanced") or not self._classes
        is_by_class = is_balanced and self._data.has_classes
        test, times = self._protocols["test"], 1 if is_by_class else self._classes or 1
        shots, queries = times * test.shots, times * test.queries
        return f"Each gives {shots} shots and up to {queries} queries{' a class' * is_by_class}."
