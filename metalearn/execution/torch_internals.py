"""The private and experimental parts of torch that execution needs, in one place.

The heavy ones are imported where they are used, since the loop needs none of them.
"""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils.weak import WeakIdKeyDictionary

from metalearn.core.modes import Operator, SharedSwitch, attributes_set

if TYPE_CHECKING:
    from torch._inductor import CompiledArtifact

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


#: A CUDA build of torch logs that there is no GPU when it first looks for C++ headers.
_WITHOUT_CUDA_NOTICE = SharedSwitch(
    lambda: attributes_set((logging.getLogger("torch.utils.cpp_extension"), "disabled", True))
)


def writes_in_place(target: object) -> bool:
    return isinstance(target, Operator) and target._schema.is_mutable


@functools.cache
def compiler_version() -> str:
    """Raises ``RuntimeError`` if there is no working C++ compiler."""
    from torch._inductor import cpp_builder

    return str(cpp_builder.get_compiler_version_info(cpp_builder.get_cpp_compiler()))


def _compiler_settings(device: torch.device) -> dict[str, object]:
    settings: dict[str, object] = {"layout_optimization": False}
    if device.type == "cpu":
        # One C++ file for all kernels builds in half the time of one for each. The code that
        # calls them does no arithmetic, and optimising it would take longer than the kernels.
        settings |= {"cpp_wrapper": True, "cpp_wrapper_build_separate": True}
        settings["aot_inductor.compile_wrapper_opt_level"] = "O0"
        settings["cpp.min_chunk_size"] = 16384  # a smaller loop is not worth a second thread
    return settings


def compile_graph(graph: GraphModule, inputs: Sequence[Tensor]) -> "CompiledArtifact":
    from torch._inductor import standalone_compile

    with _WITHOUT_CUDA_NOTICE:
        return standalone_compile(
            graph,
            list(inputs),
            dynamic_shapes="from_example_inputs",
            options={"config_patches": _compiler_settings(inputs[0].device)},
        )


def save_compiled(program: "CompiledArtifact", path: Path) -> None:
    program.save(path=str(path), format="binary")


def load_compiled(path: Path, device: torch.device) -> Program:
    from torch._inductor import CompiledArtifact, config

    # With other settings, torch would not find the library that it built, and would build it again.
    with _WITHOUT_CUDA_NOTICE, config.patch(_compiler_settings(device)):
        return CompiledArtifact.load(path=str(path), format="binary")


def machine_description(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} {torch.version.cuda}"
    return f"{torch.backends.cpu.get_cpu_capability()} {torch.get_num_threads()} threads"
