"""What a command changes in its own process. The library itself changes none of it."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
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
