"""Running a one-task graph on a chunk of tasks.

The graph already holds every derivative, so the task axis goes outermost, where it is exact.
"""

import operator
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from metalearn.core.keys import FOLD, FOLDS, UNIFORM
from metalearn.core.trees import refilled, tensors_in
from metalearn.execution.cpu.native.convolution import CONVOLVE, WEIGHT
from metalearn.execution.cpu.native.pooling import POOL
from metalearn.execution.graph.editing import aten, call, inputs_of, kind_of, outputs_of
from metalearn.execution.torch_internals import SUM_ROWS

_FEW_PRODUCTS = 2**15
#: These operators take a leading task axis as they are.
_TAKE_TASK_AXIS = (operator.getitem, FOLD, FOLDS, UNIFORM, CONVOLVE, POOL)


def _multiplied(left: Tensor, right: Tensor) -> Tensor:
    """A small product with a vector is written elementwise, to fuse with its neighbours."""
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    is_small = left.numel() * columns <= _FEW_PRODUCTS and left.dtype.itemsize >= 4
    if is_small and depth == 1:
        return left * right
    if is_small and 1 in (rows, columns) and left.is_floating_point():
        return (left.unsqueeze(-1) * right.unsqueeze(-3)).sum(-2)
    return left.mm(right) if left.ndim == 2 else left.bmm(right)


def per_task_nodes(graph: Graph, per_task_inputs: Sequence[bool]) -> set[Node]:
    """The nodes that depend on one of the flagged inputs."""
    nodes = set(compress(inputs_of(graph), per_task_inputs))
    for node in graph.nodes:
        if not nodes.isdisjoint(node.all_input_nodes):
            nodes.add(node)
    return nodes


