"""``StagedGraph``: a one-task graph that is optimised, cut into stages, and run on many tasks."""

import copy
import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import compress

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from metalearn.execution.graph.batching import Batched, per_task_nodes
from metalearn.execution.graph.editing import (
    Kind,
    aten,
    call,
    emit,
    first_input,
    inputs_of,
    kind_of,
    outputs_of,
)
from metalearn.execution.graph.low_rank import keep_factored
from metalearn.execution.graph.recording import purified, record
from metalearn.execution.graph.repetition import OPERATORS, REPEAT
from metalearn.execution.graph.simplify import simplify
from metalearn.execution.graph.stages import Routine, Stage, cut_into_stages
from metalearn.execution.torch_internals import Program

Build = Callable[[], GraphModule]
#: Makes a program from a description of a graph, a way to build that graph, and example inputs.
Finish = Callable[[str, Build, Sequence[Tensor]], Program]
_BUILDING = threading.RLock()  # lanes share a graph


def uncompiled(description: str, build: Build, inputs: Sequence[Tensor]) -> Program:
    return build().forward


class StagedGraph:
    """A one-task graph, simplified and cut into stages.

    ``axes`` says which inputs have a task axis. Its first ``summed`` outputs are to be added up
    over the tasks.
    """

    def __init__(self, graph: Graph, axes: Sequence[bool], summed: int) -> None:
        graph = copy.deepcopy(graph)
        simplify(graph)
        keep_factored(graph, summed)
        self._numbers = _lift_numbers(graph)
        self._inputs = [node.name for node in inputs_of(graph)]
        self._stages = cut_into_stages(graph, summed)
        self._programs: dict[Hashable, Program] = {}
        self._per_task = set(compress(self._inputs, axes))
        self._steps: dict[Graph, StagedGraph] = {}
        self._axes: dict[Routine, list[bool]] = {}
        # All calls of a routine share its code, so an input that has a task axis in one call needs
        # one in all. That gives more outputs a task axis, so repeat until nothing changes.
        while sum([self._follow_task_axis(stage) for stage in self._stages]):
            pass

    def run(self, inputs: Sequence[Tensor], tasks: int, finish: Finish) -> Sequence[Tensor]:
        values = dict(zip(self._inputs, (*inputs, *self._numbers), strict=True))
        for stage in self._stages[:-1]:
            values.update(zip(stage.outputs, self._call(stage, values, tasks, finish), strict=True))
            for name in stage.last_uses:
                del values[name]
        return self._call(self._stages[-1], values, tasks, finish)

    def forget_programs(self) -> None:
        self._programs.clear()
        self._steps.clear()

    def _follow_task_axis(self, stage: Stage) -> bool:
        """Return whether anything new got a task axis."""
        routine, known = stage.routine, len(self._per_task)
        before = self._axes.get(routine, [False] * len(stage.inputs))
        axes = [a or name in self._per_task for a, name in zip(before, stage.inputs, strict=True)]
        self._axes[routine] = axes
        if routine.is_long_loop:
            self._per_task.update(stage.outputs)
        elif routine.summed is None:
            nodes = per_task_nodes(routine.module.graph, axes)
            outputs = zip(stage.outputs, outputs_of(routine.module.graph), strict=True)
            self._per_task.update(name for name, node in outputs if node in nodes)
        return axes != before or len(self._per_task) > known

    def _call(
        self, stage: Stage, values: dict[str, Tensor], tasks: int, finish: Finish
    ) -> Sequence[Tensor]:
        routine, inputs = stage.routine, [values[name] for name in stage.inputs]
        if not inputs:  # it only makes constants
            return routine.module()
        axes = self._axes[routine]
        if routine.is_long_loop:
            return self._run_long_loop(routine, inputs, tasks, finish)
        if routine.is_repeated:
            for place, name in enumerate(stage.inputs):
                if axes[place] and name not in self._per_task:
                    inputs[place] = _for_each_task(inputs[place], tasks)
        key = routine, tasks, finish
        if key not in self._programs:
            with _BUILDING:
                if key not in self._programs:
                    self._programs[key] = _program(routine, axes, tasks, inputs, finish)
        return self._programs[key](*inputs)

    def _run_long_loop(
        self, routine: Routine, inputs: list[Tensor], tasks: int, finish: Finish
    ) -> list[Tensor]:
        graph = routine.module.graph
        number, operands = graph.find_nodes(op="call_function", target=REPEAT)[0].args
        own = OPERATORS[number]
        places = list(map(inputs_of(graph).index, operands))
        tensors, axes = [inputs[p] for p in places], [self._axes[routine][p] for p in places]
        for place in range(own.shared, len(tensors)):
            if not axes[place]:
                tensors[place] = _for_each_task(tensors[place], tasks)

        def evaluate(step: Graph, constants: range, state: Sequence[Tensor]) -> Sequence[Tensor]:
            with _BUILDING:
                if step not in self._steps:
                    step_axes = [axes[place] for place in constants] + [True] * len(state)
                    self._steps[step] = StagedGraph(step, step_axes, 0)
            return self._steps[step].run([*(tensors[p] for p in constants), *state], tasks, finish)

        results = own.run(tensors, evaluate, [tasks])
        return [call(node, {first_input(node): results}) for node in outputs_of(graph)]


