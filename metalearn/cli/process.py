"""What a command changes in its own process. The library itself changes none of it."""

import ctypes
import logging
import os
import platform
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from metalearn.core.wording import for_a_command

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h
_ALLOCATOR_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")


def keep_freed_memory() -> None:
    """Make glibc keep up to 1 GB of freed memory for reuse, for the rest of the process.

    Otherwise it returns each chunk of tasks' memory to the system, and the next chunk pays for the
    page faults again.
    """
    if platform.libc_ver()[0] == "glibc" and not any(map(os.environ.get, _ALLOCATOR_SETTINGS)):
        mallopt = ctypes.CDLL(None).mallopt
        # Before version 2.35, it accepts no more than 32 MB.
        if mallopt(_M_MMAP_THRESHOLD, 2**28) or mallopt(_M_MMAP_THRESHOLD, 2**25):
            mallopt(_M_TRIM_THRESHOLD, 2**30)
            mallopt(_M_ARENA_MAX, 1)  # a thread's own arena would keep at most 64 MB in one piece


def tune_process() -> None:
    """Call it before torch is imported."""
    keep_freed_memory()
    # By default a thread that waits keeps its core for milliseconds. On a busy machine that may be
    # the core which the awaited thread needs.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    if not sys.stderr.isatty():  # transformers would draw them into a log file too
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@contextmanager
def messages_to_stderr(flags: Collection[str] = ()) -> Iterator[None]:
    """Log the first rank's messages to standard error. It may be nested.

    Messages then name settings as a command takes them, and those in ``flags`` as ``--flags``.
    """
    logger, handler = logging.getLogger("metalearn"), logging.StreamHandler()
    level, is_first = logger.level, os.environ.get("RANK", "0") == "0"
    if not logger.handlers:
        logger.addHandler(handler)
    logger.setLevel(logging.INFO if is_first else logging.ERROR)
    try:
        with for_a_command(flags), warnings.catch_warnings():
            # A picture's font may lack the letters of a class's name.
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def search_current_folder() -> None:
    """Let a ``_target_`` name the user's modules."""
    if (here := os.path.realpath(Path.cwd())) not in sys.path:
        sys.path.append(here)


@contextmanager
def import_path(*, may_search: bool) -> Iterator[None]:
    """Put the current folder on the import path, or keep it off until its code is trusted.

    Libraries try optional imports, so any file in a searched folder might run.
    """
    here, before = os.path.realpath(Path.cwd()), list(sys.path)
    if may_search:
        search_current_folder()
    elif Path(here) != Path(__file__).resolve().parents[2]:  # our dependencies may be beside us
        sys.path[:] = [entry for entry in before if os.path.realpath(entry) != here]
    try:
        yield
    finally:
        sys.path[:] = before
