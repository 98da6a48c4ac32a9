"""Compiling ``kernel.cpp`` for this processor, and keeping the result on disk."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import subprocess
from pathlib import Path

import torch

from metalearn.core.errors import first_line
from metalearn.core.files import cache_folder, is_intact, write_cache

log = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_name("kernel.cpp")
_SCALARS = {torch.float32: "float", torch.float64: "double"}
#: For each of torch's CPU capabilities, the bytes in a vector and the flags that allow it.
_TARGETS = {
    "AVX2": (32, ["-mavx2", "-mfma"]),
    "AVX512": (64, ["-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mfma"]),
}


class Kernel:
    """The compiled functions for one floating-point type.

    Attributes:
        lanes: The values in a vector. A result's width must be a multiple of it.
    """

    def __init__(self, path: Path, lanes: int) -> None:
        library = ctypes.CDLL(str(path))
        self.multiply, self.correlate, self.lanes = library.multiply, library.correlate, lanes


def kernel_for(dtype: torch.dtype, device: torch.device) -> Kernel | None:
    """``None`` where torch's own kernels must serve."""
    if device.type != "cpu" or dtype not in _SCALARS or os.environ.get("METALEARN_NATIVE") == "0":
        return None
    return built_kernel(dtype, torch.backends.cpu.get_cpu_capability())


@functools.cache
def built_kernel(dtype: torch.dtype, capability: str) -> Kernel | None:
    if capability not in _TARGETS or platform.system() != "Linux":
        return None
    size, flags = _TARGETS[capability]
    command = [os.environ.get("CXX") or "g++", "-std=c++17", "-O2", "-ffp-contract=fast", *flags]
    command += ["-shared", "-fPIC", "-fopenmp", f"-DSCALAR={_SCALARS[dtype]}"]
    command += [f"-DVECTOR_BYTES={size}"]
    facts = repr((command, platform.libc_ver(), _SOURCE.read_bytes())).encode()
    path = cache_folder() / "compiled" / f"{hashlib.sha256(facts).hexdigest()[:32]}.so"
    try:
        if not is_intact(path):
            with write_cache(path) as scratch:
                subprocess.run([*command, _SOURCE, "-o", scratch], check=True, capture_output=True)
        return Kernel(path, size // dtype.itemsize)
    except (OSError, subprocess.CalledProcessError) as error:
        log.info(
            "Using torch's slower convolutions, since the C++ kernel is unavailable (%s). It needs "
            "g++, or another compiler with OpenMP named in CXX.",
            first_line(error),
        )
        return None
