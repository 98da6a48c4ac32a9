"""Compiling the package's C++ files for this processor, and keeping the results on disk."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch

from metalearn.core.errors import ExecutionError, first_line
from metalearn.core.files import cache_folder, is_intact, made_once, write_cache

log = logging.getLogger(__name__)

_FOLDER = Path(__file__).parent
_SOURCES = ("convolution.cpp", "pooling.cpp")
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
        self._library, self.lanes = ctypes.CDLL(str(path)), lanes

    def call(self, function: str, *fields: int) -> None:
        """``fields`` are the addresses and sizes that make up the function's ``Job``."""
        getattr(self._library, function)((ctypes.c_int64 * len(fields))(*fields))


def _compiler() -> str:
    return os.environ.get("CXX") or "g++"


@functools.cache
def compiler_description() -> bytes:
    """The compiler's macros, which give its version and this processor's instructions."""
    command = [_compiler(), "-march=native", "-dM", "-E", "-xc++", os.devnull]
    try:
        return subprocess.run(command, check=True, capture_output=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise ExecutionError(
            "there is no C++ compiler; install g++, or name another in CXX"
        ) from error


def built(names: Sequence[str], flags: Sequence[str], folder: Path) -> Path:
    """A shared library of these source files, which is built unless ``folder`` has it."""
    sources = [_FOLDER / name for name in names]
    contents = [source.read_bytes() for source in (*sources, _FOLDER / "tiles.h")]
    facts = repr((compiler_description(), flags, platform.libc_ver(), torch.__version__, contents))
    path = folder / f"{hashlib.sha256(facts.encode()).hexdigest()[:32]}.so"
    with made_once(path):
        if not is_intact(path):
            with write_cache(path) as scratch:
                command = [_compiler(), "-shared", "-fPIC", *map(str, sources), *flags]
                subprocess.run([*command, "-o", scratch], check=True, capture_output=True)
    return path


def has_kernel(dtype: torch.dtype, device: torch.device) -> bool:
    """If not, torch's own kernels must serve."""
    if device.type != "cpu" or dtype not in _SCALARS or os.environ.get("METALEARN_NATIVE") == "0":
        return False
    return _kernel_or_none(dtype) is not None


def built_kernel(dtype: torch.dtype) -> Kernel:
    kernel = _kernel_or_none(dtype)
    assert kernel is not None  # has_kernel was asked before the operator entered a graph
    return kernel


@functools.cache
def _kernel_or_none(dtype: torch.dtype) -> Kernel | None:
    capability = torch.backends.cpu.get_cpu_capability()
    if capability not in _TARGETS or platform.system() != "Linux":
        return None
    size, instructions = _TARGETS[capability]
    flags = ["-std=c++17", "-O2", "-ffp-contract=fast", "-fopenmp", *instructions]
    flags += [f"-DSCALAR={_SCALARS[dtype]}", f"-DVECTOR_BYTES={size}"]
    try:
        return Kernel(built(_SOURCES, flags, cache_folder() / "compiled"), size // dtype.itemsize)
    except (OSError, subprocess.CalledProcessError, ExecutionError) as error:
        log.info(
            "Using torch's slower convolutions, since the C++ kernel is unavailable (%s). It needs "
            "g++, or another compiler with OpenMP named in CXX.",
            first_line(error),
        )
        return None
