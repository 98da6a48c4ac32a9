"""What is known and cached about tasks of one shape."""

from metalearn.core.modes import InterceptOperators
from metalearn.core.scope import current_scope, driven_by
from metalearn.core.task import Task, map_task, task_tensors
from metalearn.execution.graph.program import StagedGraph
from metalearn.execution.graph.tracing import TaskGraph, checked_trace, require_agreement
from metalearn.execution.module_state import ModuleState
from metalearn.execution.results import TaskFunction
from metalearn.execution.work import Counting, Work
from metalearn.nn.audit import is_due


class Plan:
    """The work of one task, and its graph. Both hold while the module's settings stay the same.

    Attributes:
        calls: How many batches of this shape have come, the present one included.
    """

    def __init__(self, function: TaskFunction, batch: Task, chunk_size: int | None) -> None:
        self.function, self.device = function, task_tensors(batch)[0].device
        self.calls = 0
        self.work = Work()
        # An error in the user's code surfaces here, as itself and not as a failure to trace.
        counting = driven_by(
            Counting(work=self.work, first_order=current_scope().driver.first_order)
        )
        with InterceptOperators(self.work.run_and_count), counting:
            function(_task_at(batch, 0))
        self.chunk_size = chunk_size or self.work.chunk_limit(self.device)
        self._is_size_given = chunk_size is not None
        self._graph: TaskGraph | None = None
        self._staged: StagedGraph | None = None

    def reviewed_graph(self, state: ModuleState, batch: Task) -> TaskGraph:
        """Trace the function if need be, and from time to time compare the graph with it."""
        graph = self._graph
        if graph is None or is_due(self.calls):
            self._graph = None
            if graph is None:
                graph = checked_trace(self.function, state, *(_task_at(batch, n) for n in (0, -1)))
            else:
                require_agreement(graph, self.function, state, _task_at(batch, -1))
            self._graph = graph
        return graph

    def chunk_size_for(self, graph: TaskGraph) -> int:
        """A recurrent layer writes far less as one operator than it did step by step."""
        if self._is_size_given or not graph.loops or self.work.skipped_steps:
            return self.chunk_size
        return max(self.chunk_size, Work(bytes=graph.bytes_written).chunk_limit(self.device))

    def staged_graph(self, graph: TaskGraph, shared_inputs: int) -> StagedGraph:
        if self._staged is None:
            count = len(graph.graph.find_nodes(op="placeholder"))
            axes = [place >= shared_inputs for place in range(count)]
            self._staged = StagedGraph(graph.graph, axes, len(graph.summed))
        return self._staged

    def has_sound_graph(self) -> bool:
        return self._graph is not None


def _task_at(batch: Task, place: int) -> Task:
    return map_task(lambda tensor: tensor[place], batch)
