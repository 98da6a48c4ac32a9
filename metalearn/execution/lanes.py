"""Sharing torch's threads out among chunks of tasks.

Torch's own threads share each operator, so they wait for one another thousands of times in a
call. That costs a third of the time on an idle machine, and far more on a busy one. A lane is a
thread that runs whole chunks by itself.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


def in_lanes(lanes: int, function: Callable[..., Result], *jobs: Iterable[Any]) -> Iterator[Result]:
    """Like ``map``. With no lanes, torch's threads share each operator as usual."""
    if lanes > 1:
        return _pool(lanes).map(function, *jobs)
    return map(functools.partial(_on_one_thread, function) if lanes else function, *jobs)


def _on_one_thread(function: Callable[..., Result], *arguments: object) -> Result:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return function(*arguments)
    finally:
        torch.set_num_threads(threads)


@functools.cache
def _pool(count: int) -> ThreadPoolExecutor:
    threads, all_started = torch.get_num_threads(), threading.Barrier(count)

    def use_one_thread(_: int) -> None:
        torch.get_num_threads()  # a thread's first call would undo the setting
        torch.set_num_threads(1)
        all_started.wait()

    pool = ThreadPoolExecutor(count, "metalearn")
    list(pool.map(use_one_thread, range(count)))
    torch.set_num_threads(threads)  # the last setting is also that of every new thread
    return pool


if hasattr(os, "register_at_fork"):  # a child has none of the threads
    os.register_at_fork(after_in_child=_pool.cache_clear)
