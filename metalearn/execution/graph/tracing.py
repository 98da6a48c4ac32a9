"""Recording one task as a graph of operators, and checking that graph against the code."""

import logging
import math
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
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
from metalearn.core.trees import Weights, layout_of
from metalearn.execution import torch_internals
from metalearn.execution.cpu import cpu_rewrites
from metalearn.execution.graph.editing import interpret, is_view, kind_of, outputs_of
from metalearn.execution.graph.recording import RefuseReads, purified, record, require_static
from metalearn.execution.graph.repetition import LoopOperator, LoopTracer
from metalearn.execution.graph.scanning import scanned_recurrences
from metalearn.execution.module_state import ModuleState
from metalearn.execution.results import Results, TaskFunction

log = logging.getLogger(__name__)

#: The largest ``_distance`` that an accelerator's nondeterministic kernels may explain.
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
    """Marks the end of an inner step in the trace, and the end of its backward pass."""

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

    def require(self, condition: Tensor, message: str) -> None:
        has_failed = condition.logical_not().float()
        self.diagnostics[Diagnostic(message, len(self.diagnostics))] = has_failed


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
    # Drop the gradients of tensors that the task itself made, since no caller can read them.
    lasting = set(map(id, (*constants, *state.tensors)))
    results = seen[0].with_outside(lambda key: id(key()) in lasting)
    nodes = zip((*seen[0].summed, *seen[0].listed), outputs_of(graph), strict=True)
    dropped = seen[0].summed.keys() - results.summed.keys()
    graph.output_node().args = ([node for key, node in nodes if key not in dropped],)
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
    return max(_error(actual.summed, expected.summed), _error(actual.listed, expected.listed))


def _error(actual: Mapping[Hashable, Tensor], expected: Mapping[Hashable, Tensor]) -> float:
    """The largest difference, where 1 is what rounding may cause.

    All tensors share one scale, since a gradient that should be zero is only rounding error.
    """
    if layout_of(actual) != layout_of(expected):
        return math.inf
    floats = {n: value for n, value in expected.items() if value.is_floating_point()}
    scale = max([1e-300, *map(_largest, floats.values())])
    allowed = {n: 10 * torch.finfo(value.dtype).eps ** 0.5 * scale for n, value in floats.items()}
    gaps = {n: (actual[n] - value).abs().nan_to_num() for n, value in floats.items()}
    return max((_largest(gaps[name]) / allowed[name] for name in floats), default=0.0)


def _largest(tensor: Tensor) -> float:
    return tensor.abs().nan_to_num(posinf=0).max().item() if tensor.numel() else 0.0
