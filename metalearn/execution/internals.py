"""The private and experimental parts of torch that execution needs, in one place.

The heavy ones are imported where they are used, since the loop needs none of them.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Program = Callable[..., Sequence[Tensor]]

torch.library.define("metalearn::boundary", "() -> Tensor")
torch.library.impl("metalearn::boundary", "default", lambda: torch.empty(0))
#: An operator that does nothing but show in a trace.
BOUNDARY = torch.ops.metalearn.boundary.default
#: ``(rows, index, starts)`` to a tuple whose first entry has one sum of rows for each start.
SUM_ROWS = torch.ops.aten._embedding_bag_forward_only.default

_COMPILER_SETTINGS = {"layout_optimization": False}  # the graphs come laid out


class _Watcher(TorchDispatchMode):
    def __init__(self, watch: Callable[[Any, Any, Any], None]) -> None:
        super().__init__()
        self.watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.watch(func, args, result)
        return result


def watching_operators(watch: Callable[[Any, Any, Any], None]) -> Any:
    """A context that calls ``watch(operator, args, result)`` after each low-level operator."""
    return _Watcher(watch)


def trace(function: Program, inputs: Sequence[Tensor]) -> GraphModule:
    """Run ``function`` and record its low-level operators, autograd's included."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(lambda *tensors: function(*tensors))(*inputs)


def trace_shapes(function: Program, inputs: Sequence[Tensor]) -> GraphModule:
    """``trace`` without the arithmetic, for a function that reads no values."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(lambda *tensors: function(*tensors), tracing_mode="fake")(*inputs)


def untraced() -> Any:
    """A context whose tensors enter a trace as constants."""
    return _disable_current_modes()


def writes_in_place(operator: Any) -> bool:
    return hasattr(operator, "_schema") and operator._schema.is_mutable


@functools.cache
def compiler_version() -> str:
    """Raises ``RuntimeError`` if there is no working C++ compiler."""
    from torch._inductor import cpp_builder

    return str(cpp_builder.get_compiler_version_info(cpp_builder.get_cpp_compiler()))


def compile_graph(graph: GraphModule, inputs: Sequence[Tensor]) -> Any:
    from torch._inductor import standalone_compile

    return standalone_compile(
        graph,
        list(inputs),
        dynamic_shapes="from_example_inputs",
        options={"config_patches": _COMPILER_SETTINGS},
    )


def save_compiled(program: Any, path: Path) -> None:
    program.save(path=str(path), format="binary")


def load_compiled(path: Path) -> Any:
    from torch._inductor import CompiledArtifact

    return CompiledArtifact.load(path=str(path), format="binary")


def machine_description(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} {torch.version.cuda}"
    return f"{torch.backends.cpu.get_cpu_capability()} {torch.get_num_threads()} threads"
