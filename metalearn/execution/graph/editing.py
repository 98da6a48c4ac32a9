"""Small tools for reading and rewriting graphs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.node import Argument

from metalearn.core.modes import Operator
from metalearn.execution.torch_internals import BOUNDARY

aten = torch.ops.aten


class Kind(NamedTuple):
    """What a graph knows of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: Tensor) -> "Kind":
        return Kind(tuple(tensor.shape), tensor.dtype, tensor.device)


def shape_of(node: Node) -> tuple[int, ...]:
    return node.meta["kind"].shape


def kind_of(argument: Argument) -> Kind | None:
    """``None`` for anything but a tensor."""
    return argument.meta.get("kind") if isinstance(argument, Node) else None


def first_input(node: Node) -> Node:
    """The tensor that an operator such as a view acts on."""
    return node.all_input_nodes[0]


def inputs_of(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="placeholder")


def outputs_of(graph: Graph) -> list[Node]:
    outputs: list[Node] = []
    map_arg(graph.output_node().args, outputs.append)
    return outputs


def is_view(node: Node) -> bool:
    return isinstance(node.target, Operator) and node.target.is_view and kind_of(node) is not None


def emit(graph: Graph, target: Operator, *args: Argument) -> Node:
    """Add a call at the graph's insertion point: one of those below, or an elementwise one.

    Torch could work out the shape on its meta device, but first imports for a second.
    """
    node = graph.call_function(target, args)
    kind = first_input(node).meta["kind"]
    match target, *args:
        case aten.mm.default, _, Node() as right:
            kind = kind._replace(shape=(kind.shape[0], shape_of(right)[1]))
        case aten.cat.default, [*matrices]:
            rows = sum(shape_of(each)[0] for each in matrices if isinstance(each, Node))
            kind = kind._replace(shape=(rows, kind.shape[1]))
        case aten.permute.default, _, [1, 0]:
            kind = kind._replace(shape=kind.shape[::-1])
        case aten.select.int, _, 0, _:
            kind = kind._replace(shape=kind.shape[1:])
    node.meta["kind"] = kind
    return node


def remove_dead(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and node.target is not BOUNDARY:
            graph.erase_node(node)


def interpret(graph: Graph, *inputs: Tensor) -> list[Tensor]:
    """Run a graph once, which is quicker than generating code for it."""
    values = dict(zip(inputs_of(graph), inputs, strict=True))
    uses_left = {node: len(node.users) for node in graph.nodes}
    for node in graph.nodes:
        if node.op == "call_function":
            values[node] = call(node, values)
            for source in node.all_input_nodes:
                uses_left[source] -= 1
                if not uses_left[source]:
                    del values[source]
    return [values[node] for node in outputs_of(graph)]


def call(node: Node, values: Mapping[Node, Argument | Sequence[Tensor]]) -> Any:
    """Run one node on the values of its inputs. The operator decides the form of the result."""
    assert callable(node.target)
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)
