"""Replacing patterns that autograd often writes by ones that pass over memory fewer times."""

from typing import TypeGuard

from torch.fx import Graph, Node
from torch.fx.node import Argument

from metalearn.core.modes import Operator
from metalearn.execution.graph.editing import (
    aten,
    emit,
    first_input,
    kind_of,
    remove_dead,
    shape_of,
)
from metalearn.execution.torch_internals import BOUNDARY

_BY_NUMBER = (aten.div.Scalar, aten.div.Tensor, aten.mul.Scalar, aten.mul.Tensor)


def shorten_patterns(graph: Graph) -> None:
    """No pattern spans two inner steps, so that equal steps can still share compiled code."""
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


def _only_feeds(node: Argument, target: Operator, user: Node) -> TypeGuard[Node]:
    """Whether ``node`` calls ``target`` for ``user`` alone, in the same step and the same type."""
    return (
        isinstance(node, Node)
        and kind_of(node) == kind_of(user)
        and node.target is target
        and not node.kwargs
        and len(node.users) == 1
        and node.meta.get("step") == user.meta.get("step")
    )


def _scale_before_expanding(graph: Graph, node: Node) -> Node | None:
    """The derivative of a mean expands its gradient, and then divides every copy."""
    if node.target not in _BY_NUMBER or isinstance(node.args[1], Node):
        return None
    if (expanded := first_input(node)).target is not aten.expand.default:
        return None
    small = emit(graph, node.target, first_input(expanded), node.args[1])
    return emit(graph, aten.expand.default, small, list(shape_of(node)))


def _stack_selections(graph: Graph, node: Node) -> Node | None:
    """The derivative of ``q, k, v = x[0], x[1], x[2]`` adds three tensors that are mostly zero."""

    def terms(part: Argument) -> list[Argument]:
        if _only_feeds(part, aten.add.Tensor, node):
            return [term for operand in part.args for term in terms(operand)]
        return [part]

    if node.target is not aten.add.Tensor or not any(map(_is_selection, node.args)):
        return None
    found = [term for operand in node.args for term in terms(operand)]
    by_place = {t.args[2:]: t for t in filter(_is_selection, found) if kind_of(t) == kind_of(node)}
    for axis in range(-len(shape := shape_of(node)), len(shape)):
        places = [(axis, index) for index in range(shape[axis])]
        if len(found) == len(places) and by_place.keys() == set(places):
            return emit(graph, aten.stack.default, [by_place[at].args[0] for at in places], axis)
    return None


def _is_selection(term: Argument) -> TypeGuard[Node]:
    return isinstance(term, Node) and term.target is aten.select_backward.default


def _subtract(graph: Graph, node: Node) -> Node | None:
    for first, second in _operands_of_sum(node):
        if _only_feeds(second, aten.neg.default, node):
            return emit(graph, aten.sub.Tensor, first, second.args[0])
    return None


def _multiply_and_add(graph: Graph, node: Node) -> Node | None:
    for first, second in _operands_of_sum(node):
        if _only_feeds(second, aten.mul.Tensor, node) and _are_real_tensors(second):
            return emit(graph, aten.addcmul.default, first, *second.args)
    return None


def _operands_of_sum(node: Node) -> list[tuple[Argument, ...]]:
    """The two terms in both orders, or nothing if the node is not a sum of real tensors."""
    is_sum = node.target is aten.add.Tensor and _are_real_tensors(node)
    return [node.args, node.args[::-1]] if is_sum else []


def _are_real_tensors(node: Node) -> bool:
    """Whether the operands are tensors of the result's floating-point type, on its device."""
    own, kinds = node.meta["kind"], map(kind_of, node.args)
    return own.dtype.is_floating_point and all(kind and kind[1:] == own[1:] for kind in kinds)
