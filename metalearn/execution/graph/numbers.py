"""Making a graph's numbers one of its inputs, so that other settings reuse its compiled code."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from metalearn.execution.graph.editing import Kind, aten, emit, kind_of

_PACKETS = (aten.mul, aten.div, aten.add, aten.sub, aten.clamp, aten.ge, aten.gt, aten.le, aten.lt)
#: For each operator that takes numbers after its first argument, its form for tensors.
_TENSOR_FORMS = {
    getattr(packet, form): packet.Tensor
    for packet in _PACKETS
    for form in ("Tensor", "default" if packet is aten.clamp else "Scalar")
}


def lift_numbers(graph: Graph) -> list[Tensor]:
    """Add a last input for each floating-point type, and return the values for those."""
    uses: dict[tuple[torch.dtype, torch.device], list[tuple[Node, int]]] = {}
    for node in graph.nodes:
        kind = kind_of(node.args[0]) if node.target in _TENSOR_FORMS and not node.kwargs else None
        if kind is not None and kind.dtype in (torch.float32, torch.float64):
            for place, value in enumerate(node.args):
                if type(value) in (int, float):
                    uses.setdefault((kind.dtype, kind.device), []).append((node, place))
    tables = []
    for number, ((dtype, device), places) in enumerate(uses.items()):
        values: list[Any] = list(dict.fromkeys(node.args[place] for node, place in places))
        with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
            table = graph.placeholder(f"numbers_{number}")
        table.meta["kind"] = Kind((len(values),), dtype, device)
        for node, place in places:
            with graph.inserting_before(node):
                entry = emit(graph, aten.select.int, table, 0, values.index(node.args[place]))
            node.update_arg(place, entry)
        for node, _ in places:
            node.target = _TENSOR_FORMS[node.target]
        tables.append(torch.tensor(values, dtype=dtype, device=device))
    return tables
