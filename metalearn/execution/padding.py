"""Padding small tasks of many sizes to one size, where that is shown to change nothing."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metalearn.core.devices import random_state_kept
from metalearn.core.errors import first_line
from metalearn.core.modes import InterceptOperators
from metalearn.core.task import PaddedTask, Task, Tasks, task_tensors
from metalearn.core.trees import layout_of, refilled, tensors_in
from metalearn.execution.costs import LOOP, costs_of
from metalearn.execution.plan import Work
from metalearn.execution.results import Results, TaskFunction
from metalearn.nn.audit import is_due

log = logging.getLogger(__name__)

#: With fewer sizes than this, a batch for each is as quick.
_FEWEST_SIZES = 4


class _Padded(NamedTuple):
    """A padded task's ``extras``."""

    extras: object
    support: Tensor
    query: Tensor


def with_real_rows(task: Task) -> Task:
    """Turn a task of a padded batch into a ``PaddedTask``. Any other is returned as it is."""
    if not isinstance(padded := task.extras, _Padded):
        return task
    real_rows = padded.support, padded.query
    return PaddedTask(
        *_fields(task), ways=task.ways, key=task.key, extras=padded.extras, real_rows=real_rows
    )


class Padding:
    """Padding is exact if the model treats examples apart and the loss is their mean or sum.

    That is tested at calls 1, 2, 4, ...: padding with noise must change no result.

    Attributes:
        state: The calls with tasks to pad, and the most rows to pad them to; 0 rules it out, and -1
            means that it has not been tested.
    """

    def __init__(self, function: TaskFunction) -> None:
        self._function = function
        self.state: dict[str, int] = {"calls": 0, "most_rows": -1}

    def __call__(self, tasks: Tasks) -> Tasks:
        """One padded batch, or else the tasks as they are."""
        state = self.state
        if isinstance(tasks, Task) or state["most_rows"] == 0 or not _differ_only_in_size(tasks):
            return tasks
        state["calls"] += 1
        if is_due(state["calls"]):
            state["most_rows"] = self._test(tasks)
        sizes = [
            1 << (max(column) - 1).bit_length() for column in zip(*map(_sizes, tasks), strict=True)
        ]
        return _padded(tasks, sizes) if sum(sizes) <= state["most_rows"] else tasks

    def _test(self, tasks: Sequence[Task]) -> int:
        """The rows at which a task's arithmetic takes as long as dispatching its operators."""
        ordered = sorted(tasks, key=lambda task: sum(_sizes(task)))
        try:
            with random_state_kept():
                for task in (replace(ordered[at], key=0) for at in (0, -1)):
                    with InterceptOperators((work := Work()).run_and_count):
                        expected = self._function(task)
                    noisy = _padded([task], [size + 3 for size in _sizes(task)], is_noisy=True)
                    if not _agree(self._function(noisy.unbind()[0]), expected):
                        raise ValueError("the examples of a task affect one another")
        except Exception as error:  # a fault in the user's code shows again without padding
            log.info("Tasks of different sizes are not padded: %s.", first_line(error).rstrip("."))
            return 0
        costs = costs_of(LOOP, task_tensors(task)[0].device)
        arithmetic = costs.arithmetic_seconds(work)
        return int(sum(_sizes(task)) * work.operators * costs.per_operator / arithmetic)


def _fields(task: Task) -> tuple[Any, ...]:
    return task.support_x, task.support_y, task.query_x, task.query_y


def _sizes(task: Task) -> tuple[int, int]:
    return task.support_x.shape[0], task.query_x.shape[0]


def _differ_only_in_size(tasks: object) -> bool:
    if not isinstance(tasks, Sequence) or len(tasks) < _FEWEST_SIZES:
        return False
    forms = set()
    for task in tasks:
        if not isinstance(task, Task) or not all(map(_has_plain_rows, fields := _fields(task))):
            return False
        if _sizes(task) != (task.support_y.shape[0], task.query_y.shape[0]):
            return False
        forms.add((task.ways, type(task.key), layout_of(fields, skip=1), layout_of(task.extras)))
    return len(forms) == 1 and len(set(map(_sizes, tasks))) >= _FEWEST_SIZES


def _has_plain_rows(field: object) -> bool:
    if not isinstance(field, Tensor) or field.layout != torch.strided:
        return False
    return not field.requires_grad and field.ndim > 0 and field.shape[0] > 0


def _padded(tasks: Sequence[Task], sizes: Sequence[int], *, is_noisy: bool = False) -> Task:
    """The padding repeats a task's own rows, on which the model and the loss are defined."""
    fields, flags, device = [], [], tasks[0].support_x.device
    for part, size in enumerate(sizes):
        counts = torch.tensor([_sizes(task)[part] for task in tasks]).to(device, non_blocking=True)
        places = torch.arange(size, device=device)
        flags.append(places < counts.unsqueeze(1))
        rows = (counts.cumsum(0) - counts).unsqueeze(1) + places % counts.unsqueeze(1)
        x, y = (torch.cat([_fields(task)[2 * part + at] for task in tasks])[rows] for at in (0, 1))
        if is_noisy:
            for values in (x, y):
                padding = values[0, int(counts) :]
                is_real_valued = values is x and values.is_floating_point()
                padding.copy_(_noise_like(values)[0, :3] if is_real_valued else padding.roll(1))
        fields += [x, y]
    columns = map(torch.stack, zip(*(tensors_in(task.extras) for task in tasks), strict=True))
    extras = refilled(tasks[0].extras, columns)
    keys: Any = [task.key for task in tasks]
    if isinstance(keys[0], int):
        keys = torch.tensor([key % 2**63 for key in keys], device=device)
    else:
        keys = None if keys[0] is None else torch.stack(keys)
    return Task(*fields, ways=tasks[0].ways, key=keys, extras=_Padded(extras, *flags))


def _noise_like(values: Tensor) -> Tensor:
    noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0)).to(values)
    return values + 3 * noise * (values.abs().max() + 0.1)


def _agree(found: Results, expected: Results) -> bool:
    """The gradients are compared as one vector, and each metric by itself."""

    def vectors(results: Results) -> list[Tensor]:
        gradient = torch.cat([results.summed[name].flatten() for name in expected.summed])
        return [gradient, *(results.listed[name] for name in expected.listed)]

    return all(a.keys() == b.keys() for a, b in zip(found, expected, strict=True)) and all(
        (a - b).norm() <= torch.finfo(b.dtype).eps ** 0.65 * b.norm()
        for a, b in zip(vectors(found), vectors(expected), strict=True)
    )
