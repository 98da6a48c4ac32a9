"""Sharing torch's threads out among chunks of tasks.

Torch's own threads share each operator, so they wait for one another thousands of times in a
call. That is slow on a busy machine. A lane is a thread that runs whole chunks by itself.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def in_lanes(lanes: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Gives a ``map``. With no lanes, torch's threads share each operator as usual."""
    threads, mapping = torch.get_num_threads(), _pool(lanes).map if lanes > 1 else map
    if not lanes:
        yield mapping
        return
    torch.set_num_threads(1)  # an idle thread of the caller's would take a lane's core
    try:
        yield mapping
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
