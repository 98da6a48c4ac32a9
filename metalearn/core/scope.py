"""The task scope: what the code that runs one task can read without being handed it.

A user's ``adapt``, ``loss`` and ``forward`` have fixed signatures, and torch has no argument that
carries a random key into a dropout layer. The framework passes everything else as arguments.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from metalearn.core.context_variables import with_value
from metalearn.core.errors import InputError
from metalearn.core.task import Task
from metalearn.core.trees import Weights, map_tensors, tensors_in


@dataclass
class RandomStream:
    """A key, and how many further keys have been derived from it."""

    key: int | Tensor
    calls: int = 0


def aliases(weights: Weights) -> Weights:
    return {name: weight.view_as(weight) for name, weight in weights.items()}


class MissingExtra(InputError, KeyError):
    """An objective reads ``extras``, and none were given."""

    __str__ = BaseException.__str__  # KeyError's own would put the message in quotes


class _NoExtras(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise MissingExtra(
            f"The objective reads extras[{name!r}], but no extras were given. Put them in the "
            "Task, or pass extras= to adapt, loss, score or Predictor.from_run."
        )


#: For a model and one of its buffers, a function that repeats the call that wrote to the buffer.
StatefulCalls: TypeAlias = dict[tuple[torch.nn.Module, str], Callable[[], Weights]]


@dataclass(frozen=True)
class Scope:
    """Set by ``Algorithm`` as it enters a task, and by the execution that runs it.

    Attributes:
        task: The task that is running, if any.
        extras: What an objective function receives as its last argument.
        stream: Where random numbers come from. Without one, torch's generator is used.
        adapting: The algorithms whose ``adapt`` is running, outermost first.
        masks: The pruning masks of the innermost one, for an ``unroll`` that is given none.
        keep_graph: False when the caller of ``adapt`` had gradients turned off.
        is_evaluating: Only the metrics of the objective are wanted.
        stateful_calls: Collects the calls that wrote to buffers, while an objective runs.
        recompute: Inner steps drop their activations and compute them again when needed.
        first_order: Overrides each inner loop's own setting, so that a check can compare both.
        boundary: Receives the adapting weights between inner steps, and returns aliases of them.
        long_loop: Takes many inner steps at once, in place of the inner loop.
        is_in_inner_step: An enclosing inner loop will differentiate what is computed twice.
        diagnostics: Collects values to warn of, once the task has run.
        real_rows: In a padded task, which rows are examples, by the ``id`` of their targets.
        ways: The number of classes that a model with more outputs is scored on.
        is_traced: The code is being recorded as a graph, so it must not read a tensor's values.
        replays: Contexts that a checkpointed part of a model must re-enter when it runs again.
        on_checkpoint: Is called when a part of a model is checkpointed.
    """

    task: Task | None = None
    extras: Any = field(default_factory=_NoExtras)
    stream: RandomStream | None = None
    adapting: tuple[torch.nn.Module, ...] = ()
    masks: Mapping[str, Tensor] = field(default_factory=dict)
    keep_graph: bool = True
    is_evaluating: bool = False
    stateful_calls: StatefulCalls | None = None
    recompute: bool = False
    first_order: bool | None = None
    boundary: Callable[[Weights], Weights] = aliases
    long_loop: Callable[[Any], Any] | None = None
    is_in_inner_step: bool = False
    diagnostics: dict[Any, Tensor] | None = None
    real_rows: Mapping[int, Tensor] | None = None
    ways: int | None = None
    is_traced: bool = False
    replays: tuple[Callable[[], AbstractContextManager[Any]], ...] = ()
    on_checkpoint: Callable[[], None] | None = None


_scope: ContextVar[Scope | None] = ContextVar("task_scope", default=None)


def current_scope() -> Scope:
    return _scope.get() or Scope()


def in_scope(scope: Scope) -> AbstractContextManager[None]:
    return with_value(_scope, scope)


def scope_with(**changes: Any) -> AbstractContextManager[None]:
    """The current scope with some fields changed, for the length of a block."""
    scope = object.__new__(Scope)  # five times as fast as dataclasses.replace
    vars(scope).update(vars(current_scope()), **changes)
    return in_scope(scope)


def with_extras(extras: Any) -> AbstractContextManager[None]:
    """Give these to the objective. ``None`` keeps those of the current task."""
    if extras is None:
        return nullcontext()
    if any(tensor.is_inference() for tensor in tensors_in(extras)):
        with autograd_enabled():
            extras = map_tensors(usable_by_autograd, extras)
    return scope_with(extras=extras)


def wants_graph() -> bool:
    """Whether the caller may differentiate what is computed now."""
    return torch.is_grad_enabled() and current_scope().keep_graph


@contextmanager
def autograd_enabled() -> Iterator[None]:
    """Turn autograd on, even in inference mode."""
    # Only if need be, since it also sends backward passes back to the device's own thread.
    is_inference = torch.is_inference_mode_enabled()
    with torch.inference_mode(False) if is_inference else nullcontext(), torch.enable_grad():
        yield


def usable_by_autograd(tensor: Tensor) -> Tensor:
    """Autograd cannot save a tensor that was made in inference mode, but it can save a copy."""
    return tensor.clone() if tensor.is_inference() else tensor
