"""Refusing what a graph would record wrongly."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from metalearn.core.errors import ExecutionError
from metalearn.core.trees import tensors_in
from metalearn.execution.cpu.fusion_tags import may_be_bypassed
from metalearn.execution.graph.editing import aten


class RefuseReads(TorchFunctionMode):
    """These take values out of a tensor where the tracer cannot see it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("numpy", "tolist", "__array__", "item", "__bool__", "__float__", "__int__"):
            raise ExecutionError(f"the code takes a tensor's value into Python, with {name}()")
        if name == "one_hot":
            return _one_hot(*args, **(kwargs or {}))
        is_data = getattr(getattr(func, "__self__", None), "__name__", "") == "data"
        watched = args[:1] if is_data or name in ("register_hook", "retain_grad") else ()
        if any(map(may_be_bypassed, tensors_in(args[1:2] if name == "grad" else watched))):
            raise ExecutionError(
                "the code takes the gradient or the .data of a layer's output, which the next "
                "layer may be fused with; take that output with ml.nn.capture"
            )
        return func(*args, **(kwargs or {}))


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own reads the labels, to check their range."""
    if num_classes < 0:
        raise ExecutionError("one_hot counts the classes from the labels; pass it task.ways")
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


def require_static(node: Node) -> None:
    tags = getattr(node.target, "tags", ())
    if node.target is aten.as_strided.default:
        raise ExecutionError("as_strided depends on how a tensor is laid out in memory")
    if torch.Tag.nondeterministic_seeded in tags:
        raise ExecutionError(f"{node.target} draws from a generator, not from the task's key")
    if node.target is aten.index.Tensor:
        indices: Any = node.args[1]
        if not any(index and index.meta["kind"].dtype == torch.bool for index in indices):
            return
    if torch.Tag.dynamic_output_shape in tags:
        raise ExecutionError(f"the shape of {node.target}'s result depends on the task's values")
