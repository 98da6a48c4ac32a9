"""Gradients that differ from the true derivative on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from metalearn.core.context import setting

_declared: ContextVar[set[str] | None] = ContextVar("declared", default=None)


def declare_approximation(name: str) -> None:
    if (declared := _declared.get()) is not None:
        declared.add(name)


@contextmanager
def collecting_approximations() -> Iterator[set[str]]:
    declared: set[str] = set()
    with setting(_declared, declared):
        yield declared
