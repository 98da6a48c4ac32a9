"""Reading tasks from a ``DataLoader``."""

from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from itertools import count, islice

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from metalearn.core.errors import InputError
from metalearn.core.keys import fold
from metalearn.core.randomness import seeded_by
from metalearn.core.targets import Classes
from metalearn.core.task import Task
from metalearn.tasks.copies import KEEP_COPIES, identities_of

_MOST_COPIES_IN_A_ROW = 1000

# Torch's documented way to let a DataLoader batch another type.
default_collate_fn_map[Task] = lambda batch, collate_fn_map=None: Task.stack(batch)


def tasks_in(item: object, *, is_batch: bool) -> list[Task]:
    """A ``Task``, a list of them, its four fields in order, or a dict as Torchmeta gives it."""
    if isinstance(item, Task):
        has_keys = isinstance(item.key, Tensor) and item.key.ndim > 0
        return item.unbind() if is_batch or has_keys else [item]
    if isinstance(item, Mapping) and item.keys() == {"train", "test"}:
        tasks = tasks_in((*item["train"], *item["test"]), is_batch=is_batch)
        if not Classes.has_one_label_each(tasks[0].support_y):
            return tasks
        return [replace(task, ways=task.target.count_outputs(task.support_y)) for task in tasks]
    if isinstance(item, Sequence) and item and all(map(_is_one_task, item)):
        return [task for part in item for task in tasks_in(part, is_batch=False)]
    if not isinstance(item, tuple | list) or len(item) != 4:
        raise InputError(
            f"An item of the tasks is a {type(item).__name__}. Give each as an ml.Task, or as the "
            "tuple (support_x, support_y, query_x, query_y). For examples with labels, use "
            "ml.tasks.Labelled."
        )
    return tasks_in(Task(*item), is_batch=is_batch)


def _is_one_task(item: object) -> bool:
    if isinstance(item, tuple | list):
        return len(item) == 4
    return isinstance(item, Task) or (isinstance(item, Mapping) and "train" in item)


def one_pass(loader: DataLoader, key: int) -> Iterator[Task]:
    """Yield a loader's tasks, with its shuffling and its random transforms seeded by ``key``."""
    is_batch = loader.batch_sampler is not None and _holds_tasks(loader)
    if loader.generator is not None:
        loader.generator.manual_seed(key)
    with seeded_by(key):
        items = iter(loader)
    for number in count():
        with seeded_by(fold(key, number)):
            item = next(items, None)
        if item is None:
            return
        yield from tasks_in(item, is_batch=is_batch)


def _holds_tasks(loader: DataLoader) -> bool:
    """Whether the loader batches tasks, as opposed to making one task of each batch of examples."""
    if loader.collate_fn in (default_collate, Task.stack):
        return True
    data = loader.dataset
    with seeded_by(0):
        first = next(iter(data), None) if isinstance(data, IterableDataset) else data[0]
    return _is_one_task(first)


class TaskStream:
    """Numbers a loader's tasks across its passes. To go back, it starts again.

    Args:
        held_out: The identities of validation and test examples. A task with one is skipped.
    """

    def __init__(self, loader: DataLoader, held_out: Set[Hashable]) -> None:
        self.loader, self._held_out = loader, held_out
        self._key, self._next = -1, 0

    def task(self, number: int, key: int) -> Task:
        if key != self._key or number < self._next:
            self._tasks, self._next = self._all_tasks(key), 0
        self._key = -1  # after an error the generator has ended, and the next call needs a new one
        task = next(islice(self._tasks, number - self._next, None))
        self._key, self._next = key, number + 1
        return task

    def _all_tasks(self, key: int) -> Iterator[Task]:
        for number in count():
            has_given, skipped = False, 0
            for task in one_pass(self.loader, fold(key, number)):
                if not self._held_out or self._held_out.isdisjoint(identities_of([task])):
                    has_given, skipped = True, 0
                    yield task
                elif (skipped := skipped + 1) == _MOST_COPIES_IN_A_ROW:
                    break
            if not (has_given or skipped):
                raise InputError("The DataLoader gives no task. It must in each pass.")
            if not has_given or skipped == _MOST_COPIES_IN_A_ROW:
                fault = "repeat validation or test examples. Draw them from other data"
                raise InputError(f"The training tasks of the DataLoader {fault}. {KEEP_COPIES}.")
