"""Forms of standard layers that are cheaper on a CPU. They are used while a graph is traced.

Each gives the same values and derivatives as the torch function that it stands in for, checks
its own conditions, and hands any other call back to torch.
"""

from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F

from metalearn.execution.cpu.convolution import convolving_as
from metalearn.execution.cpu.normalization import batch_norm, relu
from metalearn.execution.cpu.pooling import max_pool2d
from metalearn.nn.kernels import with_further_stand_ins


def cpu_rewrites() -> AbstractContextManager[None]:
    convolutions = {native: convolving_as(native) for native in (F.conv1d, F.conv2d, F.conv3d)}
    return with_further_stand_ins(
        {
            **convolutions,
            F.batch_norm: batch_norm,
            F.relu: relu,
            torch.relu: relu,
            F.max_pool2d: max_pool2d,
        }
    )


def keep_freed_memory() -> None:
    """After it has freed a block this large, glibc keeps twice as much for reuse.

    Until then it hands a chunk's memory back to the system, and the next chunk faults it in again.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8)
