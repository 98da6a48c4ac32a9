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
from metalearn.tasks.tables.drawing import Draw, LabelRowSampler, RowSampler
from metalearn.tasks.tables.format import TableFormat
from metalearn.tasks.tables.lags import LATEST_ROWS
from metalearn.tasks.tables.preparing import PreparedTable
from metalearn.tasks.tables.reading import read_table
from metalearn.tasks.tables.roles import Roles
from metalearn.tasks.tables.settings import Reading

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
        features: By default, all columns but the group's and the target's.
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
            many rows in all, at ``"random"``, or ``"stratified"`` by the group's own shares. The
            queries have the group's own shares, except with ``"fully_balanced"`` or ``ways``.
        kind: ``"regression"`` or ``"classification"``. By default, a target of texts or of ten
            whole numbers at most has classes.
        label_separator: A row may have several labels, which this text joins. Lists of labels need
            none. Without an order, a support set then has ``shots`` positive rows of each.
        ways: Draw so many of a group's classes and shuffle their labels, for classes that differ
            from group to group. By default a label means the same in all groups.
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
        kind = kind or ("classification" if ways else None)
        cannot_draw = kind == "regression" or order_column is not None or sampling == "stratified"
        if cannot_draw if ways else train_ways:
            fault = "needs classes, no order_column, and a sampling other than 'stratified'"
            raise InputError(f"ways {fault}. Leave ways and train_ways out.")
        columns = task_column, target_column, order_column, split_column
        expected = listed_names(columns[:3]) + listed_names(features)
        how = {"decimal": decimal, "encoding": encoding, "sheet": sheet}
        how["label_separator"] = label_separator
        cells = read_table(root, Reading(expected, how, strict=strict, legacy=legacy))
        roles = Roles(cells, columns, features, categorical, bool(lags) and not legacy)
        self._data = data = PreparedTable(roles, kind, lags)
        data.hold_out(roles, held_out, split_seed, keep_copies)
        data.code(roles, has_own_classes=bool(ways))
        if ways:
            self.class_names = data.classes
        self._findings, self._keeps_copies = cells.findings, keep_copies
        self._sampling, self._classes = sampling, len(data.form.classes)
        self._numbers = {name: number for number, name in enumerate(data.rows)}
        counts = fitted_counts(self._typical(), shots, queries, 5 if data.has_classes else 10)
        self._facts = DataFacts(
            target=data.several, chosen_settings=dict(counts), findings=cells.findings
        )
        counts |= {"ways": ways, "train_ways": train_ways} if ways is not None else {}
        self._protocols = protocols(**counts, train_shots=train_shots, train_queries=train_queries)
        self._samplers = {split: self._usable(split) for split in self._protocols}
        self._report()

    def build(self, split: str, keys: Tensor) -> list[Task]:
        return [self._task(split, key) for key in keys.tolist()]

    def with_held_out_data(self) -> Self:
        pooled = copy.copy(self)
        samplers = (self._sampler(name, "train", in_period=False) for name in self._numbers)
        pooled._samplers = self._samplers | {"train": [s for s in samplers if s.is_usable]}
        return pooled

    def identities(self, split: str) -> set[Hashable]:
        samplers = () if self._keeps_copies else self._samplers[split]
        return {self._data.x.digest(sampler.rows, self._data.y) for sampler in samplers}

    def training_rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Inputs, targets and group numbers for a pooled model. A large table gives a sample."""
        data = self._data
        groups = {name: data.rows[name] for name in data.splits["train"]}
        if data.periods:
            groups = {sampler.name: sampler.rows for sampler in self._samplers["train"]}
        rows = np.concatenate(list(groups.values()))
        numbers = np.repeat([self._numbers[n] for n in groups], list(map(len, groups.values())))
        most = min(_MOST_POOLED_ROWS, _MOST_POOLED_CELLS // data.x.width)
        kept = np.sort(np.random.default_rng(0).permutation(len(rows))[:most])
        parts = np.split(rows[kept], np.flatnonzero(np.diff(numbers[kept])) + 1)
        x, y = concatenated([data.examples(own, own)[:2] for own in parts])
        return x.flatten(1), y, torch.from_numpy(numbers[kept])

    def held_out_runs(self) -> Iterator[Task]:
        """With lags, a task for each series whose queries are all its rows after training's period.

        Its ``extras`` have each query's step, and the lags' places in the inputs. The series are in
        a random order.
        """
        data, shots = self._data, self._protocols["test"].shots
        for name in np.random.default_rng(0).permutation(np.array(list(data.rows), object)):
            if (cut := max(data.bounds(name)[1], shots)) < len(rows := data.rows[name]):
                task = self._drawn(name, Draw(rows[:cut], rows[cut:]), 0, "test")
                steps = torch.from_numpy(data.form.steps_of(data.times[rows])[cut:])
                task.extras.update(steps=steps, lag_places=data.lag_places)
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
        return self._drawn(sampler.name, sampler.draw(generator), key, split)

    def _drawn(self, name: str, draw: Draw, key: int, split: str) -> Task:
        data, known = self._data, draw.support
        if data.periods:
            known = data.rows[name][: np.argmax(data.rows[name] == draw.query[0])]
            if split != "train":  # it adapts to its history, as a predictor will
                draw = draw._replace(support=known[-max(LATEST_ROWS, len(draw.support)) :])
        rows, shots = np.concatenate([draw.support, draw.query]), len(draw.support)
        (x, y, scale), ways = data.examples(rows, known), self._classes or None
        extras = {"group": torch.tensor(self._numbers[name])}
        extras |= {} if scale is None else {"scale": scale}
        if data.is_ordered:
            # Counted from the last support row, because float32 would round a timestamp.
            times = data.times[rows]
            extras["order"] = torch.from_numpy(times - times[shots - 1]).float()
        if data.form.lags:
            extras["latest_lag"] = x[shots:, data.lag_places.start, None]
        if draw.classes is not None:
            extras["classes"] = classes = torch.from_numpy(draw.classes)
            y = y[:, classes] if data.several else (y[:, None] == classes).long().argmax(1)
            ways = len(classes)
        return Task(x[:shots], y[:shots], x[shots:], y[shots:], ways=ways, key=key, extras=extras)

    def _typical(self) -> int:
        """The median number of rows that a group has for each class, or in all."""
        data, rows = self._data, self._data.rows.values()
        if data.periods:
            counts = [data.bounds(name)[1] for name in data.rows]
            return median_low([count for count in counts if count] or [0])
        if not data.has_classes or data.is_ordered:
            return median_low(map(len, rows)) // max(self._classes, 1)
        if data.several:
            return median_low(n for own in rows for n in data.y[own].sum(0).tolist() if n)
        return median_low(n for own in rows for n in Counter(data.y[own].tolist()).values())

    def _sampler(self, name: str, split: str, *, in_period: bool = True) -> RowSampler:
        data, first, end = self._data, 0, None
        if in_period and data.periods:
            first, end = data.bounds(name)[SPLITS.index(split) :][:2]
        kind = LabelRowSampler if data.several and not data.is_ordered else RowSampler
        rows, protocol = data.rows[name][:end], self._protocols[split]
        return kind(data, name, rows, protocol, self._sampling, split == "train", first)

    def _usable(self, split: str) -> list[RowSampler]:
        periods, findings = self._data.periods, self._findings
        samplers = [self._sampler(name, split) for name in self._data.splits[split]]
        if periods and not any(sampler.is_usable for sampler in samplers):
            # None of its own groups has rows in its period, which is held out in all of them.
            samplers = [self._sampler(name, split) for name in self._numbers]
        short = [(each.name, len(each.rows)) for each in samplers if not each.is_usable]
        shots, when = self._protocols[split].shots, f" in the {split} period" if periods else ""
        findings.leave_out(f"groups with too few rows for {shots} shots{when}", *short)
        if len(short) == len(samplers):
            fault = f"No group of the {split} split has rows enough for {shots} shots and a query"
            raise InputError(f"{fault}. Lower the shots.{findings.and_omissions()}")
        return [sampler for sampler in samplers if sampler.is_usable]

    def _report(self) -> None:
        data, used = self._data, ", ".join(str(len(each)) for each in self._samplers.values())
        form, sizes, lines = data.form, list(map(len, data.rows.values())), self._findings.lines
        aim = f"{'Classification' if data.has_classes else 'Regression'} of {form.targets[0].name}"
        aim += f" ({listing(form.classes)})" if self._classes else ""
        lines.append(f"Found {sum(sizes)} rows of {len(sizes)} groups, with {spread(sizes)} each.")
        lines.append(f"{aim} from {listing(form.features, 30, str)}.")
        lines.append(f"Groups to train, validate and test on: {used}. {self._describe_protocol()}")
        if data.periods:
            unit = f"steps of {form.frequency}" if form.frequency else "rows, at irregular times"
            lines.append(f"Lags count {unit}. Validation and the test lie later than training.")
        if data.gaps:
            lines.append(
                f"{data.gaps} feature values are missing or of a category that is new in held-out "
                "groups. They count as the training mean, or as no category."
            )
        self._findings.report()

    def _describe_protocol(self) -> str:
        is_balanced = self._sampling.endswith("balanced") or not self._classes
        is_by_class = is_balanced and self._data.has_classes
        test, times = self._protocols["test"], 1 if is_by_class else self._classes or 1
        shots, queries = times * test.shots, times * test.queries
        return f"Each gives {shots} shots and up to {queries} queries{' a class' * is_by_class}."
