"""Applying a one-task function to many tasks, by the execution that is asked for or chosen."""

import hashlib
import logging
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from metalearn.core.devices import random_state_kept
from metalearn.core.errors import (
    ExecutionError,
    RunError,
    first_line,
    require_choice,
    require_count,
)
from metalearn.core.keys import fold
from metalearn.core.modes import SharedSwitch
from metalearn.core.reach import Settings
from metalearn.core.task import Task, Tasks, batch_size, map_task, task_layout, task_tensors
from metalearn.core.wording import setting, users_line
from metalearn.execution import costs
from metalearn.execution.backends import run_batched, run_compiled, run_loop
from metalearn.execution.costs import BATCHED, COMPILED, EXECUTIONS, LOOP
from metalearn.execution.grouping import group_by_shape, in_given_order, with_keys
from metalearn.execution.module_state import ModuleState, RetraceWatch
from metalearn.execution.plan import Plan
from metalearn.execution.results import Results, ResultSum, TaskFunction
from metalearn.nn.audit import is_due

log = logging.getLogger(__name__)

Key = TypeVar("Key")
Entry = TypeVar("Entry")

_MOST_PLANS = 256
_FEWEST_TASKS = 16
# An algorithm may change its control flow a few times in a run, as MAML++ does.
_MOST_PHASES = 3
_RANDOM_STATE_KEPT = SharedSwitch(random_state_kept)


class OutOfMemory(RunError, torch.OutOfMemoryError):
    """Code that catches torch's own error catches this too."""


@dataclass
class _Choice:
    """How the batches of one shape run.

    Attributes:
        calls: How many have come.
        first_compiled: The first of them for which ``compiled`` runs compiled code.
    """

    calls: int = 0
    execution: str = LOOP
    first_compiled: int = 0


