"""Small tools for reading and rewriting graphs."""

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from metalearn.execution.torch_internals import BOUNDARY

aten = torch.ops.aten


class Kind(NamedTuple):
    """What a graph knows of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> "Kind":
        return Kind(tuple(tensor.shape), tensor.dtype, tensor.device)


def shape_of(node: Any) -> tuple[int, ...]:
    return node.meta["kind"].shape


def kind_of(node: Any) -> Kind | None:
    """``None`` for anything but a tensor."""
    return node.meta.get("kind") if isinstance(node, Node) else None


def outputs_of(graph: Graph) -> list[Node]:
    outputs: Any = graph.output_node().args[0]
    return list(outputs)


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) and kind_of(node) is not None


def emit(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Add a call at the graph's insertion point, and work out its shape."""

    def stand_in(node: Node) -> torch.Tensor:
        return torch.empty(shape_of(node), dtype=node.meta["kind"].dtype, device="meta")

    node = graph.call_function(target, args, kwargs)
    result = target(*map_arg(args, stand_in), **kwargs)
    node.meta["kind"] = Kind.of(result)._replace(device=node.all_input_nodes[0].meta["kind"].device)
    return node


def remove_dead(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and node.target is not BOUNDARY:
            graph.erase_node(node)


def interpret(graph: Graph, *inputs: torch.Tensor) -> list[torch.Tensor]:
    """Run a graph once, which is quicker than generating code for it."""
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    uses_left = {node: len(node.users) for node in graph.nodes}
    for node in graph.nodes:
        if node.op == "call_function":
            values[node] = call(node, values)
            for source in node.all_input_nodes:
                uses_left[source] -= 1
                if not uses_left[source]:
                    del values[source]
    return [values[node] for node in outputs_of(graph)]


def call(node: Node, values: dict[Node, Any]) -> Any:
    target: Any = node.target
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return target(*args, **kwargs)
