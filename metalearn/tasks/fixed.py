"""A source of given tasks: from a list, a ``DataLoader`` or a file."""

import copy
import logging
from collections.abc import Hashable, Mapping, Sequence, Set, Sized
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from metalearn.core.errors import InputError, require_choice, require_flag, require_format
from metalearn.core.files import read_tensors, write_tensors
from metalearn.core.introspection import repr_of
from metalearn.core.task import Task, task_tensors
from metalearn.core.trees import byte_size, map_tensors
from metalearn.core.wording import worded
from metalearn.tasks.copies import identities_of, without_copies
from metalearn.tasks.loaders import TaskStream, one_pass, tasks_in
from metalearn.tasks.source import (
    DataFacts,
    DataSource,
    TaskSource,
    keys_of,
    remembering_arguments,
    sizes_of,
)
from metalearn.tasks.splits import SPLITS

log = logging.getLogger(__name__)

_FORMAT = 1
_MOST_TASKS, _MOST_BYTES = 100_000, 2**32
_MOST_COMPARED_TASKS = 1000  # of a training loader, which may never end


@remembering_arguments
class Fixed(DataSource):
    """Given tasks. Training takes them in a new order in each pass, and a test takes each once.

    Each argument is a list or a ``Dataset`` of tasks, one ``Task`` with a task axis, or a
    ``DataLoader``. A task may also be the tuple (support_x, support_y, query_x, query_y).

    In the search for copies, an example is its input, with its target in regression. Equal rows are
    ordinary in a table, so an input counts only if it has eight different values or more. For rows
    of up to 255 numbers, eight columns must also differ between all the rows of the task. Of a
    training ``DataLoader``, other test sets are compared with the first 1,000 tasks.

    Args:
        train: If it is the only argument, its last fifth is held out for the test, and the fifth
            before that for validation. Otherwise a ``DataLoader`` here is read as training goes.
        val: The validation tasks, which are read at once, up to 100,000 tasks or 4 GB.
        test: The test tasks, with the same limits.
        keep_copies: Keep held-out tasks that repeat a training task or example, or have a query in
            their own support set. By default they are left out if there are training tasks.

    Examples:
        >>> from metalearn.tasks import Sinusoids
        >>> Fixed(Sinusoids().sample("train", range(50))).count_tasks("test", 1000)
        10
    """

    def __init__(
        self, train: Any = None, *, val: Any = None, test: Any = None, keep_copies: bool = False
    ) -> None:
        require_flag("keep_copies", keep_copies)
        self._keeps_copies, self._stream = keep_copies, None
        is_alone = val is None and test is None
        is_streamed = isinstance(train, DataLoader) and not is_alone
        given = {"train": None if is_streamed else train, "val": val, "test": test}
        self._tasks = {split: _read(tasks) for split, tasks in given.items() if tasks is not None}
        if is_alone:
            tasks = self._tasks.get("train", [])
            if len(tasks) < 3:
                raise InputError(f"Three splits need three tasks or more, not {len(tasks)}.")
            fifth = max(len(tasks) // 5, 1)
            parts = tasks[: -2 * fifth], tasks[-2 * fifth : -fifth], tasks[-fifth:]
            self._tasks = dict(zip(SPLITS, parts, strict=True))
            log.info("Tasks to train, validate and test on: %d, %d, %d.", *map(len, parts))
        if not keep_copies and train is not None:
            trained = self.identities("train")
            for split in sorted(self._tasks.keys() - {"train"}):
                self._tasks[split] = without_copies(self._tasks[split], trained, split)
        if is_streamed:
            self._stream = TaskStream(train, self.identities("val") | self.identities("test"))
        #: If the tasks came from a table, the description of how its rows were scaled and coded.
        self.table_encoding: dict[str, object] | None = None
        if len(ways := {task.ways or 0 for tasks in self._tasks.values() for task in tasks}) > 1:
            self._facts = DataFacts(has_variable_ways=True, most_ways=max(ways))

    @staticmethod
    def load(path: str | Path) -> "Fixed":
        """Open a file that ``save`` or ``metalearn evaluate --save-tasks`` wrote.

        Args:
            path: That file.
        """
        stored = read_tensors(Path(path).expanduser(), "Save the tasks again.")
        if stored.get("kind") != "tasks":
            writer = worded(python="Fixed.save", command="evaluate --save-tasks")
            raise InputError(f"{path} holds no tasks. Write one with {writer}.")
        require_format(stored, _FORMAT, path)
        splits = stored["splits"].items()
        tasks = {split: [Task(**each) for each in own] for split, own in splits}
        fixed = Fixed(**tasks, keep_copies=True)  # they stay as saved, unless others are trained on
        fixed.table_encoding, fixed._keeps_copies = stored.get("table"), False
        return fixed

    def save(self, path: str | Path) -> None:
        """Write the tasks with their keys, so that a later test is exactly the same.

        The file opens with ``torch.load(path, weights_only=True)``. It has ``format`` 1, and a list
        of each task's fields under ``splits``.

        Args:
            path: The file to write.
        """
        if self._stream is not None:
            raise InputError("A DataLoader for training cannot be saved. Give a list of its tasks.")
        # torch would store the whole base of a view, so the tensors are cloned.
        splits = {
            split: [map_tensors(lambda t: t.detach().clone(), vars(task)) for task in tasks]
            for split, tasks in self._tasks.items()
        }
        stored = {"kind": "tasks", "splits": splits, "table": self.table_encoding}
        write_tensors(Path(path).expanduser(), {"format": _FORMAT, **stored})

    def sample(self, split: str, numbers: Sequence[int], *, seed: int = 0) -> list[Task]:
        keys = keys_of(split, numbers, seed).tolist()
        if split == "train":  # a task gets other dropout masks in each pass
            tasks = [self._training_task(number, seed) for number in numbers]
            return [replace(task, key=key) for task, key in zip(tasks, keys, strict=True)]
        own = self._of(split)
        pairs = zip((own[number % len(own)] for number in numbers), keys, strict=True)
        return [replace(task, key=key) if task.key is None else task for task, key in pairs]

    def build(self, split: str, keys: Tensor) -> list[Task]:
        if split == "train" and self._stream is not None:
            raise InputError("A DataLoader cannot be mixed with other sources. Give a list.")
        own = self._of(split)
        return [replace(own[key % len(own)], key=key) for key in keys.tolist()]

    def count_tasks(self, split: str, wanted: int) -> int:
        is_streamed = split == "train" and self._stream is not None
        return wanted if is_streamed else min(wanted, len(self._of(split)))

    def __repr__(self) -> str:
        return repr_of(self, **sizes_of(self._tasks))

    def describe(self) -> dict[str, object]:
        return {"tasks": sizes_of(self._tasks)}

    def identities(self, split: str) -> set[Hashable]:
        if self._keeps_copies:
            return set()
        if split == "train" and self._stream is not None:
            return identities_of(islice(one_pass(self._stream.loader, 0), _MOST_COMPARED_TASKS))
        return identities_of(self._tasks.get(split, ()))

    def without(self, split: str, trained: Set[Hashable]) -> Self:
        reduced = copy.copy(self)
        if not self._keeps_copies:
            reduced._tasks = self._tasks | {split: without_copies(self._of(split), trained, split)}
        return reduced

    def _training_task(self, number: int, seed: int) -> Task:
        if self._stream is not None:
            return self._stream.task(number, int(keys_of("train", [0], seed)))
        own = self._of("train")
        return own[_order(seed, number // len(own), len(own))[number % len(own)]]

    def _of(self, split: str) -> list[Task]:
        if not self._tasks.get(split):
            raise InputError(f"There are no {split} tasks. Give them as Fixed({split}=tasks).")
        return self._tasks[split]


def as_source(tasks: object, split: str | None = None, **options: bool) -> TaskSource:
    """Make a source of plain tasks. They all go to ``split``, or are divided among the three."""
    if isinstance(tasks, TaskSource):
        return tasks
    if isinstance(tasks, Mapping):
        for name in tasks:
            require_choice("A split of the tasks", name, SPLITS)
        return Fixed(**tasks, **options)
    if isinstance(tasks, Task | list | tuple | DataLoader | Dataset):
        given: dict[str, Any] = {"train": tasks} if split is None else {"val": [], split: tasks}
        return Fixed(**given, **options)
    raise InputError(
        f"tasks must be a TaskSource, a list of tasks or a DataLoader, not a "
        f"{type(tasks).__name__}. A function from a generator to a task becomes a source with "
        "metalearn.tasks.Generated(function)."
    )


@lru_cache(4)
def _order(seed: int, number: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, number]).permutation(count)


def _read(given: Any) -> list[Task]:
    if isinstance(given, Task):
        return given.unbind()
    is_indexed = isinstance(given, Dataset) and isinstance(given, Sized)
    items = (given[place] for place in range(len(given))) if is_indexed else given
    if isinstance(given, DataLoader):
        items = one_pass(given, 0)
    found = (task for item in items for task in tasks_in(item, is_batch=False))
    if isinstance(given, list | tuple):  # these are in memory already
        return list(found)
    tasks, size = [], 0
    for task in found:
        tasks.append(task)
        if (size := size + byte_size(task_tensors(task))) > _MOST_BYTES or len(tasks) > _MOST_TASKS:
            raise InputError(
                f"More than {_MOST_TASKS:,} tasks or 4 GB would have to be kept in memory. Take "
                "fewer. A DataLoader for training is streamed if val and test are given too."
            )
    return tasks
