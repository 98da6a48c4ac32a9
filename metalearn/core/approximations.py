"""Gradients that differ from the true derivative on purpose.

Most such gradients treat some value as a constant. Holding that value still while the weights are
nudged makes finite differences agree with them, so a check can still find faults beside them.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from metalearn.core.errors import invalid
from metalearn.core.scope import Setting

Function = TypeVar("Function", bound=type[torch.autograd.Function])


@dataclass
class Approximations:
    """The approximations that one pass declared.

    Attributes:
        held: The names of those that treat a value as a constant.
        opaque: The names of those that finite differences cannot follow.
        values: The constants, in the order in which the pass met them.
        replay: The constants of an earlier pass, which this one uses in place of its own.
    """

    held: set[str] = field(default_factory=set)
    opaque: set[str] = field(default_factory=set)
    values: list[Tensor] = field(default_factory=list)
    replay: Iterator[Tensor] | None = None


_current: ContextVar[Approximations | None] = ContextVar("approximations", default=None)


@contextmanager
def collecting(replay: Approximations | None = None) -> Iterator[Approximations]:
    """Note each approximation. With ``replay``, the constants are those of that earlier pass."""
    found = Approximations(replay=None if replay is None else iter(replay.values))
    with Setting(_current, found):
        yield found


def is_collecting() -> bool:
    return _current.get() is not None


def held_constant(name: str, value: Tensor) -> Tensor:
    value = value.detach()
    if (current := _current.get()) is not None:
        value = value if current.replay is None else next(current.replay, value)
        current.held.add(name)
        current.values.append(value.clone())
    return value


def declare_opaque(name: str) -> None:
    if (current := _current.get()) is not None:
        current.opaque.add(name)


def stop_gradient(x: Tensor, *, name: str = "stop_gradient") -> Tensor:
    """Return ``x.detach()``, and declare that the gradient is cut on purpose.

    Args:
        x: The value to treat as a constant.
        name: What ``check`` calls this approximation in its report.
    """
    constant = held_constant(name, x)
    vars(constant)["_is_declared_constant"] = True
    return constant


def is_declared_constant(tensor: Tensor) -> bool:
    return "_is_declared_constant" in vars(tensor)


def approximate(function: Function) -> Function:
    """Mark a ``torch.autograd.Function`` whose backward is not the true derivative on purpose.

    Args:
        function: The subclass. Use ``approximate`` as its decorator.
    """
    if not (isinstance(function, type) and issubclass(function, torch.autograd.Function)):
        raise invalid("What approximate marks", function, "a subclass of autograd.Function")
    apply = function.apply

    @functools.wraps(apply)
    def declaring(*args: object, **kwargs: object) -> object:
        declare_opaque(function.__name__)
        return apply(*args, **kwargs)

    function.apply = staticmethod(declaring)
    return function
