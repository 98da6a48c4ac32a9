"""Sorting tasks into batches of one shape."""

import copy
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch

from metalearn.core.errors import InputError
from metalearn.core.keys import fold
from metalearn.core.task import Task, Tasks, batch_size, task_layout, task_tensors
from metalearn.execution.results import Results


@dataclass(frozen=True)
class Group:
    """A batch, and the places that its tasks had among those that were given."""

    batch: Task
    places: Sequence[int]


def with_keys(tasks: Tasks, fallback_key: int) -> Tasks:
    """A task without a key gets one from ``fallback_key`` and its place. A list is copied."""
    if isinstance(tasks, Task):
        count, device = batch_size(tasks), task_tensors(tasks)[0].device
        if isinstance(tasks.key, torch.Tensor):
            return tasks
        first = fold(fallback_key if tasks.key is None else tasks.key, 0) // 2
        return replace(tasks, key=torch.arange(first, first + count, device=device))
    if not isinstance(tasks, Sequence) or not tasks or not all(isinstance(t, Task) for t in tasks):
        raise InputError("Give a Task with a leading task axis, or a list of one or more Tasks.")
    keyed, first = [], fold(fallback_key, 0) // 2
    for place, task in enumerate(tasks):
        key = first + place if task.key is None else task.key
        if isinstance(key, torch.Tensor):  # reading it would wait for the device
            key = key.reshape(()).to(task_tensors(task)[0].device, torch.long)
        keyed.append(own := copy.copy(task))
        own.key = key if isinstance(key, torch.Tensor) else key % 2**63
    return keyed


def group_by_shape(tasks: Tasks) -> list[Group]:
    if isinstance(tasks, Task):
        return [Group(tasks, range(batch_size(tasks)))]
    alike: dict[Hashable, dict[int, Task]] = defaultdict(dict)
    for place, task in enumerate(tasks):
        alike[task_layout(replace(task, key=None))][place] = task
    return [Group(Task.stack(list(same.values())), list(same)) for same in alike.values()]


def in_given_order(results: Results, groups: Sequence[Group]) -> Results:
    """Sort rows that are in the order of the groups into that of the tasks."""
    if len(groups) == 1:
        return results
    order = torch.tensor([place for group in groups for place in group.places]).argsort()
    listed = {name: rows[order.to(rows.device)] for name, rows in results.listed.items()}
    return Results(summed=results.summed, listed=listed)
