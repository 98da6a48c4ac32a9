"""The scope: what the code of one task can read without being given it.

A user's ``adapt``, ``loss`` and ``forward`` have fixed signatures, and torch has no argument that
carries a random key into a dropout layer. Everything else is passed as arguments.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from metalearn.core.driver import Driver
from metalearn.core.keys import Key
from metalearn.core.task import Task

Value = TypeVar("Value")


@dataclass
class RandomStream:
    """A key, and how many further keys have been derived from it."""

    key: Key
    calls: int = 0


class Scope(NamedTuple):
    """``Algorithm`` sets it as it enters a task, and an execution sets its driver.

    Attributes:
        task: The running task, which has the extras and the target.
        stream: Where random numbers come from. Without one, torch's generator is used.
        running: The algorithms whose ``adapt`` is running, outermost first.
        masks: The pruning masks of the innermost of those, which an inner loop uses by default.
        is_audited: False while that algorithm is in a call that the audit leaves out.
        keep_graph: False if nobody will differentiate the adapted weights.
        driver: How inner steps are taken.
        writes: Inside an ``objective``, the first new value of each buffer that a layer wrote to.
        carried: Inside ``influence``, the value that each buffer has reached in the training.
    """

    task: Task | None = None
    stream: RandomStream | None = None
    running: tuple[torch.nn.Module, ...] = ()
    masks: Mapping[str, Tensor] = {}
    is_audited: bool = True
    keep_graph: bool = True
    driver: Driver = Driver()
    writes: dict[Tensor, Tensor] | None = None
    carried: dict[Tensor, Tensor] | None = None


SCOPE = ContextVar("scope", default=Scope())  # noqa: B039
current_scope = SCOPE.get


class Setting(Generic[Value]):
    """A context variable has this value inside the block."""

    def __init__(self, variable: ContextVar[Value], value: Value) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> Value:
        self._token = self._variable.set(self._value)
        return self._value

    def __exit__(self, *error: object) -> None:
        self._variable.reset(self._token)


def driven_by(driver: Driver) -> Setting[Scope]:
    return Setting(SCOPE, current_scope()._replace(driver=driver))


def wants_graph() -> bool:
    """Whether the caller may differentiate what is computed now."""
    return torch.is_grad_enabled() and current_scope().keep_graph


def carried_buffers() -> dict[Tensor, Tensor]:
    """The scope's ``carried``. Outside ``influence`` it is a new dict, which nobody else reads."""
    return {} if (values := current_scope().carried) is None else values
