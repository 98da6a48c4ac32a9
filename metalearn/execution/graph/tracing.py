"""Recording what a function does for one task as a graph of low-level operators."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Graph

from metalearn.core.errors import ExecutionError
from metalearn.core.task import Task, map_task, task_tensors, with_tensors
from metalearn.core.weights import Weights
from metalearn.execution import torch_internals
from metalearn.execution.cpu import shortcuts
from metalearn.execution.graph.agreement import all_close
from metalearn.execution.graph.editing import interpret
from metalearn.execution.graph.recording import purified, record
from metalearn.execution.graph.traceable import RefuseReads, require_static
from metalearn.execution.module_state import ModuleState
from metalearn.inner.context import requesting


@dataclass(frozen=True, kw_only=True)
class Results:
    """Tensors by name. Over many tasks, ``summed`` ones add up and ``listed`` ones are stacked."""

    summed: dict[Any, Tensor]
    listed: dict[str, Tensor]

    def tensors(self) -> list[Tensor]:
        return [*self.summed.values(), *self.listed.values()]


TaskFunction: TypeAlias = Callable[[Task], Results]


@dataclass(frozen=True, kw_only=True)
class TaskGraph:
    """A pure graph that maps (*constants, *state, *task) to (*summed, *listed)."""

    graph: Graph
    constants: list[Tensor]
    summed: list[Any]
    listed: list[str]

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
        shortcuts(),
        requesting(boundary=_mark_boundary),
        # On one thread, autograd finishes each step's adjoint before it begins the next.
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """For running a graph, which has autocast's conversions in it already."""
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def trace_task(function: TaskFunction, state: ModuleState, task: Task) -> TaskGraph:
    # The tracer knows tensors by identity, so two fields must not be one object.
    task = map_task(lambda tensor: tensor.detach().clone(), task)
    seen: list[Results] = []

    def run(*inputs: Tensor) -> list[Tensor]:
        with _as_traced(state), RefuseReads():
            seen.append(function(with_tensors(task, inputs[len(state.tensors) :])))
        return seen[0].tensors()

    inputs = [*state.tensors, *task_tensors(task)]
    graph, constants = record(run, inputs)
    for node in graph.nodes:
        require_static(node)
    with torch.no_grad(), without_autocast(inputs[0].device):
        graph = purified(graph, [*constants, *inputs])
    return TaskGraph(
        graph=graph,
        constants=constants,
        summed=list(seen[0].summed),
        listed=list(seen[0].listed),
    )


def require_agreement(
    graph: TaskGraph, function: TaskFunction, state: ModuleState, task: Task
) -> None:
    """Catch what tracing baked in without a word, by running the function itself beside it."""
    task = map_task(lambda tensor: tensor.detach().clone(), task)
    with _as_traced(state):
        expected = function(task)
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
