"""Forms of standard layers that are cheaper on a CPU. They are used while a graph is traced.

Each gives the same values and derivatives as the torch function that it stands in for, checks
its own conditions, and hands any other call back to torch.
"""

import ctypes
import functools
import os
import platform
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F

from metalearn.execution.cpu.convolution import convolving_as
from metalearn.execution.cpu.layer_norm import layer_norm
from metalearn.execution.cpu.normalization import batch_norm, relu
from metalearn.execution.cpu.pooling import max_pool2d
from metalearn.nn.kernels import with_further_stand_ins

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_ALLOCATOR_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES")


def cpu_rewrites() -> AbstractContextManager[None]:
    convolutions = {native: convolving_as(native) for native in (F.conv1d, F.conv2d, F.conv3d)}
    return with_further_stand_ins(
        {
            **convolutions,
            F.batch_norm: batch_norm,
            F.layer_norm: layer_norm,
            F.relu: relu,
            torch.relu: relu,
            F.max_pool2d: max_pool2d,
        }
    )


@functools.cache
def keep_freed_memory() -> None:
    """Make glibc keep up to 1 GB of freed memory for reuse.

    Otherwise it hands a chunk's memory back to the system, and the next chunk faults it in again.
    """
    if platform.libc_ver()[0] == "glibc" and not any(map(os.environ.get, _ALLOCATOR_SETTINGS)):
        mallopt = ctypes.CDLL(None).mallopt
        # Before version 2.35, it accepts no more than 32 MB.
        if mallopt(_M_MMAP_THRESHOLD, 2**28) or mallopt(_M_MMAP_THRESHOLD, 2**25):
            mallopt(_M_TRIM_THRESHOLD, 2**30)
