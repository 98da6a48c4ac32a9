"""The private and experimental parts of torch that execution needs, in one place.

The heavy ones are imported where they are used, since the loop needs none of them.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from metalearn.core.modes import Operator, SharedSwitch, attributes_set

Program = Callable[..., Sequence[Tensor]]
WeakTensorTable = WeakIdKeyDictionary

torch.library.define("metalearn::boundary", "() -> Tensor")
torch.library.impl("metalearn::boundary", "default", lambda: torch.empty(0))
#: An operator that does nothing but show in a trace.
BOUNDARY = torch.ops.metalearn.boundary.default
#: ``(rows, index, starts)`` to a tuple whose first entry has one sum of rows for each start.
SUM_ROWS = torch.ops.aten._embedding_bag_forward_only.default


@contextmanager
def _libraries_told_of_tracing() -> Iterator[None]:
    """Transformers and ``torch.distributions`` then skip their branches on a tensor's values."""
    compiling = getattr(torch.compiler, "_compile_session_context", None)
    flag = torch.compiler, "_is_compiling_flag", True  # torch 2.11 has only this flag
    with (
        attributes_set((torch.distributions.Distribution, "_validate_args", False)),
        compiling() if compiling else attributes_set(flag),
    ):
        yield


LIBRARIES_TOLD_OF_TRACING = SharedSwitch(_libraries_told_of_tracing)


def writes_in_place(target: object) -> bool:
    return isinstance(target, Operator) and target._schema.is_mutable


class Settings(NamedTuple):
    """Torch's global settings that compiled code depends on."""

    threads: int
    default_dtype: torch.dtype
    is_deterministic: bool

    @staticmethod
    def current() -> "Settings":
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return Settings(torch.get_num_threads(), torch.get_default_dtype(), is_deterministic)


#: The graph has chosen its layouts already.
_OPTIONS = {"layout_optimization": False}


def compile_here(module: GraphModule, inputs: Sequence[Tensor]) -> Program:
    """Torch keeps the result in its own cache."""
    import torch._inductor

    return torch._inductor.compile(module, list(inputs), _OPTIONS)


def library_files(stem: Path) -> tuple[Path, Path]:
    """The shared library, and its list of the operators that it calls through torch."""
    return stem.with_suffix(".so"), stem.with_suffix(".json")


def compile_library(
    module: GraphModule, inputs: Sequence[Tensor], settings: Settings
) -> tuple[bytes, bytes]:
    """The contents of the ``library_files``. It changes settings, so it is only for the worker."""
    from torch._inductor import aot_compile, cpu_vec_isa, list_options

    torch.set_default_dtype(settings.default_dtype)
    torch.use_deterministic_algorithms(settings.is_deterministic, warn_only=True)
    # Trying out each instruction set takes half a minute. With -march=native none is needed.
    cpu_vec_isa.VecISA.check_build = lambda *_, **__: False  # type: ignore[method-assign]
    with tempfile.TemporaryDirectory() as folder:
        library, _ = library_files(Path(folder, "graph"))
        options = _OPTIONS | {
            "cpp.vec_isa_ok": True,
            "cpp.threads": settings.threads,
            "cpp.min_chunk_size": 16384,  # a smaller loop is not worth a second thread
            "pattern_matcher": False,  # its patterns are for inference, and slow to set up
            "aot_inductor.output_path": str(library),
            "aot_inductor.enable_line_tables": False,
            # The code that calls the kernels does no arithmetic, and is slow to optimise.
            "aot_inductor.compile_wrapper_opt_level": "O0",
        }
        known = {name: options[name] for name in options.keys() & list_options()}
        aot_compile(module, tuple(inputs), options=known)
        sources = (path.read_bytes() for path in Path(folder).glob("*.cpp"))
        if settings.threads > 1 and any(b"atomic_add" in source for source in sources):
            # Threads would add in no fixed order, and a run would not repeat bit for bit.
            return compile_library(module, inputs, settings._replace(threads=1))
        lists = [path for path in Path(folder).glob("*.json") if "metadata" not in path.name]
        return library.read_bytes(), lists[0].read_bytes() if lists else b'{"nodes": []}'