class Batched:
    """Evaluates a graph with a leading task axis on the inputs that ``per_task`` marks.

    With ``summed``, that many outputs are added up over tasks, and the rest all get a task axis.
    """

    def __init__(
        self, graph: Graph, per_task: Sequence[bool], tasks: int, summed: int | None
    ) -> None:
        self._graph, self._tasks, self._summed = graph, tasks, summed
        self._per_task = per_task_nodes(graph, per_task)
        self._values: dict[Node, Tensor] = {}
        self._tables: dict[tuple[Node, Node], tuple[Tensor, Tensor]] = {}

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        self._values = dict(zip(inputs_of(self._graph), inputs, strict=True))
        for node in self._graph.nodes:
            if node.op == "call_function":
                self._values[node] = self._evaluate(node)
        outputs = outputs_of(self._graph)
        if self._summed is None:
            return [self._values[node] for node in outputs]
        totals = [self._total(node) for node in outputs[: self._summed]]
        return totals + [self._with_axis(node) for node in outputs[self._summed :]]

    def _with_axis(self, node: Node) -> Tensor:
        value = self._values[node]
        return value if node in self._per_task else value.expand(self._tasks, *value.shape)

    def _evaluate(self, node: Node) -> Any:
        if node.target in (aten.convolution.default, aten.convolution_backward.default):
            return self._convolution(node)
        if node not in self._per_task or node.target in _TAKE_TASK_AXIS:
            return call(node, self._values)
        match node.target, *node.args:
            case aten.reshape.default, Node() as source, list(shape):
                return self._values[source].reshape(self._tasks, *shape)
            case aten.mm.default, Node() as left, Node() as right:
                return self._product(left, right)
            case aten.addmm.default, Node() as b, Node() as left, Node() as right if (
                not node.kwargs
            ):
                bias = self._values[b]
                if b in self._per_task:
                    bias = bias.reshape(self._tasks, *(1, 1, *bias.shape[1:])[-2:])
                return self._product(left, right) + bias
        if (
            node.target is SUM_ROWS
            and len(node.args) == 3
            and self._per_task.isdisjoint(node.args[1:])
        ):
            return self._sum_rows(*node.all_input_nodes)
        return self._mapped(node)

    def _mapped(self, node: Node) -> object:
        """Any other operator gets its task axis from ``vmap``."""
        sources = node.all_input_nodes
        forms = []

        def one_task(*values: Tensor) -> list[Tensor]:
            forms.append(call(node, dict(zip(sources, values, strict=True))))
            return list(tensors_in(forms[0]))  # vmap cannot return a result of None

        axes = tuple(0 if source in self._per_task else None for source in sources)
        parts = torch.vmap(one_task, axes)(*(self._values[source] for source in sources))
        return refilled(forms[0], parts)

    def _product(self, first: Node, second: Node) -> Tensor:
        """A matrix that all tasks share takes part in one large product."""
        left, right = self._values[first], self._values[second]
        if second not in self._per_task:
            return _multiplied(left.flatten(0, -2), right).reshape(*left.shape[:-1], -1)
        return _multiplied(self._with_axis(first), right)

    def _sum_rows(self, source: Node, index: Node, starts: Node) -> list[Tensor]:
        rows = self._values[source]
        if (index, starts) not in self._tables:
            tasks = torch.arange(self._tasks, device=rows.device).unsqueeze(1)
            self._tables[index, starts] = (
                (self._values[index] + tasks * rows.shape[1]).flatten(),
                (self._values[starts] + tasks * len(self._values[index])).flatten(),
            )
        sums = SUM_ROWS(rows.flatten(0, 1).contiguous(), *self._tables[index, starts])[0]
        return [sums.unflatten(0, (self._tasks, -1))]

    def _convolution(self, node: Node) -> object:
        """Tasks become groups of one convolution, with channels last, where kernels are fast."""
        args: Any = node.args
        tasks = self._tasks if node in self._per_task else 1

        def with_axis(source: Node) -> Tensor:
            return self._with_axis(source) if node in self._per_task else self._values[source][None]

        def operand(source: Node, axis: int) -> Tensor:
            value = with_axis(source)
            if axis == 0:
                value = value.flatten(0, 1).movedim(1, -1)
            else:
                value = value.movedim((0, 2), (-2, -1)).flatten(-2)
            # An operand that only gives its shape has no values to copy.
            is_blank = source.target is aten.empty.memory_format
            return (value.new_empty(value.shape) if is_blank else value.contiguous()).movedim(-1, 1)

        def by_task(result: Tensor | None, axis: int) -> Tensor | None:
            if result is None or node not in self._per_task:
                return result
            return result.unflatten(axis, (tasks, -1)).movedim(axis, 0)

        if node.target is aten.convolution.default:
            bias = (
                args[2] and (with_axis(args[2]) if tasks > 1 else self._values[args[2]]).flatten()
            )
            operands = operand(args[0], 1), operand(args[1], 0), bias
            return by_task(aten.convolution.default(*operands, *args[3:-1], args[-1] * tasks), 1)
        operands = operand(args[0], 1), operand(args[1], 1), operand(args[2], 0)
        options = args[3] and [args[3][0] * tasks], *args[4:-2], args[-2] * tasks, args[-1]
        results = aten.convolution_backward.default(*operands, *options)
        return [by_task(result, axis) for result, axis in zip(results, (1, 0, 0), strict=True)]

    def _total(self, node: Node) -> Tensor:
        """The sum over tasks. It moves before linear operators, to form fewer per-task values."""
        args: Any = node.args
        if node not in self._per_task:
            return self._values[node] * self._tasks
        has_one_use = len(node.users) == 1
        if has_one_use and node.target is aten.mm.default:
            left, right = self._with_axis(args[0]), self._with_axis(args[1])
            return _multiplied(left.mT.flatten(0, 1).T, right.flatten(0, 1))
        if has_one_use and node.target is CONVOLVE and args[0] == WEIGHT:
            return CONVOLVE(WEIGHT, self._values[args[1]], self._values[args[2]], args[3], True)
        is_sum = node.target is aten.add.Tensor and all(kind_of(a) == kind_of(node) for a in args)
        if has_one_use and (is_sum or node.target in (aten.permute.default, aten.reshape.default)):
            return call(node, {source: self._total(source) for source in node.all_input_nodes})
        return self._values[node].sum(0)
