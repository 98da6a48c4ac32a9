"""Removing from a pure graph what has no effect on its values."""

from torch.fx import Graph, Node

from metalearn.execution.graph.editing import (
    aten,
    emit,
    first_input,
    kind_of,
    remove_dead,
    shape_of,
)
from metalearn.execution.torch_internals import BOUNDARY

_RESHAPES = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.reshape.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)
_SAME_IF_SAME_KIND = (
    aten.alias.default,
    aten.clone.default,
    aten.reshape.default,
    aten.expand.default,
    aten.slice.Tensor,
    aten.slice_backward.default,
)
#: The forms on the right take no tensor, which then need not be kept or even computed.
_FACTORIES = {
    aten.zeros_like.default: aten.zeros.default,
    aten.new_zeros.default: aten.zeros.default,
    aten.ones_like.default: aten.ones.default,
    aten.new_empty.default: aten.empty.memory_format,
}


def simplify(graph: Graph) -> None:
    """Remove copies, zeros and repeated calls. Afterwards no operator depends on strides."""
    remove_dead(graph)
    _spell_out_factors(graph)
    zeros: set[Node] = set()
    seen: dict[str, Node] = {}
    for node in list(graph.nodes):
        if node.target is BOUNDARY:
            # Steps share no results, so that equal steps stay equal and are compiled once.
            seen.clear()
        elif node.op == "call_function":
            _normalize(node)
            if _is_zero(node, zeros):
                zeros.add(node)
            call = repr((node.target, node.args, node.kwargs))
            same = _equal_operand(node, zeros) or seen.setdefault(call, node)
            if same is not node:
                node.replace_all_uses_with(same)
    remove_dead(graph)


def _spell_out_factors(graph: Graph) -> None:
    """Write ``a + alpha * b`` as two operators, which is the form that the other passes know."""
    for node in graph.nodes:
        if node.target in (aten.add.Tensor, aten.sub.Tensor) and "alpha" in node.kwargs:
            first, second = node.args
            if kind_of(second) == kind_of(node):
                with graph.inserting_before(node):
                    second = emit(graph, aten.mul.Tensor, second, node.kwargs["alpha"])
                node.args, node.kwargs = (first, second), {}


def _normalize(node: Node) -> None:
    """Spell each reshape, transpose and product one way, and join views that follow each other."""
    if node.target in _RESHAPES:
        source = first_input(node)
        source = first_input(source) if source.target is aten.reshape.default else source
        node.target, node.args = aten.reshape.default, (source, list(shape_of(node)))
    elif (order := _permutation(node)) is not None:
        source = first_input(node)
        if source.target is aten.permute.default and (earlier := _permutation(source)) is not None:
            source, order = first_input(source), [earlier[axis] for axis in order]
        node.target, node.args = aten.permute.default, (source, order)
    elif node.target in _FACTORIES:
        shape, dtype, device = node.meta["kind"]
        node.target, node.args = _FACTORIES[node.target], (list(shape),)
        node.kwargs = {"dtype": dtype, "device": device}
    elif node.target is aten.mul.Scalar:
        node.target = aten.mul.Tensor


def _permutation(node: Node) -> list[int] | None:
    """The new order of the axes, if the node is any kind of transpose."""
    match node.target, *node.args[1:]:
        case aten.permute.default, [*axes]:
            return [axis % len(axes) for axis in axes if isinstance(axis, int)]
        case aten.transpose.int, int(first), int(second):
            pass
        case (aten.t.default,):
            first, second = 0, -1
        case _:
            return None
    if order := list(range(len(shape_of(node)))):
        order[first], order[second] = order[second], order[first]
    return order


def _is_zero(node: Node, zeros: set[Node]) -> bool:
    keeps_zero = (aten.mul.Tensor, aten.reshape.default, aten.permute.default, aten.neg.default)
    is_derived = node.target in keeps_zero and not zeros.isdisjoint(node.all_input_nodes)
    return node.target is aten.zeros.default or is_derived


def _equal_operand(node: Node, zeros: set[Node]) -> Node | None:
    """The operand that already holds the node's value, if there is one."""
    args, same = node.args, None
    if node.target in _SAME_IF_SAME_KIND:
        same = args[0]
    elif node.target is aten.copy.default:
        same = args[1]
    elif (order := _permutation(node)) is not None:
        same = args[0] if order == sorted(order) else None
    elif node.target is aten.add.Tensor and not node.kwargs:
        same = args[0] if args[1] in zeros else args[1] if args[0] in zeros else None
    return same if isinstance(same, Node) and kind_of(same) == kind_of(node) else None
