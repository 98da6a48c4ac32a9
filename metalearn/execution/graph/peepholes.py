"""Replacing patterns that autograd often writes by ones that pass over memory fewer times."""

from typing import Any

from torch.fx import Graph, Node

from metalearn.execution.graph.editing import aten, emit, kind_of, remove_dead, shape_of
from metalearn.execution.torch_internals import BOUNDARY

_BY_NUMBER = (aten.div.Scalar, aten.div.Tensor, aten.mul.Scalar, aten.mul.Tensor)


def shorten_patterns(graph: Graph) -> None:
    """No pattern crosses the boundary of an inner step, so steps that were alike stay alike."""
    for rule in (_scale_before_expanding, _stack_selections, _subtract, _multiply_and_add):
        step = 0
        for node in graph.nodes:
            step += node.target is BOUNDARY
            node.meta["step"] = step
        for node in list(graph.nodes):
            if node.op == "call_function" and not node.kwargs:
                with graph.inserting_before(node):
                    if (shorter := rule(graph, node)) is not None:
                        node.replace_all_uses_with(shorter)
        remove_dead(graph)


def _is_private(node: Any, target: Any, user: Node) -> bool:
    """Whether ``node`` calls ``target`` for ``user`` alone, in the same step and the same type."""
    return (
        kind_of(node) == kind_of(user)
        and node.target is target
        and not node.kwargs
        and len(node.users) == 1
        and node.meta.get("step") == user.meta.get("step")
    )


def _scale_before_expanding(graph: Graph, node: Node) -> Node | None:
    """The derivative of a mean expands its gradient, and then divides every copy."""
    args: Any = node.args
    if node.target not in _BY_NUMBER or isinstance(args[1], Node):
        return None
    if args[0].target is not aten.expand.default:
        return None
    small = emit(graph, node.target, args[0].args[0], args[1])
    return emit(graph, aten.expand.default, small, list(shape_of(node)))


def _stack_selections(graph: Graph, node: Node) -> Node | None:
    """The derivative of ``q, k, v = x[0], x[1], x[2]`` adds three tensors that are mostly zero."""

    def terms(part: Any) -> list[Any]:
        if part is node or _is_private(part, aten.add.Tensor, node):
            return [term for operand in part.args for term in terms(operand)]
        return [part]

    selection = aten.select_backward.default
    if node.target is not aten.add.Tensor or selection not in (
        a.target for a in node.all_input_nodes
    ):
        return None
    found = terms(node)
    if not all(kind_of(t) == kind_of(node) and t.target is selection for t in found):
        return None
    axis = found[0].args[2]
    found.sort(key=lambda term: term.args[3])
    if [term.args[2:] for term in found] != [(axis, at) for at in range(shape_of(node)[axis])]:
        return None
    return emit(graph, aten.stack.default, [term.args[0] for term in found], axis)


def _subtract(graph: Graph, node: Node) -> Node | None:
    for first, second in _operands_of_sum(node):
        if _is_private(second, aten.neg.default, node):
            return emit(graph, aten.sub.Tensor, first, second.args[0])
    return None


def _multiply_and_add(graph: Graph, node: Node) -> Node | None:
    for first, second in _operands_of_sum(node):
        if _is_private(second, aten.mul.Tensor, node) and _are_real_tensors(second):
            return emit(graph, aten.addcmul.default, first, *second.args)
    return None


def _operands_of_sum(node: Node) -> list[Any]:
    """In both orders."""
    is_sum = node.target is aten.add.Tensor and _are_real_tensors(node)
    return [node.args, node.args[::-1]] if is_sum else []


def _are_real_tensors(node: Node) -> bool:
    """Whether the operands are tensors of the result's floating-point type, on its device."""
    own, kinds = node.meta["kind"], map(kind_of, node.args)
    return own.dtype.is_floating_point and all(kind and kind[1:] == own[1:] for kind in kinds)
