"""Several sources as one."""

import copy
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from itertools import compress
from typing import Self

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_choice, require_flag, require_number
from metalearn.core.introspection import repr_of
from metalearn.core.task import Task, Tasks, listed
from metalearn.tasks.fixed import as_source
from metalearn.tasks.input_format import InputFormat
from metalearn.tasks.source import (
    DataFacts,
    DataSource,
    InteractiveSource,
    PreprocessingSource,
    TaskSource,
    facts_of,
    keys_of,
    remembering_arguments,
    uniform,
)
from metalearn.tasks.splits import SPLITS
from metalearn.tasks.tables.format import TableFormat

_PURPOSE = 2**20  # apart from the streams that the sources use


@remembering_arguments
class Mixed(DataSource, PreprocessingSource):
    """Draws each task from one of several sources, at random by their weights.

    Args:
        sources: Their tasks must all fit the same model. A predictor reads files as the first does.
        weights: One for each source; or a dict of such lists by split, to train on some sources and
            test on others. The default, also for a split that is left out, is equal weights.
        keep_copies: Keep held-out examples that another source trains on. By default they are left
            out.

    Examples:
        >>> from metalearn.tasks import Sinusoids
        >>> sources = Sinusoids(shots=5), Sinusoids(shots=20)
        >>> mixed = Mixed(sources, {"train": [3, 1], "test": [0, 1]})
        >>> len(mixed.task("test", 0).support_x)
        20
    """

    def __init__(
        self,
        sources: Sequence[TaskSource],
        weights: Sequence[float] | Mapping[str, Sequence[float]] | None = None,
        *,
        keep_copies: bool = False,
    ) -> None:
        require_flag("keep_copies", keep_copies)
        self._keeps_copies = keep_copies
        if not isinstance(sources, Sequence) or not sources:
            raise InputError("sources must be a list of one or more sources.", argument="sources")
        #: The sources as they were given, with any copies.
        self.parts = list(sources)
        self._sources = [as_source(source, keep_copies=keep_copies) for source in sources]
        if any(isinstance(source, InteractiveSource) for source in self._sources):
            raise InputError("To mix environments, choose among them in one make_env function.")
        by_split = weights if isinstance(weights, Mapping) else dict.fromkeys(SPLITS, weights)
        for split in by_split:
            require_choice("A split of weights", split, SPLITS)
        self._weights = {split: _checked(by_split.get(split), len(sources)) for split in SPLITS}
        for other in self._sources[1:]:
            require_same_encoding(self.make_input_format(), other.make_input_format(), "a source")
        trained = self.identities("train")
        for split in ("val", "test"):
            self._sources = self.without(split, trained)._sources
        # For each split that a source serves, one of its tasks shows how many classes it has.
        served = [(s, s.task(split, 0).ways) for split in SPLITS for s in self._serving(split)]
        most = max(s.model_arguments().get("outputs") or ways or 0 for s, ways in served)
        is_variable = any(facts_of(source).has_variable_ways for source in self._sources)
        is_variable |= len({ways for _, ways in served}) > 1
        self._facts = DataFacts(has_variable_ways=is_variable, most_ways=most)

    def sample(self, split: str, numbers: Sequence[int], *, seed: int = 0) -> Tasks:
        if split == "train":
            return super().sample(split, numbers, seed=seed)
        # Each source gives its tasks in order, so that a finite one repeats none.
        picks = self._picks(split, keys_of(split, range(max(numbers) + 1), 0))
        places = ((picks[:, None] == range(len(self._sources))).cumsum(0) - 1).tolist()
        return [
            self._regrouped(self._sources[pick].task(split, places[number][pick], seed=seed), pick)
            for number, pick in zip(numbers, picks[list(numbers)].tolist(), strict=True)
        ]

    def build(self, split: str, keys: Tensor) -> list[Task]:
        picks, tasks = self._picks(split, keys), dict[int, Task]()
        for pick in np.unique(picks).tolist():
            places = np.flatnonzero(picks == pick)
            built = listed(self._sources[pick].build(split, keys[torch.from_numpy(places)]))
            tasks |= zip(places.tolist(), (self._regrouped(t, pick) for t in built), strict=True)
        return [tasks[place] for place in range(len(keys))]

    def count_tasks(self, split: str, wanted: int) -> int:
        """Stop where the first finite source runs out, so that the sources keep their shares."""
        picks = self._picks(split, keys_of(split, range(wanted), 0))
        ends = [
            np.flatnonzero(picks == pick)[self._sources[pick].count_tasks(split, wanted) :][:1]
            for pick in np.unique(picks)
        ]
        return int(min([wanted, *np.concatenate(ends)]))

    def __repr__(self) -> str:
        return repr_of(self, sources=self._sources)

    def describe(self) -> dict[str, object]:
        return {"sources": [source.describe() for source in self._sources]}

    def make_input_format(self) -> InputFormat | None:
        return self._sources[0].make_input_format()

    def use_preprocessing(self, preprocessing: Mapping[str, object]) -> None:
        for source in self._sources:
            if isinstance(source, PreprocessingSource):
                source.use_preprocessing(preprocessing)

    def identities(self, split: str) -> set[Hashable]:
        used = () if self._keeps_copies else self._serving(split)
        return {each for s in used if isinstance(s, DataSource) for each in s.identities(split)}

    def without(self, split: str, trained: Set[Hashable]) -> Self:
        reduced, weights = copy.copy(self), self._weights[split] * (not self._keeps_copies)
        reduced._sources = [
            s.without(split, trained) if weight and isinstance(s, DataSource) else s
            for s, weight in zip(self._sources, weights, strict=True)
        ]
        return reduced

    def _serving(self, split: str) -> Iterator[TaskSource]:
        return compress(self._sources, self._weights[split])

    def _picks(self, split: str, keys: Tensor) -> np.ndarray:
        totals = self._weights[split].cumsum()
        return np.searchsorted(totals / totals[-1], uniform(keys, _PURPOSE, 1)[:, 0], "right")

    def _regrouped(self, task: Task, source: int) -> Task:
        """Renumber the task's group, so that groups of different sources stay apart."""
        if not isinstance(task.extras, Mapping) or "group" not in task.extras:
            return task
        group = task.extras["group"] * len(self._sources) + source
        return replace(task, extras={**task.extras, "group": group})


def _checked(weights: Sequence[float] | None, count: int) -> np.ndarray:
    weights = [1] * count if weights is None else weights
    if not isinstance(weights, Sequence) or len(weights) != count or not any(weights):
        wanted = f"one number for each of the {count} sources, and not all 0"
        raise InputError(f"weights must have {wanted}, but is {weights!r}.", argument="weights")
    for weight in weights:
        require_number("Each of weights", weight)
    return np.array(weights, np.float64)


def require_same_encoding(first: InputFormat | None, other: InputFormat | None, name: str) -> None:
    """Refuse two tables, each of which scales and codes its columns by its own rows."""
    tables = [f for f in (first, other) if isinstance(f, TableFormat) and f.task_column]
    if len(tables) == 2 and replace(tables[0], legacy=tables[1].legacy) != tables[1]:
        raise InputError(
            f"The table of {name} would be scaled and coded by its own rows, so the model cannot "
            "read it. Join the tables into one file and divide it with split_column, or use the "
            "adapt and score commands."
        )
