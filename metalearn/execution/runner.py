"""Applying a one-task function to many tasks, by the execution that is asked for or chosen."""

import hashlib
import logging
from collections.abc import Hashable
from typing import Any

import torch

from metalearn.core.errors import (
    ExecutionError,
    RunError,
    first_line,
    require_choice,
    require_count,
)
from metalearn.core.hashing import fold
from metalearn.core.task import Task, Tasks, batch_size, task_layout, task_tensors
from metalearn.execution.choice import EXECUTIONS, estimated_seconds
from metalearn.execution.graph.tracing import Results, TaskFunction
from metalearn.execution.grouping import group_by_shape
from metalearn.execution.module_state import ModuleState
from metalearn.execution.plan import Plan, merged, run_loop

log = logging.getLogger(__name__)

_MOST_PLANS = 256
# An algorithm may change its course a few times in a run, as MAML++ does.
_MOST_PHASES = 3


class OutOfMemory(RunError, torch.OutOfMemoryError):
    """Code that catches torch's own error catches this too."""


class Runner:
    """Runs ``function``, which reads ``module``, on each task.

    Attributes:
        execution: The one that ran last.
        reason: Why ``auto`` chose it.
    """

    def __init__(
        self,
        function: TaskFunction,
        module: torch.nn.Module,
        *,
        execution: str,
        chunk_size: int | None,
        expected_calls: int | None,
        quiet: bool = False,
    ) -> None:
        require_choice("execution", execution, ("auto", *EXECUTIONS))
        for name, count in (("chunk_size", chunk_size), ("expected_calls", expected_calls)):
            if count is not None:
                require_count(name, count)
        self.execution, self.reason = execution, "asked for by name"
        self._function, self._module, self._asked = function, module, execution
        self._chunk_size, self._expected_calls = chunk_size, expected_calls or 1
        self._quiet = quiet
        self._plans: dict[Hashable, tuple[str, Plan]] = {}
        self._refusals: dict[str, str] = {}
        self._history: dict[str, tuple[int, str]] = {}
        self._seed, self._calls = torch.initial_seed(), 0

    def __call__(self, tasks: Tasks) -> Results:
        try:
            # How often a graph is traced or reviewed must not show in the global generator.
            with torch.random.fork_rng(devices=[]):
                return self._run_all(tasks)
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
            raise OutOfMemory(
                "Out of memory. Run fewer tasks together with execution.chunk_size=1, or keep no "
                "inner step's activations with execution.recompute=true; in Python these are "
                "chunk_size and recompute."
            ) from error

    def state_dict(self) -> dict[str, Any]:
        """What ``auto`` goes by. Executions round differently, so a resumed run must pick alike."""
        return {
            "calls": self._calls,
            "history": dict(self._history) if self._asked == "auto" else {},
            "refusals": dict(self._refusals),
            "latest": [self.execution, self.reason],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._asked == "auto" and state["history"]:
            self._history, self._refusals = dict(state["history"]), dict(state["refusals"])
            self._announce(*state["latest"])
        self._calls = state["calls"]

    def _run_all(self, tasks: Tasks) -> Results:
        self._calls += 1
        groups = group_by_shape(tasks, fallback_key=fold(self._seed, self._calls))
        if self._asked == "loop":
            results = merged(run_loop(self._function, group.batch) for group in groups)
        else:
            state = ModuleState(self._module)
            results = merged(self._run(state, group.batch, len(groups) > 1) for group in groups)
        if len(groups) == 1:
            return results
        order = torch.tensor([place for group in groups for place in group.places]).argsort()
        listed = {name: rows[order.to(rows.device)] for name, rows in results.listed.items()}
        return Results(summed=results.summed, listed=listed)

    def _run(self, state: ModuleState, batch: Task, is_ragged: bool) -> Results:
        name, plan = self._plan(state, batch)
        if name not in self._history and len(self._history) >= _MOST_PLANS:
            del self._history[next(iter(self._history))]
        calls, plan.execution = self._history.setdefault(name, (0, "loop"))
        plan.calls = calls + 1
        if self._asked != "auto":
            plan.execution = self._asked
        elif plan.is_due_for_review():
            # Only tasks that have always looked the same can be counted on to come again.
            layouts = {name.partition(":")[0] for name in self._history}
            is_steady = len(layouts) == 1 and len(self._history) <= _MOST_PHASES and not is_ragged
            to_come = self._expected_calls - self._calls + plan.calls if is_steady else 1
            self._choose(plan, batch, max(plan.calls, to_come))
        while True:
            self._history[name] = plan.calls, plan.execution
            try:
                return plan.run(state, batch)
            except Exception as error:  # tracers and compilers raise every kind
                if plan.execution == "loop" or _is_out_of_memory(error):
                    raise
                self._step_down(plan, error)

    def _plan(self, state: ModuleState, batch: Task) -> tuple[str, Plan]:
        """The plan, and a name for it that is the same in every process."""
        key = state.signature, task_layout(batch, is_batch=True)
        if key not in self._plans:
            if len(self._plans) >= _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            shapes = batch.ways, [tensor.shape[1:] for tensor in task_tensors(batch)]
            flags = [value for value in state.signature if isinstance(value, bool | float)]
            name = ":".join(
                hashlib.sha256(repr(p).encode()).hexdigest()[:12] for p in (shapes, flags)
            )
            self._plans[key] = name, Plan(self._function, batch, self._chunk_size)
        return self._plans[key]

    def _choose(self, plan: Plan, batch: Task, calls: int) -> None:
        seconds = {
            execution: estimated_seconds(
                execution, plan.work, batch_size(batch), plan.chunk_size, calls
            )
            for execution in EXECUTIONS[EXECUTIONS.index(plan.execution) :]
            if execution == plan.execution or execution not in self._refusals
        }
        pick = min(seconds, key=seconds.__getitem__)
        if pick != plan.execution or self.execution == "auto":
            estimates = ", ".join(f"{name} {time:.1f} s" for name, time in seconds.items())
            self._announce(pick, f"estimates for {calls} x {batch_size(batch)} tasks: {estimates}")
        plan.execution = pick

    def _step_down(self, plan: Plan, error: Exception) -> None:
        failed, reason = plan.execution, first_line(error).rstrip(".")
        lower = "batched" if failed == "compiled" and plan.has_sound_graph() else "loop"
        if self._asked != "auto":
            raise ExecutionError(
                f"The execution {failed!r} cannot run this: {reason}. Mend that, or use the "
                f"execution {lower!r} or 'auto'."
            ) from error
        self._refusals |= dict.fromkeys(EXECUTIONS[EXECUTIONS.index(lower) + 1 :], reason)
        plan.execution = lower
        self._announce(lower, f"{failed} cannot run this: {reason}", logging.WARNING)

    def _announce(self, execution: str, reason: str, level: int = logging.INFO) -> None:
        if execution != self.execution and not self._quiet:
            log.log(level, "Execution: %s (%s)", execution, reason)
        self.execution, self.reason = execution, reason


def _is_out_of_memory(error: BaseException) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    is_on_cpu = isinstance(error, RuntimeError) and "allocate memory" in str(error)
    return is_on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)
