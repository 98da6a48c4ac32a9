"""Running chunks side by side, each on one thread.

Torch's own threads share each operator, so they wait for one another thousands of times in a
call. That costs a third of the time on an idle machine, and far more on a busy one.
"""

import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import torch


@functools.cache
def lane_pool(count: int) -> ThreadPoolExecutor:
    """``count`` threads, in each of which torch uses no others."""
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
    os.register_at_fork(after_in_child=lane_pool.cache_clear)
