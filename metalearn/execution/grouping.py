"""Sorting tasks into batches of one shape."""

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


def group_by_shape(tasks: Tasks, fallback_key: int) -> list[Group]:
    """A task without a key gets one from ``fallback_key`` and its place."""
    key: int | torch.Tensor
    if isinstance(tasks, Task):
        places = range(batch_size(tasks))
        if not isinstance(tasks.key, torch.Tensor):
            key = fallback_key if tasks.key is None else tasks.key
            first, device = fold(key, 0) // 2, task_tensors(tasks)[0].device
            tasks = replace(tasks, key=torch.arange(first, first + len(places), device=device))
        return [Group(tasks, places)]
    if not isinstance(tasks, Sequence) or not tasks or not all(isinstance(t, Task) for t in tasks):
        raise InputError("Give a Task with a leading task axis, or a list of one or more Tasks.")
    alike: dict[Hashable, dict[int, Task]] = defaultdict(dict)
    for place, task in enumerate(tasks):
        key = fold(fallback_key, 0) // 2 + place if task.key is None else task.key
        if isinstance(key, torch.Tensor):  # reading it would wait for the device
            key = key.reshape(()).to(task_tensors(task)[0].device, torch.long)
        alike[task_layout(replace(task, key=None))][place] = replace(task, key=key)
    return [Group(Task.stack(list(same.values())), list(same)) for same in alike.values()]


def in_given_order(results: Results, groups: Sequence[Group]) -> Results:
    """Sort rows that are in the order of the groups into that of the tasks."""
    if len(groups) == 1:
        return results
    order = torch.tensor([place for group in groups for place in group.places]).argsort()
    listed = {name: rows[order.to(rows.device)] for name, rows in results.listed.items()}
    return Results(summed=results.summed, listed=listed)
