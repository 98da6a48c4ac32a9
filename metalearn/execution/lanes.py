"""Sharing torch's threads out among chunks of tasks.

Torch's own threads share each operator, so they wait for one another thousands of times in a
call. That is slow on a busy machine. A lane is a thread that runs whole chunks by itself.
"""

import functools
import math
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from metalearn.execution.costs import costs_of
from metalearn.execution.plan import Plan

#: In place of a number of lanes: chunks run in turn, and torch's threads share each operator.
_NO_LANES = 0
_HAND_OVER_SECONDS = 5e-4
#: Lanes pay if a chunk's arithmetic takes this many times as long as Python needs for all lanes.
_MARGIN = 5
#: Lanes with unequal shares may take this many times as long as equal ones would.
_MOST_IDLING = 1.25
#: If the operators write less than this on average, a second thread gains next to nothing.
_BYTES_FOR_ONE_THREAD = 2**15


def lanes_and_sizes(execution: str, plan: Plan, count: int, most: int) -> tuple[int, list[int]]:
    """The number of lanes and the chunks' sizes, for ``count`` tasks and ``most`` at once.

    Each thread gets a lane if the tasks share out evenly and Python would keep up. Otherwise a
    small graph gets one lane, and a large one none.
    """
    lanes, work, sizes = torch.get_num_threads(), plan.work, _chunk_sizes(count, most)
    if lanes == 1 or plan.device.type != "cpu":
        return _NO_LANES, sizes
    size, costs = min(most // lanes, math.ceil(count / lanes)), costs_of(execution, plan.device)
    dispatch = lanes * (_HAND_OVER_SECONDS + work.operators * costs.per_operator)
    if size * costs.arithmetic_seconds(work) > _MARGIN * dispatch:
        shares = _chunk_sizes(count, size)
        if math.ceil(len(shares) / lanes) * lanes * shares[0] <= _MOST_IDLING * count:
            return lanes, shares
    is_small = sizes[0] * work.bytes < work.operators * _BYTES_FOR_ONE_THREAD
    return 1 if is_small else _NO_LANES, sizes


def _chunk_sizes(count: int, limit: int) -> list[int]:
    """Equal chunks where a fair size divides ``count``, since each size is compiled anew."""
    limit = min(limit, count)
    size = next(size for size in range(limit, 0, -1) if count % size == 0)
    if 2 * size <= limit:
        size = limit
    whole, rest = divmod(count, size)
    return [size] * whole + ([rest] if rest else [])


@contextmanager
def in_lanes(lanes: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Gives a ``map`` that runs in so many lanes."""
    threads, mapping = torch.get_num_threads(), _pool(lanes).map if lanes > 1 else map
    if lanes == _NO_LANES:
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
