"""The mean over tasks of any function of one task, in any execution and over all ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from metalearn.core.task import Task, Tasks, batch_size
from metalearn.core.trees import map_tensors
from metalearn.execution.ranks import Reducer
from metalearn.execution.results import Results
from metalearn.execution.runner import Runner
from metalearn.learner.placement import real_parameter

_COUNT = ("count",)


class TaskMean:
    """``options`` are those of ``Runner``.

    Attributes:
        function: ``function(task, *arguments)`` returns tensors by name.
    """

    def __init__(self, module: torch.nn.Module, **options: Any) -> None:
        self.function: Callable[..., Mapping[str, Tensor]] | None = None
        self.runner = Runner(self._one_task, module, quiet=True, **options)
        self._module, self._reducer = module, Reducer()

    def __call__(self, tasks: Tasks, arguments: Any, *, over_ranks: bool) -> dict[str, Tensor]:
        totals: dict[Any, Tensor] = {}
        if isinstance(tasks, Task) or tasks:
            count = len(tasks) if isinstance(tasks, Sequence) else batch_size(tasks)
            with torch.enable_grad():
                totals = self.runner(_carrying(tasks, arguments, count)).summed
            totals[_COUNT] = torch.tensor(count)
        if over_ranks:
            totals = self._reducer.sum_over_ranks(totals, real_parameter(self._module))
        count = int(totals.pop(_COUNT))
        return {name: summed / count for name, summed in totals.items()}

    def _one_task(self, task: Task) -> Results:
        assert self.function is not None
        extras, arguments = task.extras
        found = self.function(replace(task, extras=extras), *arguments)
        return Results(summed={name: value.detach() for name, value in found.items()}, listed={})


def _carrying(tasks: Tasks, arguments: Any, count: int) -> Tasks:
    """The arguments travel in each task, which makes them inputs of a traced graph."""
    if not isinstance(tasks, Task):
        return [replace(task, extras=(task.extras, arguments)) for task in tasks]
    for_each = map_tensors(lambda tensor: tensor.expand(count, *tensor.shape), arguments)
    return replace(tasks, extras=(tasks.extras, for_each))
