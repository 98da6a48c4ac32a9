"""A graph made ready for chunks of tasks."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from metalearn.execution.graph.batching import Batched, per_task_nodes
from metalearn.execution.graph.editing import outputs_of
from metalearn.execution.graph.low_rank import keep_factored
from metalearn.execution.graph.numbers import lift_numbers
from metalearn.execution.graph.peepholes import shorten_patterns
from metalearn.execution.graph.recording import purified, record
from metalearn.execution.graph.repetition import OPERATORS
from metalearn.execution.graph.simplify import simplify
from metalearn.execution.graph.stages import Routine, Stage, cut_into_stages
from metalearn.execution.torch_internals import Program

#: Makes a program from a description of a graph, a way to build that graph, and example inputs.
Finish = Callable[[str, Callable[[], GraphModule], Sequence[Tensor]], Program]


def uncompiled(
    description: str, build: Callable[[], GraphModule], inputs: Sequence[Tensor]
) -> Program:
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
        shorten_patterns(graph)
        self._numbers = lift_numbers(graph)
        self._inputs = [node.name for node in graph.find_nodes(op="placeholder")]
        self._stages = cut_into_stages(graph, summed)
        self._programs: dict[Hashable, Program] = {}
        self._per_task = set(compress(self._inputs, axes))
        self._steps: dict[Graph, StagedGraph] = {}
        self._axes: dict[Routine, list[bool]] = {}
        # An input with a task axis in one call of a routine gets one in all, and that can spread.
        while sum([self._follow_task_axis(stage) for stage in self._stages]):
            pass

    def run(self, inputs: Sequence[Tensor], tasks: int, finish: Finish) -> Sequence[Tensor]:
        values = dict(zip(self._inputs, (*inputs, *self._numbers), strict=True))
        for stage in self._stages[:-1]:
            values.update(zip(stage.outputs, self._call(stage, values, tasks, finish), strict=True))
            for name in stage.last_uses:
                del values[name]
        return self._call(self._stages[-1], values, tasks, finish)

    def _follow_task_axis(self, stage: Stage) -> bool:
        """Return whether anything new got a task axis."""
        routine, known = stage.routine, len(self._per_task)
        before = self._axes.get(routine, [False] * len(stage.inputs))
        axes = [a or name in self._per_task for a, name in zip(before, stage.inputs, strict=True)]
        self._axes[routine] = axes
        if routine.long_loop:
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
        if routine.long_loop:
            return self._run_long_loop(routine, inputs, tasks, finish)
        if routine.is_repeated:
            for place, name in enumerate(stage.inputs):
                if axes[place] and name not in self._per_task:
                    inputs[place] = _for_each_task(inputs[place], tasks)
        key = routine, tasks, finish
        if key not in self._programs:
            # Copies have no overlaps or gaps, so later inputs can be copied into their layout.
            # A frozen model's weights are dense already, and too large to copy.
            inputs = [t.detach() if _is_large_and_dense(t) else t.clone() for t in inputs]
            description = repr((routine.module.code, axes, tasks, routine.summed))
            build = partial(_batched_graph, routine, axes, tasks, inputs)
            program = finish(description, build, inputs)
            self._programs[key] = _with_strides(program, inputs)
        return self._programs[key](*inputs)

    def _run_long_loop(
        self, routine: Routine, inputs: list[Tensor], tasks: int, finish: Finish
    ) -> list[Tensor]:
        call: Any = routine.long_loop
        own, graph = OPERATORS[call.args[0]], routine.module.graph
        places = {node: place for place, node in enumerate(graph.find_nodes(op="placeholder"))}
        tensors = [inputs[places[node]] for node in call.args[1]]
        axes = [self._axes[routine][places[node]] for node in call.args[1]]
        for place in range(own.shared, len(tensors)):
            if not axes[place]:
                tensors[place] = _for_each_task(tensors[place], tasks)

        def evaluate(step: Graph, constants: range, state: Sequence[Tensor]) -> Sequence[Tensor]:
            if step not in self._steps:
                step_axes = [axes[place] for place in constants] + [True] * len(state)
                self._steps[step] = StagedGraph(step, step_axes, 0)
            return self._steps[step].run([*(tensors[p] for p in constants), *state], tasks, finish)

        results = own.run(tensors, evaluate, [tasks])
        outputs: Any = outputs_of(graph)
        return [results[node.args[1]] for node in outputs]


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
    """A program holds only for inputs that are laid out as its examples were."""
    strides = [example.stride() for example in examples]

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        return program(
            *(
                x if x.stride() == stride else x.new_empty_strided(x.shape, stride).copy_(x)
                for x, stride in zip(inputs, strides, strict=True)
            )
        )

    return run
