"""Routing a model's calls of torch functions to stand-ins that have exact higher derivatives."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from metalearn.core.context_variables import with_value
from metalearn.core.errors import GradientError
from metalearn.core.modes import active_mode
from metalearn.core.trees import tensors_in
from metalearn.nn.checkpointing import replayable
from metalearn.nn.stand_ins import STAND_INS, StandIns

_table: ContextVar[StandIns | None] = ContextVar("kernel_table", default=None)


@contextmanager
def exact_kernels(displaced: Mapping[int, str] | None = None) -> Iterator[None]:
    """Inside the block, torch's layers can be differentiated any number of times.

    Args:
        displaced: The names of the parameters that fast weights have replaced, by their ``id``.
            Computing with one of them is an error.
    """
    if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
        yield
    elif (mode := active_mode(_ExactKernels)) is None:
        with replayable(partial(_ExactKernels, _table.get() or STAND_INS, displaced or {})):
            yield
    elif displaced:
        outer, mode.displaced = mode.displaced, {**mode.displaced, **displaced}
        try:
            yield
        finally:
            mode.displaced = outer
    else:
        yield


def with_further_stand_ins(stand_ins: StandIns) -> AbstractContextManager[None]:
    """Make ``exact_kernels`` replace these torch functions too."""
    return with_value(_table, (_table.get() or STAND_INS) | stand_ins)


class _ExactKernels(TorchFunctionMode):
    def __init__(self, stand_ins: StandIns, displaced: Mapping[int, str]) -> None:
        super().__init__()
        self.stand_ins, self.displaced = stand_ins, displaced

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = self.stand_ins.get(func, func)(*args, **(kwargs or {}))
        # Reading a parameter's shape or dtype is harmless.
        if self.displaced and next(tensors_in(result), None) is not None:
            for tensor in tensors_in((args, kwargs)):
                if id(tensor) in self.displaced:
                    raise GradientError(
                        f"The model ignores its fast weight {self.displaced[id(tensor)]!r}: it "
                        "uses the Parameter through a reference kept in a list, dict or closure. "
                        "Read it from its module in forward, or keep it in a "
                        "torch.nn.ParameterList."
                    )
        return result
