"""The one torch function mode that ordinary calls run under, and entering a task.

The mode replaces fused kernels by their stand-ins, and draws random numbers from the task's key.
"""

from contextlib import AbstractContextManager
from contextvars import ContextVar

import torch
from torch.overrides import TorchFunctionMode

from metalearn.core.keys import Key
from metalearn.core.modes import NOTHING, Args, InterceptOperators, Kwargs, TorchFunction
from metalearn.core.randomness import MAY_DRAW, draw_by_key
from metalearn.core.scope import SCOPE, RandomStream, Scope, current_scope
from metalearn.core.stand_ins import STAND_INS, StandIns
from metalearn.core.task import Task

# In a variable as well as in the mode, because torch suspends modes in a backward pass, and a
# step that is recomputed there needs the same table.
_table = ContextVar("stand_ins", default=STAND_INS)


class _Kernels(TorchFunctionMode):
    def __init__(self, stand_ins: StandIns) -> None:
        self.stand_ins = stand_ins

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        run = self.stand_ins.get(func, func)
        if func in MAY_DRAW and current_scope().stream is not None:
            # A dispatch mode is slow, so it is on for these functions only.
            with InterceptOperators(draw_by_key):
                return run(*args, **(kwargs or {}))
        return run(*args, **kwargs) if kwargs else run(*args)


def active_kernels() -> _Kernels | None:
    for place in range(torch._C._len_torch_function_stack()):
        if type(mode := torch._C._get_function_stack_at(place)) is _Kernels:
            return mode
    return None


class exact_kernels:
    """Inside the block, torch's layers can be differentiated any number of times.

    Args:
        further: Replacements for more of torch's functions.
        scope: The scope to run the block in, if it is not the current one.
    """

    def __init__(self, further: StandIns | None = None, scope: Scope | None = None) -> None:
        self._further, self._scope = further, scope

    def __enter__(self) -> None:
        self._token = self._scope and SCOPE.set(self._scope)
        self._is_outermost = (mode := active_kernels()) is None
        self._mode = mode or _Kernels(_table.get())
        if self._is_outermost:
            torch._C._push_on_torch_function_stack(self._mode)
        if self._further:
            self._mode.stand_ins = _table.get() | self._further
            self._table_token = _table.set(self._mode.stand_ins)

    def __exit__(self, *error: object) -> None:
        if self._further:
            _table.reset(self._table_token)
            self._mode.stand_ins = _table.get()
        if self._is_outermost:
            torch._C._pop_torch_function_stack()
        if self._token:
            SCOPE.reset(self._token)


class kernels_suspended:
    """For the package's own arithmetic, which needs no stand-in, and is faster without the mode."""

    def __enter__(self) -> None:
        count = torch._C._len_torch_function_stack()
        is_on_top = count and type(torch._C._get_function_stack_at(count - 1)) is _Kernels
        self._mode = torch._C._pop_torch_function_stack() if is_on_top else None

    def __exit__(self, *error: object) -> None:
        if self._mode is not None:
            torch._C._push_on_torch_function_stack(self._mode)


def entered(task: Task, scope: Scope) -> Scope:
    """The scope inside a task: the objective has its extras, and dropout its key."""
    if task is scope.task:
        return scope
    return Scope(task, scope.stream if task.key is None else RandomStream(task.key), *scope[2:])


def in_task(task: Task) -> AbstractContextManager[None]:
    scope = current_scope()
    return NOTHING if task is scope.task else exact_kernels(scope=entered(task, scope))


def keyed(key: Key) -> AbstractContextManager[None]:
    """Draw dropout masks and noise from ``key``."""
    return exact_kernels(scope=current_scope()._replace(stream=RandomStream(key)))
