"""The three ways to run a one-task function on many tasks."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from metalearn.core.driver import Diagnostic
from metalearn.core.randomness import seed_for_task
from metalearn.core.task import Task, Tasks, listed, task_tensors
from metalearn.execution.costs import BATCHED, COMPILED
from metalearn.execution.graph.program import Finish, uncompiled
from metalearn.execution.graph.tracing import without_autocast
from metalearn.execution.lanes import in_lanes, lanes_and_sizes
from metalearn.execution.module_state import ModuleState
from metalearn.execution.plan import Plan
from metalearn.execution.results import Results, ResultSum, TaskFunction

#: Hears how many more tasks are finished.
Progress: TypeAlias = Callable[[int], None]


def run_loop(function: TaskFunction, tasks: Tasks, progress: Progress) -> Results:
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


def run_batched(
    plan: Plan, state: ModuleState, batch: Task, progress: Progress, finish: Finish = uncompiled
) -> Results:
    """Run the graph of one task on chunks of the batch."""
    graph, total = plan.reviewed_graph(state, batch), ResultSum()
    shared = graph.shared_inputs(state)
    tensors = [t.detach() if t.requires_grad else t for t in task_tensors(batch)]
    execution = BATCHED if finish is uncompiled else COMPILED
    lanes, sizes = lanes_and_sizes(execution, plan, len(tensors[0]), plan.most_tasks(graph))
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


def run_compiled(
    plan: Plan, state: ModuleState, batch: Task, progress: Progress, first_call: int
) -> Results:
    """Before ``first_call`` the graph runs uncompiled, while another process compiles it."""
    if plan.calls < first_call:
        results = run_batched(plan, state, batch, progress, plan.libraries.prepare)
        plan.libraries.start_compiling()
        return results
    results = run_batched(plan, state, batch, progress, plan.libraries.load)
    # A stage is compiled for the strides of its inputs, which only running the graph shows.
    while plan.libraries.compile_missing():
        plan.staged.forget_programs()
        results = run_batched(plan, state, batch, lambda _: None, plan.libraries.load)
    return results
