"""A task, and batches of tasks."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_count
from metalearn.core.introspection import repr_of
from metalearn.core.targets import Target, target_of
from metalearn.core.trees import layout_of, map_tensors, outline, tensors_in

_DATA_FIELDS = ("support_x", "support_y", "query_x", "query_y")


# Not frozen, because Lightning assigns to a batch's fields when it casts them.
@dataclass(eq=False)
class Task:
    """One few-shot problem: a support set to adapt on, and a query set to score the result.

    Each of the four data fields is a tensor, or dicts and tuples of tensors. With one more leading
    axis on every tensor, the same class holds a batch of tasks.

    Args:
        support_x: The inputs to adapt on, with a row for each example.
        support_y: Their labels, counted from 0, or their target values. For several labels, a
            boolean matrix with a column for each.
        query_x: The inputs that score the adapted model.
        query_y: Their labels or target values.
        ways: The number of classes, or ``None`` in regression.
        key: An integer that fixes the task's dropout masks; in a batch, one for each task.
        extras: Anything else that the objective needs, such as an equation's coefficients.

    Examples:
        >>> x, y = torch.randn(10, 3), torch.arange(10) % 5
        >>> task = Task(x[:5], y[:5], x[5:], y[5:], ways=5)
        >>> Task.stack([task, task]).support_x.shape
        torch.Size([2, 5, 3])
    """

    support_x: Any
    support_y: Any
    query_x: Any
    query_y: Any
    _: KW_ONLY
    ways: int | None = None
    key: int | Tensor | None = None
    extras: Any = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_count("ways", self.ways, optional=True)
        for name in _DATA_FIELDS:
            value = getattr(self, name)
            if not isinstance(value, Tensor | None) and next(tensors_in(value), None) is None:
                raise InputError(
                    f"Task.{name} is a {type(value).__name__}, but must be a tensor, or a dict or "
                    "tuple of them. Convert an array with torch.as_tensor. For an object that "
                    "holds tensors, such as a graph, put its tensors in a dict."
                )

    def __repr__(self) -> str:
        return repr_of(self, **outline(vars(self)))

    @property
    def target(self) -> Target:
        """Several labels for a boolean matrix; classes for ``ways`` or integers; or else values."""
        return target_of(self.support_y, self.ways)

    def to(
        self, device: torch.device | str | None = None, dtype: torch.dtype | None = None
    ) -> "Task":
        """Return the task on another device, or in another precision.

        Args:
            device: Where all its tensors go.
            dtype: The type of its floating-point tensors. Labels keep theirs.
        """
        return map_task(lambda t: t.to(device, dtype if t.is_floating_point() else None), self)

    def unbind(self) -> "list[Task]":
        """Split a batch along its leading axis."""
        parts = [tensor.unbind() for tensor in task_tensors(self)]
        batch_size(self)  # refuses tensors without a common task axis
        return [with_tensors(self, own) for own in zip(*parts, strict=True)]

    @staticmethod
    def stack(tasks: "Sequence[Task]") -> "Task":
        """Join tasks of one shape into a batch.

        Args:
            tasks: Their tensors must have the same shapes.
        """
        keyed = [with_tensor_key(task) for task in tasks]
        if len({task_layout(task) for task in keyed}) != 1:
            raise InputError(
                "Task.stack needs one or more tasks of the same shapes. "
                "Keep tasks that differ in a list, which MetaGradient takes too."
            )
        columns = zip(*map(task_tensors, keyed), strict=True)
        return with_tensors(keyed[0], map(_stacked, columns))


@dataclass(eq=False, repr=False, kw_only=True)
class PaddedTask(Task):
    """One task whose sets have further rows. ``real_rows`` flags the examples of each set."""

    real_rows: tuple[Tensor, Tensor]

    def real_rows_of(self, y: object) -> Tensor | None:
        support, query = self.real_rows
        return support if y is self.support_y else query if y is self.query_y else None


Tasks: TypeAlias = Task | Sequence[Task]


def listed(tasks: Tasks) -> list[Task]:
    return tasks.unbind() if isinstance(tasks, Task) else list(tasks)


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    # Of the sparse layouts, torch can stack only COO.
    return torch.stack([t if t.layout == torch.strided else t.to_sparse_coo() for t in tensors])


def _contents(task: Task) -> tuple[Any, ...]:
    return task.support_x, task.support_y, task.query_x, task.query_y, task.key, task.extras


def with_tensor_key(task: Task) -> Task:
    if not isinstance(task.key, int):
        return task
    return replace(task, key=torch.tensor(task.key % 2**63, device=task_tensors(task)[0].device))


def map_task(function: Callable[[Tensor], Tensor], task: Task) -> Task:
    *data, key, extras = map_tensors(function, _contents(task))
    return Task(*data, ways=task.ways, key=key, extras=extras)


def task_tensors(tasks: Tasks) -> list[Tensor]:
    contents = _contents(tasks) if isinstance(tasks, Task) else [*map(_contents, tasks)]
    return list(tensors_in(contents))


def with_tensors(template: Task, tensors: Iterable[Tensor]) -> Task:
    """The inverse of ``task_tensors``."""
    return map_task(partial(next, iter(tensors)), template)


def task_layout(task: Task, *, is_batch: bool = False) -> Hashable:
    """Equal for tasks that can be stacked, and for batches of such tasks."""
    return task.ways, layout_of(_contents(task), skip=is_batch)


def batch_size(batch: Task) -> int:
    tensors = task_tensors(batch)
    sizes = {tensor.shape[0] if tensor.ndim else 0 for tensor in tensors}
    if len(sizes) != 1 or 0 in sizes:
        raise InputError(
            "A batch of tasks needs the same leading task axis on every tensor, but the shapes "
            f"are {[tuple(tensor.shape) for tensor in tensors]}. Pass a single task as [task]."
        )
    return sizes.pop()
