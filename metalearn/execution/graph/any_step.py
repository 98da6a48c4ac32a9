"""The number of an inner step, while one step is traced for many."""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from metalearn.core.errors import ExecutionError


class AnyStep:
    """Does only what holds for all of ``steps``. Any other use raises, and they are unrolled.

    It can be compared with a number outside the range, and can index a tensor's first axis.
    """

    def __init__(self, steps: range, counter: Tensor) -> None:
        self._steps, self._counter = steps, counter

    def _compare(self, relation: Callable[[int, Any], bool], other: Any) -> bool:
        first, last = (relation(step, other) for step in (self._steps[0], self._steps[-1]))
        if first != last or (relation is operator.eq and other in self._steps):
            raise ExecutionError("the inner steps differ from one another")
        return first

    def __lt__(self, other: Any) -> bool:
        return self._compare(operator.lt, other)

    def __le__(self, other: Any) -> bool:
        return self._compare(operator.le, other)

    def __gt__(self, other: Any) -> bool:
        return self._compare(operator.gt, other)

    def __ge__(self, other: Any) -> bool:
        return self._compare(operator.ge, other)

    def __eq__(self, other: Any) -> bool:
        return self._compare(operator.eq, other)

    def __bool__(self) -> bool:
        return self != 0

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ != "__getitem__" or not isinstance(args[1], cls):
            return NotImplemented
        return args[0].index_select(0, args[1]._counter.reshape(1).to(args[0].device)).squeeze(0)
