"""Removing from a pure graph what has no effect on its values."""

from typing import Any

import torch
from torch.fx import Graph, Node

from metalearn.execution.graph.editing import aten, emit, kind_of, remove_dead, shape_of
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
_MANY_ROWS, _BLOCK_VALUES, _FEWEST_BLOCK_ROWS = 4096, 2**14, 8
_ZEROS = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)


def simplify(graph: Graph) -> None:
    """Afterwards no operator depends on strides, so any tensor may be laid out anew."""
    remove_dead(graph)
    _spell_out_factors(graph)
    zeros: set[Node] = set()
    seen: dict[str, Node] = {}
    for node in list(graph.nodes):
        if node.target is BOUNDARY:
            # Steps stay apart: they are compiled apart, and may repeat one another on purpose.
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
    _lay_out_kernels(graph)
    _sum_in_blocks(graph)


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
    source: Any = node.args[0] if node.args else None
    if node.target in _RESHAPES:
        source = source.args[0] if source.target is aten.reshape.default else source
        node.target, node.args = aten.reshape.default, (source, list(shape_of(node)))
    elif (order := _permutation(node)) is not None:
        if source.target is aten.permute.default:
            source, order = source.args[0], [source.args[1][axis] for axis in order]
        node.target, node.args = aten.permute.default, (source, order)
    elif node.target in (aten.zeros_like.default, aten.ones_like.default, aten.new_zeros.default):
        # Free of their argument, which then need not be kept or even computed.
        target = aten.ones.default if node.target is aten.ones_like.default else aten.zeros.default
        _make_factory(node, target)
    elif node.target is aten.mul.Scalar:
        node.target = aten.mul.Tensor
    elif node.target is aten.new_empty.default:
        _make_factory(node, aten.empty.memory_format)


def _make_factory(node: Node, target: Any) -> None:
    value = node.meta["kind"]
    node.target, node.args = target, (list(value.shape),)
    node.kwargs = {"dtype": value.dtype, "device": value.device}


def _permutation(node: Node) -> list[int] | None:
    if node.target not in (aten.t.default, aten.transpose.int, aten.permute.default):
        return None
    args: Any = node.args
    order = list(range(len(shape_of(node))))
    if node.target is aten.permute.default:
        return [order[axis] for axis in args[1]]
    first, second = (0, -1) if node.target is aten.t.default else args[1:]
    if order:
        order[first], order[second] = order[second], order[first]
    return order


def _is_zero(node: Node, zeros: set[Node]) -> bool:
    keeps_zero = (aten.mul.Tensor, aten.reshape.default, aten.permute.default, aten.neg.default)
    is_derived = node.target in keeps_zero and not zeros.isdisjoint(node.all_input_nodes)
    return node.target in _ZEROS or is_derived


def _equal_operand(node: Node, zeros: set[Node]) -> Node | None:
    args: Any = node.args
    same = None
    if node.target in _SAME_IF_SAME_KIND:
        same = args[0]
    elif node.target is aten.copy.default:
        same = args[1]
    elif node.target is aten.permute.default:
        same = args[0] if args[1] == sorted(args[1]) else None
    elif node.target is aten.add.Tensor and not node.kwargs:
        same = args[0] if args[1] in zeros else args[1] if args[0] in zeros else None
    return same if same is not None and kind_of(same) == kind_of(node) else None


def _lay_out_kernels(graph: Graph) -> None:
    """Copy each convolution kernel once into the order in which it is used.

    The fast weights and gradients that are computed from it then have that order too.
    """
    inputs = graph.find_nodes(op="placeholder")
    for kernel in inputs:
        order = next(filter(None, (_order_wanted(user, kernel) for user in kernel.users)), None)
        if order is not None:
            users = list(kernel.users)
            with graph.inserting_before(inputs[-1].next):
                arranged = emit(graph, aten.permute.default, kernel, order)
                copy = emit(
                    graph, aten.clone.default, arranged, memory_format=torch.contiguous_format
                )
                back = emit(
                    graph,
                    aten.permute.default,
                    copy,
                    sorted(range(len(order)), key=order.__getitem__),
                )
                # Were it a view, it would be taken again in the first step, and set that apart.
                back = emit(graph, aten.clone.default, back)
            for user in users:
                user.replace_input_with(kernel, back)


def _order_wanted(user: Node, kernel: Node) -> list[int] | None:
    spatial = list(range(2, len(shape_of(kernel))))
    if user.target is aten.convolution.default and user.args[1] is kernel:
        return [0, *spatial, 1]
    is_patch_matrix = user.target is aten.permute.default and user.args[1] == [*spatial, 1, 0]
    return [*spatial, 1, 0] if spatial and is_patch_matrix else None


def _sum_in_blocks(graph: Graph) -> None:
    """The compiler sums a few columns at a time, which reads a large matrix from memory anew.

    For many rows it also writes a cascaded sum, which is slow to compile.
    """
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        matrix, axes, *keepdim = node.args
        shape = shape_of(matrix)
        if len(shape) != 2 or axes != [0] or shape[0] <= _MANY_ROWS or node.kwargs:
            continue
        rows, columns = shape
        sizes = range(min(_BLOCK_VALUES // max(columns, 1), 1024), _FEWEST_BLOCK_ROWS - 1, -1)
        if size := next((size for size in sizes if rows % size == 0), None):
            with graph.inserting_before(node):
                blocks = emit(graph, aten.reshape.default, matrix, [rows // size, size, columns])
                node.args = (emit(graph, aten.sum.dim_IntList, blocks, [1]), axes, *keepdim)
