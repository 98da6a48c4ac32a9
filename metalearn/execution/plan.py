"""What is known about tasks of one shape: the work that one takes, and its traced graph."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from metalearn.core.devices import free_bytes
from metalearn.core.driver import Carried, Driver, LongLoop
from metalearn.core.modes import Args, InterceptOperators, Kwargs, Operator
from metalearn.core.scope import current_scope, driven_by
from metalearn.core.task import Task, map_task, task_tensors
from metalearn.core.trees import Weights, byte_size
from metalearn.execution.compiling import Libraries
from metalearn.execution.graph.program import StagedGraph
from metalearn.execution.graph.tracing import TaskGraph, checked_trace, require_agreement
from metalearn.execution.module_state import ModuleState
from metalearn.execution.results import TaskFunction
from metalearn.inner.replay import default_checkpoints
from metalearn.nn.audit import is_due

aten = torch.ops.aten

#: What a chunk's tasks may write in all on a CPU. Most of it is freed again at once.
_CPU_CHUNK_BYTES, _MOST_CPU_CHUNK_BYTES = 2**27, 2**31
#: An operator that writes less than this spends much of its time starting and joining threads.
_BYTES_FOR_THREADS = 2**20
_USUAL_DEVICE_BYTES = 2**33


@dataclass
class Work:
    """What one task takes, counted while it runs in the loop.

    Attributes:
        skipped_steps: The steps of long inner loops, which are not run or counted.
        state_bytes: The memory for the states of those steps.
    """

    operators: int = 0
    flops: int = 0
    bytes: int = 0
    boundaries: int = 0
    skipped_steps: int = 0
    state_bytes: int = 0

    @property
    def steps(self) -> int:
        """An inner loop has one more boundary than it has steps."""
        return max(self.boundaries - 1, 0)

    @property
    def repeats(self) -> float:
        """How many times the counted work the whole task is."""
        return 1 + self.skipped_steps / max(self.steps - 1, 1)

    def skip_steps(self, loop: LongLoop) -> Carried:
        self.skipped_steps += len(loop.steps)
        kept = default_checkpoints(len(loop.steps)) if loop.recompute else len(loop.steps)
        self.state_bytes += kept * byte_size(loop.start) * loop.keep_graph
        return loop.start

    def run_and_count(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        result = operator(*args, **kwargs)
        self.operators += 1
        if not operator.is_view:
            self.bytes += byte_size(result)
        packet = operator.overloadpacket
        if packet in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
            self.flops += 2 * result.numel() * args[-1].shape[-2]
        elif packet is aten.convolution:
            self.flops += 2 * result.numel() * args[1][0].numel()
        elif packet is aten.convolution_backward:
            self.flops += 2 * args[0].numel() * args[2][0].numel() * sum(args[-1][:2])
        return result

    def chunk_limit(self, device: torch.device) -> int:
        """On an accelerator, a chunk may write up to half of the free memory."""
        budget = _CPU_CHUNK_BYTES
        if not self.state_bytes:
            budget = min(max(budget, self.operators * _BYTES_FOR_THREADS), _MOST_CPU_CHUNK_BYTES)
        if device.type != "cpu":
            # A power of two, so that a resumed run most likely gets the same chunks.
            budget = 1 << max((free_bytes(device) or _USUAL_DEVICE_BYTES).bit_length() - 2, 0)
        each = max(self.bytes + self.state_bytes, 1)
        # Two tasks keep two lanes busy, which is worth more memory.
        return max(budget // each, 2 if device.type == "cpu" and each <= 2 * budget else 1)


@dataclass(frozen=True, kw_only=True)
class Counting(Driver):
    """Counts the steps, and skips most of those of a long loop."""

    work: Work

    @property
    def repeat(self) -> Callable[[LongLoop], Carried]:
        return self.work.skip_steps

    def mark_step(self, weights: Weights) -> Weights:
        self.work.boundaries += 1
        return super().mark_step(weights)

    def require(self, condition: torch.Tensor, message: str) -> None:
        """Values mean nothing after steps were skipped."""


class Plan:
    """The work of one task, and its graph. Both hold while the module's settings stay the same.

    Attributes:
        calls: How many batches of this shape have come, the present one included.
    """

    def __init__(self, function: TaskFunction, batch: Task, chunk_size: int | None) -> None:
        self.function, self.device = function, task_tensors(batch)[0].device
        self.calls, self.work = 0, Work()
        # An error in the user's code surfaces here, as itself and not as a failure to trace.
        counting = driven_by(
            Counting(work=self.work, first_order=current_scope().driver.first_order)
        )
        with InterceptOperators(self.work.run_and_count), counting:
            function(_task_at(batch, 0))
        self.chunk_size = chunk_size or self.work.chunk_limit(self.device)
        self._is_size_given = chunk_size is not None
        self._graph: TaskGraph | None = None
        self.libraries = Libraries()

    def reviewed_graph(self, state: ModuleState, batch: Task) -> TaskGraph:
        """Trace the function if need be, and from time to time compare the graph with it."""
        graph = self._graph
        if graph is None or is_due(self.calls):
            self._graph = None
            if graph is None:
                graph = checked_trace(self.function, state, *(_task_at(batch, n) for n in (0, -1)))
                axes = [False] * len(graph.shared_inputs(state)) + [True] * len(task_tensors(batch))
                self.staged = StagedGraph(graph.graph, axes, len(graph.summed))
            else:
                require_agreement(graph, self.function, state, _task_at(batch, -1))
            self._graph = graph
        return graph

    def most_tasks(self, graph: TaskGraph) -> int:
        """How many may run at once. A recurrent layer writes far less as one operator."""
        if self._is_size_given or not graph.loops or self.work.skipped_steps:
            return self.chunk_size
        return max(self.chunk_size, Work(bytes=graph.bytes_written).chunk_limit(self.device))

    def has_sound_graph(self) -> bool:
        return self._graph is not None


def _task_at(batch: Task, place: int) -> Task:
    return map_task(lambda tensor: tensor[place], batch)
