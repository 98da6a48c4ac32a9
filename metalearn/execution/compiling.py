"""Compiling a graph, and keeping the result on disk between runs."""

import functools
import hashlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.fx import GraphModule

from metalearn.core.errors import first_line
from metalearn.core.files import cache_folder, is_intact, write_cache
from metalearn.execution import torch_internals
from metalearn.execution.torch_internals import Program

log = logging.getLogger(__name__)


def missing_compiler() -> str | None:
    """Why nothing can be compiled here, if that is so."""
    try:
        torch_internals.compiler_version()
    except (RuntimeError, OSError):
        return "there is no C++ compiler; install g++ or clang++, or name one in CXX"
    return None


def compiled(
    description: str, build: Callable[[], GraphModule], inputs: Sequence[Tensor]
) -> Program:
    path = cache_folder() / "compiled" / f"{_fingerprint(description, inputs)}.bin"
    if is_intact(path):
        try:
            return torch_internals.load_compiled(path, inputs[0].device)
        except Exception as error:  # torch raises every kind, and compiling again fixes each
            log.warning("Compiling again, since %s cannot be loaded (%s).", path, first_line(error))
    _announce(path.parent)
    program = torch_internals.compile_graph(build(), inputs)
    try:
        with write_cache(path) as scratch:
            torch_internals.save_compiled(program, scratch)
    except (OSError, RuntimeError) as error:
        log.warning("The compiled code is not cached (%s).", first_line(error))
    return program


@functools.cache  # once, however many stages there are
def _announce(folder: Path) -> None:
    log.info("Compiling. This can take a minute or two; later runs find the result in %s", folder)


def _fingerprint(description: str, inputs: Sequence[Tensor]) -> str:
    """A hash of all that the compiled code depends on. The values of tensors are not part of it."""
    facts = [
        description,
        [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))],
        [(tensor.shape, tensor.stride(), tensor.dtype, tensor.device) for tensor in inputs],
        torch.__version__,
        torch.get_default_dtype(),
        torch_internals.compiler_version(),
        torch_internals.machine_description(inputs[0].device),
    ]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
