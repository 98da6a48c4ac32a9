"""The one torch function mode that ordinary calls run under, and entering a task.

The mode replaces fused kernels by their stand-ins, and draws random numbers from the task's key.
"""

from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

import torch
from torch.overrides import TorchFunctionMode

from metalearn.core.keys import Key
from metalearn.core.modes import Args, InterceptOperators, Kwargs, TorchFunction
from metalearn.core.randomness import MAY_DRAW, draw_by_key
from metalearn.core.scope import SCOPE, RandomStream, Scope, current_scope
from metalearn.core.stand_ins import STAND_INS, StandIns
from metalearn.core.task import Task

# In a variable as well as in the mode, because torch suspends modes in a backward pass, and a
# step that is recomputed there needs the same table.
_table = ContextVar("stand_ins", default=STAND_INS)


class _Kernels(TorchFunctionMode):
    stand_ins = STAND_INS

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
        self._scope_token = SCOPE.set(self._scope or current_scope())
        table = _table.get() | self._further if self._further else _table.get()
        self._table_token, mode = _table.set(table), active_kernels()
        self._is_outermost = mode is None
        self._mode = mode or _Kernels().__enter__()
        self._outer_table, self._mode.stand_ins = self._mode.stand_ins, table

    def __exit__(self, *error: object) -> None:
        self._mode.stand_ins = self._outer_table
        if self._is_outermost:
            self._mode.__exit__(None, None, None)
        _table.reset(self._table_token)
        SCOPE.reset(self._scope_token)


def entered(task: Task, scope: Scope) -> Scope:
    """The scope inside a task: the objective has its extras, and dropout its key."""
    if task is scope.task:
        return scope
    return Scope(task, scope.stream if task.key is None else RandomStream(task.key), *scope[2:])


def in_task(task: Task) -> AbstractContextManager[None]:
    scope = current_scope()
    return nullcontext() if task is scope.task else exact_kernels(scope=entered(task, scope))


def keyed(key: Key) -> AbstractContextManager[None]:
    """Draw dropout masks and noise from ``key``."""
    return exact_kernels(scope=current_scope()._replace(stream=RandomStream(key)))
