"""Keeping each task's update of a large dense layer as two thin factors.

A dense layer's gradient is a product of two thin matrices, with the rank of the support set. So
is any linear combination of such gradients, and x (W - a L R) = x W - (a x L) R. This pass follows
the factors through linear operators only. An update that is not linear, such as Adam's, keeps
the whole matrix in use, and then the graph stays as it is.
"""

from dataclasses import dataclass

from torch.fx import Graph, Node
from torch.fx.node import Argument

from metalearn.execution.graph.editing import (
    aten,
    emit,
    first_input,
    kind_of,
    outputs_of,
    remove_dead,
    shape_of,
)

# Factors are worth keeping while they have at most this share of the matrix's entries.
_LARGEST_SHARE = 0.5
_LARGEST_FIRST_SHARE = 0.25
_PRODUCTS = (aten.mm.default, aten.addmm.default)


@dataclass(frozen=True)
class _Factored:
    """The matrix ``dense + left.T @ right``; the factors are (rank, rows) and (rank, columns)."""

    dense: Node | None
    left: Node
    right: Node


def keep_factored(graph: Graph, summed: int) -> None:
    """Rewrite the graph. Its first ``summed`` outputs are summed over tasks, so may be factored."""
    factored: dict[Node, _Factored] = {}
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if (form := _factor(graph, node, factored)) is not None:
                factored[node] = form
    _drop_those_needed_whole(graph, factored, summed)
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if node.target in _PRODUCTS and not factored.keys().isdisjoint(node.args[-2:]):
                node.replace_all_uses_with(_product(graph, node, factored))
            elif node.op == "output":
                outputs = outputs_of(graph)
                outputs[:summed] = [
                    _whole(graph, factored[n]) if n in factored else n for n in outputs[:summed]
                ]
                node.args = (outputs,)
    remove_dead(graph)


def _transposed(graph: Graph, matrix: Node) -> Node:
    if matrix.target is aten.permute.default:
        return first_input(matrix)
    return emit(graph, aten.permute.default, matrix, [1, 0])


def _is_thin(rank: int, matrix: Node, share: float) -> bool:
    rows, columns = shape_of(matrix)
    return rank * (rows + columns) <= share * rows * columns


def _factor(graph: Graph, node: Node, factored: dict[Node, _Factored]) -> _Factored | None:
    """The node's value in factors, if it is a thin product or a linear function of such."""
    has_factors = not factored.keys().isdisjoint(node.all_input_nodes)
    match node.target, *node.args:
        case aten.mm.default, Node() as left, Node() as right if not has_factors:
            if _is_thin(shape_of(right)[0], node, _LARGEST_FIRST_SHARE):
                return _Factored(None, _transposed(graph, left), right)
        case _ if not has_factors or node.kwargs:
            return None
        case aten.permute.default, Node() as matrix, _:
            form = factored[matrix]
            return _Factored(form.dense and _transposed(graph, form.dense), form.right, form.left)
        case aten.neg.default, Node() as matrix:
            return _scaled(graph, factored[matrix], -1)
        case aten.mul.Tensor, _, _:
            factor, large = sorted(node.args, key=factored.__contains__)
            if isinstance(large, Node) and not (isinstance(factor, Node) and shape_of(factor)):
                return _scaled(graph, factored[large], factor)
        case aten.add.Tensor | aten.sub.Tensor, Node() as left, Node() as right:
            return _combined(graph, node, left, right, factored)
    return None


def _scaled(graph: Graph, form: _Factored, factor: Argument) -> _Factored:
    def times(matrix: Node) -> Node:
        return emit(graph, aten.mul.Tensor, matrix, factor)

    dense = form.dense and times(form.dense)
    if shape_of(form.left)[1] < shape_of(form.right)[1]:
        return _Factored(dense, times(form.left), form.right)
    return _Factored(dense, form.left, times(form.right))


def _combined(
    graph: Graph, node: Node, a: Node, b: Node, factored: dict[Node, _Factored]
) -> _Factored | None:
    """``a + b`` or ``a - b``, of which one or both are factored. The ranks add up."""
    first, second = factored.get(a), factored.get(b)
    forms = [form for form in (first, second) if form]
    rank = sum(shape_of(form.left)[0] for form in forms)
    if not (kind_of(a) == kind_of(b) == kind_of(node) and _is_thin(rank, node, _LARGEST_SHARE)):
        return None
    if node.target is aten.sub.Tensor and second:
        forms[-1] = second = _scaled(graph, second, -1)
    elif node.target is aten.sub.Tensor:
        b = emit(graph, aten.neg.default, b)
    dense = first.dense if first else a, second.dense if second else b
    total = emit(graph, aten.add.Tensor, *dense) if all(dense) else dense[0] or dense[1]
    if len(forms) == 1:
        return _Factored(total, forms[0].left, forms[0].right)
    left = emit(graph, aten.cat.default, [form.left for form in forms])
    return _Factored(total, left, emit(graph, aten.cat.default, [form.right for form in forms]))


def _drop_those_needed_whole(graph: Graph, factored: dict[Node, _Factored], summed: int) -> None:
    """Stop factoring a matrix that some operator needs whole, and the matrices it is made from."""
    listed = outputs_of(graph)[summed:]

    def can_use_factors(user: Node, node: Node) -> bool:
        if user.target in _PRODUCTS:
            *bias, left, right = user.args
            return node not in bias and left is not right and not user.kwargs
        return user in factored or (user.op == "output" and node not in listed)

    for node in reversed(list(factored)):
        if not all(can_use_factors(user, node) for user in node.users):
            del factored[node]
    for node in list(factored):
        if node.target is not aten.mm.default and factored.keys().isdisjoint(node.all_input_nodes):
            del factored[node]


def _product(graph: Graph, node: Node, factored: dict[Node, _Factored]) -> Node:
    def mm(first: Node, second: Node) -> Node:
        return emit(graph, aten.mm.default, first, second)

    *terms, first, second = (each for each in node.args if isinstance(each, Node))
    if form := factored.get(second):
        terms += [mm(first, form.dense)] if form.dense else []
        terms.append(mm(mm(first, _transposed(graph, form.left)), form.right))
    else:
        form = factored[first]
        terms += [mm(form.dense, second)] if form.dense else []
        terms.append(mm(_transposed(graph, form.left), mm(form.right, second)))
    total = terms.pop()
    for term in terms:
        total = emit(graph, aten.add.Tensor, total, term)
    return total


def _whole(graph: Graph, form: _Factored) -> Node:
    product = emit(graph, aten.mm.default, _transposed(graph, form.left), form.right)
    return emit(graph, aten.add.Tensor, form.dense, product) if form.dense else product
