"""Small tools for reading and rewriting graphs."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from metalearn.execution.internals import BOUNDARY

aten = torch.ops.aten


def shape_of(node: Any) -> tuple[int, ...]:
    return tuple(node.meta["val"].shape)


def kind_of(node: Any) -> tuple[Any, ...] | None:
    """The shape and dtype of a tensor; ``None`` for anything else."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return (tuple(value.shape), value.dtype) if isinstance(value, torch.Tensor) else None


def outputs_of(graph: Graph) -> list[Node]:
    outputs: Any = graph.output_node().args[0]
    return list(outputs)


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) and kind_of(node) is not None


def is_part_of_tuple(node: Node) -> bool:
    return node.target is operator.getitem


def emit(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Add a call at the graph's insertion point, and work out its shape."""

    def stand_in(node: Node) -> torch.Tensor:
        return torch.empty(shape_of(node), dtype=node.meta["val"].dtype, device="meta")

    node = graph.call_function(target, args, kwargs)
    node.meta["val"] = target(*torch.fx.map_arg(args, stand_in), **kwargs)
    return node


def remove_dead(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and node.target is not BOUNDARY:
            graph.erase_node(node)
