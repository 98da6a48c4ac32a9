"""How tasks of one shape are run."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from metalearn.core.errors import ExecutionError
from metalearn.core.randomness import seeded_by
from metalearn.core.task import Task, map_task, task_tensors
from metalearn.execution import torch_internals
from metalearn.execution.choice import Work
from metalearn.execution.compiling import compiled, missing_compiler
from metalearn.execution.graph.program import StagedGraph, uncompiled
from metalearn.execution.graph.tracing import (
    Results,
    TaskFunction,
    TaskGraph,
    require_agreement,
    trace_task,
    without_autocast,
)
from metalearn.execution.module_state import ModuleState
from metalearn.inner.context import requesting


class Plan:
    """The graph and the programs that serve one shape of task, while the module stays as it is."""

    def __init__(self, function: TaskFunction, batch: Task, chunk_size: int | None) -> None:
        self.function = function
        self.calls = 0
        self.execution = "loop"
        self.work = Work()
        # An error in the user's code surfaces here, as itself and not as a failure to trace.
        with (
            torch_internals.intercepting_operators(self.work.run_and_count),
            requesting(before_step=self.work.count_step),
        ):
            function(_task_at(batch, 0))
        self.chunk_size = chunk_size or self.work.chunk_limit(task_tensors(batch)[0].device)
        self._graph: TaskGraph | None = None
        self._staged: StagedGraph | None = None

    def run(self, state: ModuleState, batch: Task) -> Results:
        if self.execution == "loop":
            return run_loop(self.function, batch)
        graph = self._graph
        if graph is None or self.is_due_for_review():
            self._graph = None
            graph = graph or trace_task(self.function, state, _task_at(batch, 0))
            require_agreement(graph, self.function, state, _task_at(batch, -1))
            self._graph = graph
        if self.execution == "compiled" and (reason := missing_compiler()):
            raise ExecutionError(reason)
        shared = graph.shared_inputs(state)
        tensors = task_tensors(batch)
        sizes = chunk_sizes(len(tensors[0]), self.chunk_size)
        chunks = zip(*(t.split(sizes) for t in tensors), strict=True) if sizes[1:] else [tensors]
        with torch.no_grad(), without_autocast(shared[-1].device):
            return merged(self._run_chunk(graph, shared, chunk) for chunk in chunks)

    def has_sound_graph(self) -> bool:
        return self._graph is not None

    def is_due_for_review(self) -> bool:
        """At calls 1, 2, 4 and so on, and then at every 1024th, which costs next to nothing."""
        return self.calls.bit_count() == 1 or self.calls % 1024 == 0

    def _run_chunk(
        self, graph: TaskGraph, shared: list[Tensor], chunk: Iterable[Tensor]
    ) -> Results:
        inputs = [*shared, *chunk]
        if self._staged is None:
            _keep_freed_memory()
            self._staged = StagedGraph(graph.graph, len(shared), len(graph.summed))
        finish = compiled if self.execution == "compiled" else uncompiled
        return graph.results(self._staged.run(inputs, len(inputs[-1]), finish))


def _keep_freed_memory() -> None:
    """After it has freed a block this large, glibc keeps twice as much for reuse.

    Until then it hands a chunk's memory back to the system, and the next chunk faults it in again.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8)


def chunk_sizes(count: int, limit: int) -> list[int]:
    """Equal chunks where a fair size divides ``count``, since each size is compiled anew."""
    limit = min(limit, count)
    size = next(size for size in range(limit, 0, -1) if count % size == 0)
    if 2 * size <= limit:
        size = limit
    return [size] * (count // size) + [count % size] * bool(count % size)


def _task_at(batch: Task, place: int) -> Task:
    return map_task(lambda tensor: tensor[place], batch)


def run_loop(function: TaskFunction, batch: Task) -> Results:
    """One task after another: the reference for every other execution."""

    def run(task: Task) -> Results:
        key = int(task.key or 0)  # integers hash faster
        with seeded_by(key):  # for the draws that a graph cannot hold, such as randperm
            results = function(replace(task, key=key))
        listed = {name: value.unsqueeze(0) for name, value in results.listed.items()}
        return Results(summed=results.summed, listed=listed)

    return merged(map(run, batch.unbind()))


def merged(parts: Iterable[Results]) -> Results:
    """Add up each part as it comes, so that memory does not grow with the number of tasks."""
    summed: dict[object, Tensor] = {}
    rows: list[dict[str, Tensor]] = []
    for part in parts:
        for name, value in part.summed.items():
            summed[name] = summed[name] + value if name in summed else value
        rows.append(part.listed)
    if len(rows) == 1:
        return Results(summed=summed, listed=rows[0])
    # A metric that only some tasks report has no mean over all.
    common = [name for name in rows[0] if all(name in row for row in rows)]
    return Results(summed=summed, listed={n: torch.cat([row[n] for row in rows]) for n in common})
