"""Compiling graphs to shared libraries, in another process, and finding them in the cache.

A library loads in milliseconds, so a run whose code is cached never imports torch's compiler.
"""

import atexit
import functools
import hashlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor
from torch.fx import GraphModule

from metalearn.core.errors import ExecutionError
from metalearn.core.files import cache_folder, is_intact
from metalearn.execution import torch_internals
from metalearn.execution.compile_worker import Job, is_portable
from metalearn.execution.torch_internals import Program

log = logging.getLogger(__name__)


class Libraries:
    """Finds each stage's compiled code. A stage that has none runs uncompiled, and is noted.

    Attributes:
        missing: The jobs that would compile those stages.
    """

    def __init__(self) -> None:
        self.missing: list[Job] = []

    def __call__(
        self, description: str, build: Callable[[], GraphModule], inputs: Sequence[Tensor]
    ) -> Program:
        path = _folder(cache_folder()) / _fingerprint(description, inputs)
        if all(map(is_intact, torch_internals.library_files(path))):
            return torch_internals.load_library(path)
        module = build()
        if not is_portable(module.graph, inputs):
            return torch_internals.compile_here(module, inputs)
        self.missing.append(Job.of(module.graph, inputs, path))
        return module.forward


def start_compiling(jobs: Sequence[Job], errors: int = subprocess.DEVNULL) -> subprocess.Popen:
    """Start a process that does the jobs. It ends with this one at the latest."""
    with tempfile.TemporaryFile() as file:
        pickle.dump(jobs, file)
        file.seek(0)
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", Job.__module__],
            stdin=file,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C asks a run to save and stop, and must not fail it
        )
    atexit.register(_stop, worker)
    return worker


def compile_now(jobs: Sequence[Job]) -> None:
    """A job that another process is doing is waited for, and not done twice."""
    log.info("Compiling, for a minute or two. Later runs find the result in %s", cache_folder())
    worker = start_compiling(jobs, subprocess.PIPE)
    try:
        lines = worker.communicate()[1].decode(errors="replace").splitlines()
    finally:
        _stop(worker)
    if worker.returncode:
        raise ExecutionError(f"the compiler failed: {lines[-1] if lines else worker.returncode}")


def _stop(worker: subprocess.Popen) -> None:
    if worker.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGTERM)
        worker.wait()


@functools.cache
def compiler_description() -> bytes:
    """The compiler's macros, which give its version and this processor's instructions."""
    command = [os.environ.get("CXX") or "g++", "-march=native", "-dM", "-E", "-xc++", os.devnull]
    try:
        return subprocess.run(command, check=True, capture_output=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise ExecutionError(
            "there is no C++ compiler; install g++ or clang++, or name one in CXX"
        ) from error


@functools.cache
def _folder(cache: Path) -> Path:
    with suppress(OSError):
        (cache / "compiled").mkdir(parents=True, exist_ok=True)
    if os.access(cache / "compiled", os.W_OK):
        return cache.absolute() / "compiled"
    log.warning("The compiled code is not kept, since %s cannot be written.", cache)
    atexit.register((scratch := tempfile.TemporaryDirectory()).cleanup)
    return Path(scratch.name)


@functools.cache
def _source() -> bytes:
    """A description is of one task's graph. This package's code turns that into a batched one."""
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))


def _fingerprint(description: str, inputs: Sequence[Tensor]) -> str:
    """A hash of all that the compiled code depends on. The values of tensors are not part of it."""
    # The stride of an axis of length 1 means nothing, and compiled code does not keep it.
    layouts = [[(n, step) for n, step in zip(t.shape, t.stride(), strict=True) if n > 1] for t in inputs]
    facts = (
        description,
        layouts,
        [(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs],
        torch.__version__,
        torch.backends.cpu.get_cpu_capability(),
        torch_internals.Settings.current(),
    )
    return hashlib.sha256(repr(facts).encode() + _source() + compiler_description()).hexdigest()[:32]
