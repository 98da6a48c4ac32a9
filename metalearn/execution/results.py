"""What a one-task function returns, and adding that up over tasks."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from metalearn.core.task import Task


class WeakTensorKey:
    """A dict key for one tensor, which does not keep it alive. Call the key to get the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self._reference, self._id = weakref.ref(tensor), id(tensor)

    def __call__(self) -> Tensor | None:
        return self._reference()

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        # A tensor's weak references are one object, and a later tensor with its id has another.
        return isinstance(other, WeakTensorKey) and self._reference is other._reference


class Results(NamedTuple):
    """Tensors by name. Over many tasks, ``summed`` ones add up and ``listed`` ones are stacked.

    A ``WeakTensorKey`` in ``summed`` names the gradient of a tensor outside the algorithm. If that
    tensor turns out to live only for one task, the entry is dropped.
    """

    summed: dict[Any, Tensor]
    listed: dict[Any, Tensor]

    def tensors(self) -> list[Tensor]:
        return [*self.summed.values(), *self.listed.values()]

    def with_outside(self, is_kept: Callable[[WeakTensorKey], bool]) -> "Results":
        """Keep only the outside gradients whose key passes the test."""
        summed = {
            key: value
            for key, value in self.summed.items()
            if not isinstance(key, WeakTensorKey) or is_kept(key)
        }
        return Results(summed=summed, listed=self.listed)


TaskFunction: TypeAlias = Callable[[Task], Results]


class ResultSum:
    """Adds up each part as it comes, so that memory does not grow with the number of tasks."""

    def __init__(self) -> None:
        self._summed: dict[Hashable, Tensor] = {}
        self._rows: list[dict[Hashable, Tensor]] = []

    def add(self, part: Results) -> None:
        sums, own = self._summed, part.summed
        if sums and sums.keys() == own.keys():  # the usual case, in one call
            added = torch._foreach_add(list(sums.values()), list(map(own.__getitem__, sums)))
            self._summed = dict(zip(sums, added, strict=True))
        else:
            for name, value in part.with_outside(lambda key: key() is not None).summed.items():
                sums[name] = sums[name] + value if name in sums else value
        self._rows.append(part.listed)

    def total(self) -> Results:
        first, *rest = self._rows
        # A metric that only some tasks report has no mean over all.
        common = [name for name in first if all(name in row for row in rest)]
        listed = {n: torch.cat([row[n] for row in self._rows]) for n in common} if rest else first
        return Results(summed=self._summed, listed=listed)