def _program(
    routine: Routine, axes: list[bool], tasks: int, inputs: list[Tensor], finish: Finish
) -> Program:
    # Copies have no overlaps or gaps, so later inputs can be copied into their layout.
    # A frozen model's weights are dense already, and too large to copy.
    inputs = [t.detach() if _is_large_and_dense(t) else t.clone() for t in inputs]
    description = repr((routine.module.code, axes, tasks, routine.summed))
    build = partial(_batched_graph, routine, axes, tasks, inputs)
    return _with_strides(finish(description, build, inputs), inputs)


def _is_large_and_dense(tensor: Tensor) -> bool:
    if tensor.numel() < 2**16:
        return False
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def _for_each_task(shared: Tensor, tasks: int) -> Tensor:
    copies = shared.new_empty_strided(
        (tasks, *shared.shape), (shared.numel(), *torch.empty_like(shared).stride())
    )
    return copies.copy_(shared)


def _batched_graph(
    routine: Routine, axes: list[bool], tasks: int, inputs: list[Tensor]
) -> GraphModule:
    graph, _ = record(Batched(routine.module.graph, axes, tasks, routine.summed), inputs)
    return GraphModule({}, purified(graph, inputs))  # some of vmap's rules write in place


def _with_strides(program: Program, examples: list[Tensor]) -> Program:
    """Copy any input whose strides differ from its example's, since compiled code assumes those."""
    strides = [example.stride() for example in examples]

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        return program(
            *(
                x if x.stride() == stride else x.new_empty_strided(x.shape, stride).copy_(x)
                for x, stride in zip(inputs, strides, strict=True)
            )
        )

    return run


_PACKETS = (aten.mul, aten.div, aten.add, aten.sub, aten.clamp, aten.ge, aten.gt, aten.le, aten.lt)
#: For each operator that takes numbers after its first argument, its form for tensors.
_TENSOR_FORMS = {
    getattr(packet, form): packet.Tensor
    for packet in _PACKETS
    for form in ("Tensor", "default" if packet is aten.clamp else "Scalar")
}


def _lift_numbers(graph: Graph) -> list[Tensor]:
    """Turn the graph's numbers into inputs, so that other settings can reuse its compiled code.

    There is one new last input for each floating-point type. Returns their values.
    """
    uses: dict[tuple[torch.dtype, torch.device], list[tuple[Node, int]]] = {}
    for node in graph.nodes:
        kind = kind_of(node.args[0]) if node.target in _TENSOR_FORMS and not node.kwargs else None
        if kind is not None and kind.dtype in (torch.float32, torch.float64):
            for place, value in enumerate(node.args):
                if type(value) in (int, float):
                    uses.setdefault((kind.dtype, kind.device), []).append((node, place))
    tables = []
    for number, ((dtype, device), places) in enumerate(uses.items()):
        values = list(dict.fromkeys(node.args[place] for node, place in places))
        with graph.inserting_after(inputs_of(graph)[-1]):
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
