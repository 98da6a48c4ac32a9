"""The three ways to run a one-task function on many tasks, and what each costs on a device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from metalearn.core.driver import Diagnostic
from metalearn.core.randomness import seed_for_task
from metalearn.core.task import Task, Tasks, listed, task_tensors
from metalearn.execution.graph.program import Finish, uncompiled
from metalearn.execution.graph.tracing import without_autocast
from metalearn.execution.lanes import in_lanes
from metalearn.execution.module_state import ModuleState
from metalearn.execution.plan import Plan, Work
from metalearn.execution.results import Results, ResultSum, TaskFunction

#: Hears how many more tasks are finished.
Progress: TypeAlias = Callable[[int], None]
_HAND_OVER_SECONDS = 5e-4
#: Lanes pay if a chunk's arithmetic takes this many times as long as Python needs for all lanes.
_MARGIN = 5
#: Lanes with unequal shares may take this many times as long as equal ones would.
_MOST_IDLING = 1.25
#: If the operators write less than this on average, a second thread gains next to nothing.
_BYTES_FOR_ONE_THREAD = 2**15


class Costs(NamedTuple):
    """Estimated seconds. ``auto`` uses these and not timings, so a run's backend never varies."""

    setup: float
    setup_per_operator: float
    per_operator: float
    per_flop: float
    per_byte: float

    def arithmetic_seconds(self, work: Work) -> float:
        return work.flops * self.per_flop + work.bytes * self.per_byte


class Backend(ABC):
    """Runs tasks of one shape.

    Attributes:
        cpu_costs: Fitted to the benchmark's workloads on two cores.
        accelerator_costs: Not measured. They assume about 10 microseconds to launch a kernel,
            10 TFLOP/s of arithmetic and 500 GB/s of memory bandwidth.
    """

    name: ClassVar[str]
    cpu_costs: ClassVar[Costs]
    accelerator_costs: ClassVar[Costs]

    @abstractmethod
    def run_plan(self, plan: Plan, state: ModuleState, batch: Task, progress: Progress) -> Results:
        """Run the plan's function on each task of the batch, tracing it first if need be."""

    def costs_on(self, device: torch.device) -> Costs:
        return self.cpu_costs if device.type == "cpu" else self.accelerator_costs

    def estimate_seconds(self, plan: Plan, tasks: int, calls: int) -> float:
        """The time to set up, and then to run ``calls`` batches of ``tasks`` tasks."""
        return self.setup_seconds(plan) + calls * self.call_seconds(plan, tasks)

    def setup_seconds(self, plan: Plan) -> float:
        costs = self.costs_on(plan.device)
        return costs.setup + self._operators_to_set_up(plan) * costs.setup_per_operator

    def call_seconds(self, plan: Plan, tasks: int) -> float:
        work, costs = plan.work, self.costs_on(plan.device)
        dispatch = self._passes(plan, tasks) * work.operators * costs.per_operator
        return work.repeats * (dispatch + tasks * costs.arithmetic_seconds(work))

    def _passes(self, plan: Plan, tasks: int) -> int:
        return tasks

    def _operators_to_set_up(self, plan: Plan) -> float:
        return plan.work.operators


class Loop(Backend):
    """One task after another: the reference for the other backends."""

    name = "loop"
    cpu_costs = Costs(0.0, 0.0, 1e-5, 1.2e-11, 2e-10)
    accelerator_costs = Costs(0.0, 0.0, 2e-5, 1e-13, 4e-12)

    def run_plan(self, plan: Plan, state: ModuleState, batch: Task, progress: Progress) -> Results:
        return self.run(plan.function, batch, progress)

    @staticmethod
    def run(function: TaskFunction, tasks: Tasks, progress: Progress) -> Results:
        """Run the tasks in turn. This seeds the global generators, and the caller restores them."""
        total = ResultSum()
        for task in listed(tasks):
            task.key = int(task.key or 0)  # integers hash faster
            seed_for_task(task.key)  # for the draws that a graph cannot hold, such as rrelu's
            results = function(task)
            rows = {name: value.unsqueeze(0) for name, value in results.listed.items()}
            total.add(Results(summed=results.summed, listed=rows))
            progress(1)
        return total.total()