class Runner:
    """Runs ``function``, which reads ``module``, on each task.

    Attributes:
        execution: The one that ran last.
        reason: Why ``auto`` chose it.
        module: It may be replaced by a copy between calls.
        on_progress: Is given the number of tasks that each task or chunk has just finished.
    """

    def __init__(
        self,
        function: TaskFunction,
        module: torch.nn.Module,
        *,
        execution: str = "auto",
        chunk_size: int | None = None,
        expected_calls: int | None = None,
        quiet: bool = False,
    ) -> None:
        require_choice("execution", execution, ("auto", *EXECUTIONS))
        for name, count in (("chunk_size", chunk_size), ("expected_calls", expected_calls)):
            require_count(name, count, optional=True)
        self.execution, self.reason = execution, "asked for by name"
        self._function, self.module, self._asked = function, module, execution
        self._chunk_size, self._expected_calls = chunk_size, expected_calls or 1
        self.on_progress: Callable[[int], None] = lambda tasks: None
        self._quiet, self._watch = quiet, RetraceWatch()
        self._plans: dict[Hashable, tuple[str, Plan]] = {}
        self._refusals: dict[str, str] = {}
        self._history: dict[str, _Choice] = {}
        self._seed, self._calls = torch.initial_seed(), 0

    def __call__(
        self, tasks: Tasks, after_group: Callable[[Task, Results], None] | None = None
    ) -> Results:
        """``after_group`` sees each batch of one shape with its results, before they are merged."""
        self._calls += 1
        # How often a graph is traced or reviewed must not show in the global generator.
        with _out_of_memory_explained(), _RANDOM_STATE_KEPT:
            tasks, state = with_keys(tasks, fold(self._seed, self._calls)), self._state_to_trace()
            if state is None and not any(tensor.requires_grad for tensor in task_tensors(tasks)):
                return run_loop(self._function, tasks, self.on_progress)
            groups, results = group_by_shape(tasks), ResultSum()
            for group in groups:
                batch = map_task(_cut_from_its_graph, group.batch)
                if state is None:
                    found = run_loop(self._function, batch, self.on_progress)
                else:
                    found = self._run(state, batch, is_ragged=len(groups) > 1)
                if after_group is not None:
                    after_group(group.batch, found)
                results.add(found)
            return in_given_order(results.total(), groups)

    def state_dict(self) -> dict[str, Any]:
        """What ``auto`` has decided. Backends round differently, so a resumed run needs this."""
        history = self._history if self._asked == "auto" else {}
        return {
            "calls": self._calls,
            "history": {name: astuple(choice) for name, choice in history.items()},
            "refusals": dict(self._refusals),
            "latest": [self.execution, self.reason],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._calls = state["calls"]
        if self._asked == "auto":
            self._history = {name: _Choice(*choice) for name, choice in state["history"].items()}
            self._refusals = dict(state["refusals"])
            if self._history:
                self._announce(*state["latest"])

    def _state_to_trace(self) -> ModuleState | None:
        """``None`` if these tasks run in the loop whatever their shape."""
        if self._asked == LOOP:
            return None
        state = ModuleState(self.module, self._watch.update(self.module))
        if self._asked == "auto" and self._watch.reason:
            self._announce(LOOP, self._watch.reason)
            return None
        return state

    def _run(self, state: ModuleState, batch: Task, *, is_ragged: bool) -> Results:
        differentiable = tuple(tensor.requires_grad for tensor in task_tensors(batch))
        key = state.signature, task_layout(batch, is_batch=True), differentiable
        name, plan = self._plans.get(key) or (_name_of(self._watch.settings, batch), None)
        choice = self._history.get(name) or _keep(self._history, name, _Choice())
        choice.calls += 1
        if self._asked != "auto":
            choice.execution = self._asked
        is_rare = is_ragged and choice.calls * batch_size(batch) < _FEWEST_TASKS
        if choice.execution == LOOP and is_rare:  # measuring it would take longer than running it
            if self.execution == "auto":
                self._announce(LOOP, "few tasks have the same shape")
            return run_loop(self._function, batch, self.on_progress)
        if plan is None:
            plan = Plan(self._function, batch, self._chunk_size)
            _keep(self._plans, key, (name, plan))
        plan.calls = choice.calls
        if self._asked == "auto" and is_due(choice.calls):
            self._choose(choice, plan, batch_size(batch), is_ragged=is_ragged)
        while choice.execution != LOOP:
            try:
                if choice.execution == BATCHED:
                    return run_batched(plan, state, batch, self.on_progress)
                return run_compiled(plan, state, batch, self.on_progress, choice.first_compiled)
            except Exception as error:  # tracers and compilers raise every kind
                if _is_out_of_memory(error):
                    raise
                choice.execution = self._step_down(choice.execution, plan, error)
        return run_loop(self._function, batch, self.on_progress)

    def _choose(self, choice: _Choice, plan: Plan, tasks: int, *, is_ragged: bool) -> None:
        """Take the cheapest execution for the calls to come. It never moves down."""
        # Only tasks that have always looked the same can be counted on to come again.
        layouts = {name.partition(":")[0] for name in self._history}
        is_steady = len(layouts) == 1 and len(self._history) <= _MOST_PHASES and not is_ragged
        calls = choice.calls + max(self._expected_calls - self._calls, 0) * is_steady
        higher = [name for name in _above(choice.execution) if name not in self._refusals]
        names = [choice.execution, *higher]
        seconds = {name: costs.estimate_seconds(name, plan, tasks, calls) for name in names}
        pick = min(seconds, key=seconds.__getitem__)
        if pick == choice.execution and self.execution != "auto":
            return
        estimates = ", ".join(f"{name} {time:.1f} s" for name, time in seconds.items())
        reason = f"estimates for {calls} x {tasks} tasks: {estimates}"
        if pick == COMPILED and (early := costs.calls_while_compiling(plan, tasks)):
            reason += f"; batched for the next {early} calls, while it compiles"
            choice.first_compiled = choice.calls + early
        choice.execution = pick
        self._announce(pick, reason)

    def _step_down(self, failed: str, plan: Plan, error: Exception) -> str:
        reason = first_line(error).rstrip(".")
        if place := users_line(traceback.extract_tb(error.__traceback__)):
            reason = f"{reason}, in {place}"
        lower = BATCHED if failed == COMPILED and plan.has_sound_graph() else LOOP
        if self._asked != "auto":
            raise ExecutionError(
                f"The execution {failed!r} cannot run this: {reason}. Fix that, or use the "
                f"execution {lower!r} or 'auto'."
            ) from error
        self._refusals |= dict.fromkeys(_above(lower), reason)
        self._announce(lower, f"{failed} cannot run this: {reason}", logging.WARNING)
        return lower

    def _announce(self, execution: str, reason: str, level: int = logging.INFO) -> None:
        if execution != self.execution and not self._quiet:
            log.log(level, "Execution: %s (%s)", execution, reason)
        self.execution, self.reason = execution, reason


def _keep(table: dict[Key, Entry], key: Key, entry: Entry) -> Entry:
    """Add an entry, in place of the oldest if the table is full."""
    if len(table) >= _MOST_PLANS:
        del table[next(iter(table))]
    return table.setdefault(key, entry)


def _name_of(settings: Settings, batch: Task) -> str:
    shapes = batch.ways, [tensor.shape[1:] for tensor in task_tensors(batch)]
    flags = [value for _, value in settings.values if isinstance(value, bool | float)]
    return ":".join(hashlib.sha256(repr(p).encode()).hexdigest()[:12] for p in (shapes, flags))


def _cut_from_its_graph(tensor: Tensor) -> Tensor:
    """Detach the data, so that the code that produced it gets one backward pass for all tasks."""
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


@contextmanager
def _out_of_memory_explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        raise OutOfMemory(
            f"Out of memory. Run fewer tasks together with {setting('execution.chunk_size', 1)}, "
            f"or keep no inner step's activations with {setting('execution.recompute', True)}."
        ) from error


def _above(execution: str) -> tuple[str, ...]:
    return EXECUTIONS[EXECUTIONS.index(execution) + 1 :]


def _is_out_of_memory(error: BaseException) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    is_on_cpu = isinstance(error, RuntimeError) and "allocate memory" in str(error)
    return is_on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)
