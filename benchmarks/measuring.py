"""Clocks, memory gauges, and a process of its own for whatever is measured."""

import ctypes
import gc
import importlib
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

_STATUS = Path("/proc/self/status")


def fresh_process(other_release: Path | None = None) -> ProcessPoolExecutor:
    """Heaps, thread pools and compilers then do not carry over from one contender to the next.

    With ``other_release``, the process imports metalearn from that folder.
    """
    if other_release is not None:
        spawning = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(1, spawning, _import_metalearn_from, (other_release,))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.contenders"])
    return ProcessPoolExecutor(1, context)


def _import_metalearn_from(folder: Path) -> None:
    sys.path.insert(0, str(folder))
    if not Path(importlib.import_module("metalearn").__path__[0]).is_relative_to(folder):
        raise RuntimeError("This process has imported the present metalearn already.")


def set_up(cache: str | None = None, *, tunes_allocator: bool = True) -> None:
    """Give this process a cache of its own, and the allocator's settings of our commands."""
    if cache is not None:
        os.environ["METALEARN_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    if tunes_allocator:
        importlib.import_module("metalearn.cli.process").keep_freed_memory()


def median_seconds(function: Callable[[], object], at_least: float = 0.0) -> float:
    """Call ``function`` once, or until ``at_least`` seconds have passed."""
    times: list[float] = []
    while not times or sum(times) < at_least:
        start = time.perf_counter()
        function()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_megabytes(function: Callable[[], object]) -> float:
    """How far resident memory rises during the call. It takes Linux and glibc; else NaN."""

    def gauge(name: str) -> float:
        return int(_STATUS.read_text().split(f"{name}:")[1].split()[0]) / 1024

    if not _STATUS.exists():
        return float("nan")
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    _STATUS.with_name("clear_refs").write_text("5")  # resets the high-water mark
    before = gauge("VmRSS")
    function()
    return gauge("VmHWM") - before