class Batched(Backend):
    """Records one task as a graph, and runs that on chunks of tasks."""

    name = "batched"
    cpu_costs = Costs(0.1, 1e-3, 6e-6, 6e-12, 1.7e-10)
    accelerator_costs = Costs(0.1, 1e-3, 1.2e-5, 1e-13, 4e-12)

    def run_plan(self, plan: Plan, state: ModuleState, batch: Task, progress: Progress) -> Results:
        return self._run_in_chunks(plan, state, batch, progress, uncompiled)

    def _run_in_chunks(
        self, plan: Plan, state: ModuleState, batch: Task, progress: Progress, finish: Finish
    ) -> Results:
        graph, total = plan.reviewed_graph(state, batch), ResultSum()
        shared = graph.shared_inputs(state)
        tensors = [t.detach() if t.requires_grad else t for t in task_tensors(batch)]
        lanes, sizes = self._lanes_and_sizes(plan, len(tensors[0]), plan.most_tasks(graph))
        chunks = zip(*(t.split(sizes) for t in tensors), strict=True) if sizes[1:] else [tensors]

        def run(chunk: Sequence[Tensor], size: int) -> Sequence[Tensor]:
            with torch.no_grad(), without_autocast(plan.device):
                return plan.staged.run([*shared, *chunk], size, finish)

        with in_lanes(lanes) as in_order:
            for outputs, size in zip(in_order(run, chunks, sizes), sizes, strict=True):
                results = graph.results(outputs)
                for key in [key for key in results.listed if isinstance(key, Diagnostic)]:
                    key.check(results.listed.pop(key))
                total.add(results)
                progress(size)
        return total.total()

    def _lanes_and_sizes(self, plan: Plan, count: int, most: int) -> tuple[int, list[int]]:
        """One lane for each thread, if the tasks share out evenly and Python would keep up."""
        lanes, work = torch.get_num_threads(), plan.work
        if lanes == 1 or plan.device.type != "cpu":
            return 0, chunk_sizes(count, most)
        size, costs = min(most // lanes, math.ceil(count / lanes)), self.cpu_costs
        dispatch = lanes * (_HAND_OVER_SECONDS + work.operators * costs.per_operator)
        if size * costs.arithmetic_seconds(work) > _MARGIN * dispatch:
            sizes = chunk_sizes(count, size)
            if math.ceil(len(sizes) / lanes) * lanes * sizes[0] <= _MOST_IDLING * count:
                return lanes, sizes
        sizes = chunk_sizes(count, most)
        is_small = sizes[0] * work.bytes < work.operators * _BYTES_FOR_ONE_THREAD
        return int(is_small), sizes

    def _passes(self, plan: Plan, tasks: int) -> int:
        return math.ceil(tasks / plan.chunk_size)


class Compiled(Batched):
    """Compiles the batched graph. Before the plan's ``switch``, that graph runs uncompiled."""

    name = "compiled"
    cpu_costs = Costs(20.0, 2e-2, 1e-6, 6e-12, 7e-11)
    accelerator_costs = Costs(10.0, 4e-2, 4e-6, 1e-13, 1.5e-12)

    def calls_while_compiling(self, plan: Plan, tasks: int) -> int:
        """Enough for three times the compiler's estimate. It works meanwhile only for a CPU."""
        seconds = 3 * self.setup_seconds(plan) * (plan.device.type == "cpu")
        return math.ceil(seconds / BATCHED.call_seconds(plan, tasks))

    def estimate_seconds(self, plan: Plan, tasks: int, calls: int) -> float:
        early = min(self.calls_while_compiling(plan, tasks), calls)
        later = super().estimate_seconds(plan, tasks, calls - early)
        return early * BATCHED.call_seconds(plan, tasks) + later

    def run_plan(self, plan: Plan, state: ModuleState, batch: Task, progress: Progress) -> Results:
        if plan.calls < plan.switch:
            results = self._run_in_chunks(plan, state, batch, progress, plan.libraries.prepare)
            plan.libraries.start_compiling()
            return results
        results = self._run_in_chunks(plan, state, batch, progress, plan.libraries.load)
        while plan.libraries.compile_missing():
            plan.staged.forget_programs()
            results = self._run_in_chunks(plan, state, batch, lambda _: None, plan.libraries.load)
        return results

    def _operators_to_set_up(self, plan: Plan) -> float:
        # Inner steps are compiled once, however many there are.
        return plan.work.operators * min(1, 2 / max(plan.work.steps, 1))


LOOP, BATCHED, COMPILED = Loop(), Batched(), Compiled()
#: By name, from the least set-up to the most.
BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (LOOP, BATCHED, COMPILED)}


def chunk_sizes(count: int, limit: int) -> list[int]:
    """Equal chunks where a fair size divides ``count``, since each size is compiled anew."""
    limit = min(limit, count)
    size = next(size for size in range(limit, 0, -1) if count % size == 0)
    if 2 * size <= limit:
        size = limit
    whole, rest = divmod(count, size)
    return [size] * whole + ([rest] if rest else [])
