"""Recording the low-level operators that a function runs, and refusing what a graph cannot hold.

Torch's ``make_fx`` also records, but it builds a fake tensor for every value, which takes ten times
as long. Every run traces afresh, so that time would be paid at each start.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.overrides import TorchFunctionMode

from metalearn.core.errors import ExecutionError
from metalearn.core.modes import Args, InterceptOperators, Kwargs, Operator, TorchFunction, name_of
from metalearn.core.trees import map_tensors, tensors_in
from metalearn.execution import torch_internals
from metalearn.execution.cpu.normalization import may_be_bypassed
from metalearn.execution.graph.editing import Kind, aten, interpret, kind_of, remove_dead
from metalearn.execution.torch_internals import Program


def record(
    function: Program, inputs: Sequence[Tensor], check: Callable[[Node], None] | None = None
) -> tuple[Graph, list[Tensor]]:
    """Run ``function``. Return its graph, and the tensors that it read without being given them.

    Those constants become the graph's first inputs, so each run reads their current values.
    ``check`` sees each operator as it runs, so that its error points to the user's line.
    """
    recorder = _Recorder(inputs, check)
    with InterceptOperators(recorder.call):
        outputs = function(*inputs)
    recorder.graph.output([recorder.node_of(output) for output in outputs])
    return recorder.graph, recorder.constants


def purified(graph: Graph, inputs: Sequence[Tensor]) -> Graph:
    """Replace in-place operators by pure ones, and remove what the outputs do not need."""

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
    """A copy that the graph may write to. Frozen weights are shared, since they may be large."""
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

    def call(self, target: Operator, args: Args, kwargs: Kwargs) -> object:
        # torch.tensor(...) enters as a constant. Copy it, since the code may then write to it.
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

    def _bind(self, value: object, node: Node) -> None:
        if isinstance(value, Tensor):
            if value.layout != torch.strided:
                raise ExecutionError("the code uses a sparse tensor")
            self._nodes[value] = node
            node.meta["kind"] = Kind.of(value)
        elif isinstance(value, tuple | list):
            for place, part in enumerate(value):
                if part is not None:
                    self._bind(part, self.graph.call_function(operator.getitem, (node, place)))


class RefuseReads(TorchFunctionMode):
    """Refuses the calls that read a tensor without an operator that a graph could record."""

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        name = name_of(func)
        if name in ("numpy", "tolist", "__array__", "item", "__bool__", "__float__", "__int__"):
            raise ExecutionError(f"the code takes a tensor's value into Python, with {name}()")
        if name == "one_hot":
            return _one_hot(*args, **(kwargs or {}))
        is_data = func == Tensor.data.__get__  # type: ignore[attr-defined]
        watched = args[:1] if is_data or name in ("register_hook", "retain_grad") else ()
        if any(map(may_be_bypassed, tensors_in(args[1:2] if name == "grad" else watched))):
            raise ExecutionError(
                "the code takes the gradient or the .data of a layer's output, which the next "
                "layer may be fused with; take that output with ml.nn.capture"
            )
        return func(*args, **(kwargs or {}))


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's ``one_hot`` reads the labels to check their range, which a graph cannot do."""
    if num_classes < 0:
        raise ExecutionError("one_hot counts the classes from the labels; pass it task.ways")
    return (tensor.unsqueeze(-1) == torch.arange(num_classes, device=tensor.device)).long()


def require_static(node: Node) -> None:
    """Refuse an operator that would not do the same for every task and memory layout."""
    tags = node.target.tags if isinstance(node.target, Operator) else ()
    if node.target is aten.as_strided.default:
        raise ExecutionError("as_strided depends on how a tensor is laid out in memory")
    if torch.Tag.nondeterministic_seeded in tags:
        raise ExecutionError(f"{node.target} draws from a generator, not from the task's key")
    # Indexing counts as dynamic only because of boolean masks, so it is fine without one.
    indices = node.args[1] if node.target is aten.index.Tensor else None
    is_fixed = isinstance(indices, Sequence) and all(
        kind.dtype != torch.bool for kind in map(kind_of, indices) if kind
    )
    if torch.Tag.dynamic_output_shape in tags and not is_fixed:
        raise ExecutionError(f"the shape of {node.target}'s result depends on the task's values")
