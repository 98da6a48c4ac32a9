"""Forms of standard layers that are cheaper on a CPU. They are used while a graph is traced.

Each gives the same values and derivatives as the torch function that it stands in for, checks
its own conditions, and hands any other call back to torch.
"""

from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F

from metalearn.core.kernels import exact_kernels
from metalearn.execution.cpu.convolution import convolving_as
from metalearn.execution.cpu.normalization import batch_norm, relu
from metalearn.execution.cpu.pooling import max_pool2d


def cpu_rewrites() -> AbstractContextManager[None]:
    convolutions = {native: convolving_as(native) for native in (F.conv1d, F.conv2d, F.conv3d)}
    return exact_kernels(
        {
            **convolutions,
            F.batch_norm: batch_norm,
            F.relu: relu,
            torch.relu: relu,
            F.max_pool2d: max_pool2d,
        }
    )
