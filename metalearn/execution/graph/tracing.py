"""Recording what a function does for one task as a graph of low-level operators."""

import logging
import math
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from metalearn.core.devices import deterministic_kernels
from metalearn.core.driver import Diagnostic, Driver
from metalearn.core.errors import ExecutionError, first_line
from metalearn.core.kernels import exact_kernels
from metalearn.core.modes import SharedSwitch
from metalearn.core.scope import current_scope, driven_by
from metalearn.core.task import Task, map_task, task_tensors, with_tensors
from metalearn.core.trees import Weights
from metalearn.execution import torch_internals
from metalearn.execution.cpu import cpu_rewrites
from metalearn.execution.graph.agreement import distance
from metalearn.execution.graph.editing import interpret, is_view, kind_of, outputs_of
from metalearn.execution.graph.recording import purified, record
from metalearn.execution.graph.recurrence import scanned_recurrences
from metalearn.execution.graph.repetition import LoopOperator, LoopTracer
from metalearn.execution.graph.traceable import RefuseReads, require_static
from metalearn.execution.module_state import ModuleState
from metalearn.execution.results import Results, TaskFunction

log = logging.getLogger(__name__)

#: In multiples of the allowance for rounding. More than this is not put down to the device.
_MOST_NOISE = 30


@dataclass(frozen=True, kw_only=True)
class TaskGraph:
    """A pure graph that maps (*constants, *state, *task) to (*summed, *listed)."""

    graph: Graph
    constants: list[Tensor]
    summed: list[Hashable]
    listed: list[str]
    loops: list[LoopOperator]

    @cached_property
    def bytes_written(self) -> int:
        made = (n for n in self.graph.nodes if n.op == "call_function" and not is_view(n))
        return sum(math.prod(k.shape) * k.dtype.itemsize for k in map(kind_of, made) if k)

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


@dataclass(frozen=True, kw_only=True)
class Tracing(Driver):
    """Marks the steps in a graph, and with a ``tracer`` records one step for a whole long loop.

    Attributes:
        diagnostics: The values to check once the graph has run. They join its results.
    """

    tracer: LoopTracer | None
    diagnostics: dict[Diagnostic, Tensor] = field(default_factory=dict)
    is_traced = True

    @property
    def repeat(self) -> LoopTracer | None:
        return self.tracer

    def mark_step(self, weights: Weights) -> Weights:
        return dict(zip(weights, _Boundary.apply(*weights.values()), strict=True))

    def _report(self, message: str, excess: Tensor) -> None:
        self.diagnostics[Diagnostic(message, len(self.diagnostics))] = excess


def _run_as_traced(
    function: TaskFunction, state: ModuleState, task: Task, tracer: LoopTracer | None
) -> Results:
    driver = Tracing(tracer=tracer, first_order=current_scope().driver.first_order)
    device = state.tensors[0].device.type
    with (
        # A cast weight from autocast's cache would enter the graph as a constant.
        torch.autocast(device, enabled=torch.is_autocast_enabled(device), cache_enabled=False),
        state.scheduled_as_tensors(),
        cpu_rewrites() if device == "cpu" else nullcontext(),
        exact_kernels(scanned_recurrences(tracer) if tracer else None),
        driven_by(driver),
        # On one thread, autograd finishes each step's adjoint before it begins the next.
        torch.autograd.set_multithreading_enabled(False),
    ):
        results = function(task)
    return Results(summed=results.summed, listed=results.listed | driver.diagnostics)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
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
        log.info(
            "Tracing every step of a loop, since one cannot stand for all: %s", first_line(error)
        )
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
        own = with_tensors(task, inputs[len(state.tensors) :])
        with torch_internals.LIBRARIES_TOLD_OF_TRACING, RefuseReads():
            seen.append(_run_as_traced(function, state, own, tracer))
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
        loops=tracer.operators if tracer else [],
    )


def require_agreement(
    graph: TaskGraph, function: TaskFunction, state: ModuleState, task: Task
) -> None:
    """Run the function beside its graph, to catch a value that tracing has baked in."""
    task, device = map_task(_separate_leaf, task), state.tensors[0].device

    def run_code() -> Results:
        return _run_as_traced(function, state, task, None).with_outside(graph.summed.__contains__)

    with nullcontext() if device.type == "cpu" else _REPEATABLE:
        expected = run_code()
        with torch.no_grad(), without_autocast(device):
            actual = graph.results(
                interpret(graph.graph, *graph.shared_inputs(state), *task_tensors(task))
            )
        error = _distance(actual, expected)
        # Some kernels of an accelerator have no deterministic form, so the code may differ too.
        noise = _distance(run_code(), expected) if error > 1 and device.type != "cpu" else 0
    if error > max(1, min(10 * noise, _MOST_NOISE)):
        raise ExecutionError(
            "the traced graph disagrees with the loop, so the code reads a Python value that "
            "changes between tasks or steps; keep that value in a tensor, such as a buffer"
        )


@contextmanager
def _repeatable() -> Iterator[None]:
    with warnings.catch_warnings(), deterministic_kernels(full_precision=True):
        warnings.filterwarnings("ignore", ".*deterministic")
        yield


_REPEATABLE = SharedSwitch(_repeatable)


def _distance(actual: Results, expected: Results) -> float:
    return max(distance(actual.summed, expected.summed), distance(actual.listed, expected.listed))
