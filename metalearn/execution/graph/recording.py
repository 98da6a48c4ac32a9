"""Recording the low-level operators that a function runs, autograd's included.

Torch's ``make_fx`` does the same, but builds a fake tensor for every value, which takes ten times
as long. Every run traces afresh, so that time would be paid at each start.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from metalearn.core.errors import ExecutionError
from metalearn.core.modes import InterceptOperators
from metalearn.core.trees import map_tensors
from metalearn.execution import torch_internals
from metalearn.execution.graph.editing import Kind, aten, interpret, remove_dead
from metalearn.execution.torch_internals import Program


def record(
    function: Program, inputs: Sequence[Tensor], check: Callable[[Node], None] | None = None
) -> tuple[Graph, list[Tensor]]:
    """Run ``function``. Return its graph, and the tensors that it read without being given them.

    Those constants are the graph's first inputs. So they stay live, and out of compiled code.
    ``check`` sees each operator as it runs, so that its error points to the user's line.
    """
    recorder = _Recorder(inputs, check)
    with InterceptOperators(recorder.call):
        outputs = function(*inputs)
    recorder.graph.output([recorder.node_of(output) for output in outputs])
    return recorder.graph, recorder.constants


def purified(graph: Graph, inputs: Sequence[Tensor]) -> Graph:
    """The graph without writes in place, and then without what its outputs do not need."""

    def writes(graph: Graph) -> bool:
        return any(torch_internals.writes_in_place(node.target) for node in graph.nodes)

    if writes(graph):
        pure = torch.func.functionalize(partial(interpret, graph))
        graph, constants = record(pure, list(map(_scratch_copy, inputs)))
        if constants or writes(graph):
            raise ExecutionError("the code writes in place to a parameter, a buffer or the task")
    remove_dead(graph)
    return graph


def _scratch_copy(tensor: Tensor) -> Tensor:
    """A frozen model may be too large to copy."""
    is_frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
    return tensor.detach() if is_frozen else tensor.detach().clone()


class _Recorder:
    def __init__(self, inputs: Sequence[Tensor], check: Callable[[Node], None] | None) -> None:
        self.graph, self._check = Graph(), check
        self.constants: list[Tensor] = []
        self._nodes = torch_internals.WeakTensorTable()
        for number, tensor in enumerate(inputs):
            self._bind(tensor, self.graph.placeholder(f"input_{number}"))
        self._first_input = next(iter(self.graph.nodes))

    def node_of(self, tensor: Tensor) -> Node:
        if tensor not in self._nodes:
            with self.graph.inserting_before(self._first_input):
                self._bind(tensor, self.graph.placeholder(f"constant_{len(self.constants)}"))
            self.constants.append(tensor)
        return self._nodes[tensor]

    def call(self, target: Any, args: Any, kwargs: Any) -> Any:
        # A tensor made from Python values may be written to next; the constant must not be.
        target = aten.clone.default if target is aten.lift_fresh.default else target
        sources = map_tensors(self.node_of, (args, kwargs))
        result = target(*args, **kwargs)
        if target is aten.detach.default:
            self._nodes[result] = sources[0][0]
            return result
        if torch.Tag.data_dependent_output in target.tags:
            raise ExecutionError(f"the code takes a tensor's value into Python, with {target}")
        node = self.graph.call_function(target, *sources)
        if self._check is not None:
            self._check(node)
        self._bind(result, node)
        return result

    def _bind(self, value: Any, node: Node) -> None:
        if isinstance(value, Tensor):
            if value.layout != torch.strided:
                raise ExecutionError("the code uses a sparse tensor")
            self._nodes[value] = node
            node.meta["kind"] = Kind.of(value)
        elif isinstance(value, tuple | list):
            for place, part in enumerate(value):
                if part is not None:
                    self._bind(part, self.graph.call_function(operator.getitem, (node, place)))
