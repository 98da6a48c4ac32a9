"""A graph made ready for chunks of tasks."""

import copy
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule

from metalearn.execution.graph.batching import Batched, per_task_nodes
from metalearn.execution.graph.editing import outputs_of
from metalearn.execution.graph.low_rank import keep_factored
from metalearn.execution.graph.recording import purified, record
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

    Its first ``shared`` inputs are the same for all tasks, and its first ``summed`` outputs are
    to be added up over them.
    """

    def __init__(self, graph: Graph, shared: int, summed: int) -> None:
        graph = copy.deepcopy(graph)
        simplify(graph)
        keep_factored(graph, summed)
        self._inputs = [node.name for node in graph.find_nodes(op="placeholder")]
        self._stages = cut_into_stages(graph, summed)
        self._programs: dict[Hashable, Program] = {}
        self._per_task = set(self._inputs[shared:])
        self._axes: dict[Routine, list[bool]] = {}
        # An input with a task axis in one call of a routine gets one in all, and that can spread.
        while sum([self._follow_task_axis(stage) for stage in self._stages]):
            pass

    def run(self, inputs: Sequence[Tensor], tasks: int, finish: Finish) -> Sequence[Tensor]:
        values = dict(zip(self._inputs, inputs, strict=True))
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
        if routine.summed is None:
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
        if routine.is_repeated:
            for place, name in enumerate(stage.inputs):
                if axes[place] and name not in self._per_task:
                    inputs[place] = _for_each_task(inputs[place], tasks)
        key = routine, tasks, finish
        if key not in self._programs:
            # Copies have no overlaps or gaps, so later inputs can be copied into their layout.
            inputs = [tensor.clone() for tensor in inputs]
            description = repr((routine.module.code, axes, tasks, routine.summed))
            build = partial(_batched_graph, routine, axes, tasks, inputs)
            program = finish(description, build, inputs)
            self._programs[key] = _with_strides(program, inputs)
        return self._programs[key](*inputs)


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
