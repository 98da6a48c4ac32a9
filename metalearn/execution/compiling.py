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
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from metalearn.core.errors import ExecutionError
from metalearn.core.files import cache_folder
from metalearn.execution import torch_internals
from metalearn.execution.compile_worker import Job, is_compiled, is_portable
from metalearn.execution.cpu.native.building import compiler_description
from metalearn.execution.cpu.native.runtime import load_library
from metalearn.execution.graph.program import Build
from metalearn.execution.torch_internals import Program

log = logging.getLogger(__name__)


class Libraries:
    """Finds each stage's compiled code. A stage that has none runs uncompiled, and is noted."""

    def __init__(self) -> None:
        self._missing: list[Job] = []

    def load(self, description: str, build: Build, inputs: Sequence[Tensor]) -> Program:
        path = _path_for(description, inputs)
        if is_compiled(path):
            return load_library(torch_internals.library_files(path)[0])
        module = build()
        if not is_portable(module.graph, inputs):
            return torch_internals.compile_here(module, inputs)
        self._missing.append(Job.of(module.graph, inputs, path))
        return module.forward

    def prepare(self, description: str, build: Build, inputs: Sequence[Tensor]) -> Program:
        """The uncompiled stage, whatever the cache holds, since that must not change a run."""
        module, path = build(), _path_for(description, inputs)
        if is_portable(module.graph, inputs) and not is_compiled(path):
            self._missing.append(Job.of(module.graph, inputs, path))
        return module.forward

    def start_compiling(self) -> None:
        """Have the noted stages compiled, and do not wait."""
        if self._missing:
            _start_worker(self._missing, subprocess.DEVNULL)
            self._missing = []

    def compile_missing(self) -> bool:
        """Wait until the noted stages are compiled. Returns whether there were any."""
        jobs, self._missing = self._missing, []
        if not jobs:
            return False
        log.info("Compiling, for a minute or so. Later runs find the result in %s", cache_folder())
        worker = _start_worker(jobs, subprocess.PIPE)
        try:
            lines = worker.communicate()[1].decode(errors="replace").splitlines()
        finally:
            _stop(worker)
        if not all(is_compiled(job.path) for job in jobs):
            raise ExecutionError(f"the compiler failed: {(lines or [worker.returncode])[-1]}")
        return True


def _start_worker(jobs: Sequence[Job], errors: int) -> subprocess.Popen:
    """It waits for a job that another process is doing, and ends with this one at the latest."""
    with tempfile.TemporaryFile() as file:
        pickle.dump(jobs, file)
        file.seek(0)
        worker = subprocess.Popen(
            [sys.executable, "-P", "-m", Job.__module__],
            stdin=file,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,  # Ctrl-C asks a run to save and stop, and must not fail it
        )
    atexit.register(_stop, worker)
    return worker


def _stop(worker: subprocess.Popen) -> None:
    if worker.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGTERM)
        worker.wait()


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


def _path_for(description: str, inputs: Sequence[Tensor]) -> Path:
    """Its name is a hash of all that the compiled code depends on, which no tensor's values are."""
    # The stride of an axis of length 1 means nothing, and compiled code does not keep it.
    layouts = [
        [(n, step) for n, step in zip(t.shape, t.stride(), strict=True) if n > 1] for t in inputs
    ]
    facts = (
        description,
        layouts,
        [(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs],
        torch.__version__,
        torch.backends.cpu.get_cpu_capability(),
        torch_internals.Settings.current(),
    )
    digest = hashlib.sha256(repr(facts).encode() + _source() + compiler_description())
    return _folder(cache_folder()) / digest.hexdigest()[:32]
