"""Recording what a function does for one task as a graph of low-level operators."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from metalearn.core.errors import ExecutionError, first_line
from metalearn.core.scope import scope_with
from metalearn.core.task import Task, map_task, task_tensors, with_tensors
from metalearn.core.weights import Weights
from metalearn.execution import torch_internals
from metalearn.execution.cpu import cpu_rewrites
from metalearn.execution.graph.agreement import all_close
from metalearn.execution.graph.editing import interpret, outputs_of
from metalearn.execution.graph.recording import purified, record
from metalearn.execution.graph.repetition import LoopTracer, Repetition
from metalearn.execution.graph.traceable import RefuseReads, require_static
from metalearn.execution.module_state import ModuleState
from metalearn.execution.results import Results, TaskFunction

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TaskGraph:
    """A pure graph that maps (*constants, *state, *task) to (*summed, *listed)."""

    graph: Graph
    constants: list[Tensor]
    summed: list[Any]
    listed: list[str]
    repetitions: list[Repetition]

    def shared_inputs(self, state: ModuleState) -> list[Tensor]:
        return [*self.constants, *state.tensors]

    def results(self, outputs: Sequence[Tensor]) -> Results:
        count = len(self.summed)
        return Results(
            summed=dict(zip(self.summed, outputs[:count], strict=True)),
            listed=dict(zip(self.listed, outputs[count:], strict=True)),
        )


class _Boundary(torch.autograd.Function):
    """Marks where an inner step ends, and on the way back where its adjoint does."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        torch_internals.BOUNDARY()
        return tuple(weight.view_as(weight) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        torch_internals.BOUNDARY()
        return gradients


def _mark_boundary(weights: Weights) -> Weights:
    return dict(zip(weights, _Boundary.apply(*weights.values()), strict=True))


@contextmanager
def _as_traced(state: ModuleState) -> Iterator[None]:
    device = state.tensors[0].device.type
    with (
        # A cast weight from autocast's cache would enter the graph as a constant.
        torch.autocast(device, enabled=torch.is_autocast_enabled(device), cache_enabled=False),
        state.scheduled_as_tensors(),
        cpu_rewrites() if device == "cpu" else nullcontext(),
        scope_with(boundary=_mark_boundary, is_traced=True),
        # On one thread, autograd finishes each step's adjoint before it begins the next.
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """For running a graph, which has autocast's conversions in it already."""
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def _separate_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def checked_trace(function: TaskFunction, state: ModuleState, task: Task, other: Task) -> TaskGraph:
    """Trace on one task, and compare on another. A long loop is unrolled only if it must be."""
    tracer = LoopTracer()
    try:
        graph = _trace(function, state, task, tracer)
        require_agreement(graph, function, state, other)
    except Exception as error:  # the user's code may raise any kind when it uses the step's number
        if not tracer.has_met_loop:
            raise
        log.info("Tracing every inner step, since one cannot stand for all: %s", first_line(error))
        graph = _trace(function, state, task, None)
        require_agreement(graph, function, state, other)
    return graph


def _trace(
    function: TaskFunction, state: ModuleState, task: Task, tracer: LoopTracer | None
) -> TaskGraph:
    # The tracer knows tensors by identity, so two fields must not be one object.
    task = map_task(_separate_leaf, task)
    seen: list[Results] = []

    def run(*inputs: Tensor) -> list[Tensor]:
        with (
            scope_with(long_loop=tracer),
            _as_traced(state),
            torch_internals.libraries_told_of_tracing(),
            RefuseReads(),
        ):
            seen.append(function(with_tensors(task, inputs[len(state.tensors) :])))
        return seen[0].tensors()

    inputs = [*state.tensors, *task_tensors(task)]
    graph, constants = record(run, inputs, require_static)
    # Any other leaf was made by the task itself, so nobody could read its gradient.
    lasting = set(map(id, (*constants, *state.tensors)))
    results = seen[0].with_outside(lambda key: id(key()) in lasting)
    (output,) = graph.find_nodes(op="output")
    nodes = zip((*seen[0].summed, *seen[0].listed), outputs_of(graph), strict=True)
    dropped = seen[0].summed.keys() - results.summed.keys()
    output.args = ([node for key, node in nodes if key not in dropped],)
    with torch.no_grad(), without_autocast(inputs[0].device):
        graph = purified(graph, [*constants, *inputs])
        if tracer is not None:
            tracer.finish()
    return TaskGraph(
        graph=graph,
        constants=constants,
        summed=list(results.summed),
        listed=list(results.listed),
        repetitions=tracer.repetitions if tracer else [],
    )


def require_agreement(
    graph: TaskGraph, function: TaskFunction, state: ModuleState, task: Task
) -> None:
    """Run the function beside its graph, to catch a value that tracing has baked in."""
    task = map_task(_separate_leaf, task)
    with _as_traced(state):
        expected = function(task).with_outside(graph.summed.__contains__)
    with torch.no_grad(), without_autocast(state.tensors[0].device):
        actual = graph.results(
            interpret(graph.graph, *graph.shared_inputs(state), *task_tensors(task))
        )
    if not (
        all_close(actual.summed, expected.summed) and all_close(actual.listed, expected.listed)
    ):
        raise ExecutionError(
            "the traced graph disagrees with the loop, so the code reads a Python value that "
            "changes between tasks or steps; keep that value in a tensor, such as a buffer"
        )
