"""Applying a one-task function to many tasks, by the execution that is asked for or chosen."""

import hashlib
import logging
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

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
from metalearn.execution.backends import BACKENDS, BATCHED, COMPILED, LOOP, Backend
from metalearn.execution.grouping import group_by_shape, in_given_order, with_keys
from metalearn.execution.module_state import ModuleState, RetraceWatch
from metalearn.execution.plan import Plan
from metalearn.execution.results import Results, ResultSum, TaskFunction
from metalearn.nn.audit import is_due

log = logging.getLogger(__name__)

_MOST_PLANS = 256
_FEWEST_TASKS = 16
# An algorithm may change its control flow a few times in a run, as MAML++ does.
_MOST_PHASES = 3
_RANDOM_STATE_KEPT = SharedSwitch(random_state_kept)


class OutOfMemory(RunError, torch.OutOfMemoryError):
    """Code that catches torch's own error catches this too."""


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
        execution: str,
        chunk_size: int | None,
        expected_calls: int | None,
        quiet: bool = False,
    ) -> None:
        require_choice("execution", execution, ("auto", *BACKENDS))
        for name, count in (("chunk_size", chunk_size), ("expected_calls", expected_calls)):
            if count is not None:
                require_count(name, count)
        self.execution, self.reason = execution, "asked for by name"
        self._function, self.module = function, module
        self._asked = execution
        self._chunk_size, self._expected_calls = chunk_size, expected_calls or 1
        self.on_progress: Callable[[int], None] = lambda tasks: None
        self._quiet, self._watch = quiet, RetraceWatch()
        self._plans: dict[Hashable, tuple[str, Plan]] = {}
        self._refusals: dict[str, str] = {}
        self._history: dict[str, tuple[int, str]] = {}
        self._switches: dict[str, int] = {}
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
                return LOOP.run(self._function, tasks, self.on_progress)
            groups, results = group_by_shape(tasks), ResultSum()
            for group in groups:
                batch = map_task(_cut_from_its_graph, group.batch)
                if state is None:
                    found = LOOP.run(self._function, batch, self.on_progress)
                else:
                    found = self._run(state, batch, is_ragged=len(groups) > 1)
                if after_group is not None:
                    after_group(group.batch, found)
                results.add(found)
            return in_given_order(results.total(), groups)

    def state_dict(self) -> dict[str, Any]:
        """What ``auto`` has decided. Backends round differently, so a resumed run needs this."""
        return {
            "calls": self._calls,
            "history": dict(self._history) if self._asked == "auto" else {},
            "switches": dict(self._switches),
            "refusals": dict(self._refusals),
            "latest": [self.execution, self.reason],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._asked == "auto":
            self._history, self._refusals = dict(state["history"]), dict(state["refusals"])
            self._switches = dict(state.get("switches", {}))
        if self._asked == "auto" and self._history:
            self._announce(*state["latest"])
        self._calls = state["calls"]

    def _state_to_trace(self) -> ModuleState | None:
        """``None`` if these tasks run in the loop whatever their shape."""
        if self._asked == LOOP.name:
            return None
        state = ModuleState(self.module, self._watch.update(self.module))
        if self._asked == "auto" and self._watch.reason:
            self._announce(LOOP.name, self._watch.reason)
            return None
        return state

    def _run(self, state: ModuleState, batch: Task, *, is_ragged: bool) -> Results:
        key, name = self._identify(state, batch)
        if name not in self._history and len(self._history) >= _MOST_PLANS:
            del self._history[next(iter(self._history))]
        calls, latest = self._history.setdefault(name, (0, LOOP.name))
        is_rare = (
            is_ragged and latest == LOOP.name and (calls + 1) * batch_size(batch) < _FEWEST_TASKS
        )
        if self._asked == "auto" and is_rare:  # measuring it would take longer than running it
            self._history[name] = calls + 1, latest
            if self.execution == "auto":
                self._announce(LOOP.name, "few tasks have the same shape")
            return LOOP.run(self._function, batch, self.on_progress)
        plan = self._plan(key, batch)
        plan.calls, backend = calls + 1, BACKENDS.get(self._asked, BACKENDS[latest])
        if self._asked == "auto" and is_due(plan.calls):
            # Only tasks that have always looked the same can be counted on to come again.
            layouts = {name.partition(":")[0] for name in self._history}
            is_steady = len(layouts) == 1 and len(self._history) <= _MOST_PHASES and not is_ragged
            to_come = self._expected_calls - self._calls + plan.calls if is_steady else 1
            backend = self._choose(backend, plan, batch_size(batch), max(plan.calls, to_come))
            if backend is COMPILED and latest != COMPILED.name:
                early = COMPILED.calls_while_compiling(plan, batch_size(batch))
                self._switches[name] = plan.calls + early
        plan.switch = self._switches.get(name, 0)
        while True:
            self._history[name] = plan.calls, backend.name
            try:
                return backend.run_plan(plan, state, batch, self.on_progress)
            except Exception as error:  # tracers and compilers raise every kind
                if backend is LOOP or _is_out_of_memory(error):
                    raise
                backend = self._step_down(backend, plan, error)

    def _identify(self, state: ModuleState, batch: Task) -> tuple[Hashable, str]:
        """The key of the batch's plan, and a name for it that is the same in every process."""
        tensors = task_tensors(batch)
        differentiable = tuple(tensor.requires_grad for tensor in tensors)
        key = state.signature, task_layout(batch, is_batch=True), differentiable
        if (known := self._plans.get(key)) is not None:
            return key, known[0]
        return key, _name_of(self._watch.settings, batch)

    def _plan(self, key: Hashable, batch: Task) -> Plan:
        if (known := self._plans.get(key)) is None:
            if len(self._plans) >= _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            plan = Plan(self._function, batch, self._chunk_size)
            known = self._plans[key] = _name_of(self._watch.settings, batch), plan
        return known[1]

    def _choose(self, current: Backend, plan: Plan, tasks: int, calls: int) -> Backend:
        """The cheapest backend for the calls to come. It never moves down."""
        candidates = [current, *(b for b in _above(current) if b.name not in self._refusals)]
        seconds = {backend: backend.estimate_seconds(plan, tasks, calls) for backend in candidates}
        pick = min(seconds, key=seconds.__getitem__)
        if pick is not current or self.execution == "auto":
            estimates = ", ".join(f"{b.name} {time:.1f} s" for b, time in seconds.items())
            reason = f"estimates for {calls} x {tasks} tasks: {estimates}"
            if pick is COMPILED and (early := COMPILED.calls_while_compiling(plan, tasks)):
                reason += f"; batched for the next {early} calls, while it compiles"
            self._announce(pick.name, reason)
        return pick

    def _step_down(self, failed: Backend, plan: Plan, error: Exception) -> Backend:
        reason = first_line(error).rstrip(".")
        if place := users_line(traceback.extract_tb(error.__traceback__)):
            reason = f"{reason}, in {place}"
        lower = BATCHED if failed is COMPILED and plan.has_sound_graph() else LOOP
        if self._asked != "auto":
            raise ExecutionError(
                f"The execution {failed.name!r} cannot run this: {reason}. Fix that, or use the "
                f"execution {lower.name!r} or 'auto'."
            ) from error
        self._refusals |= {backend.name: reason for backend in _above(lower)}
        self._announce(lower.name, f"{failed.name} cannot run this: {reason}", logging.WARNING)
        return lower

    def _announce(self, execution: str, reason: str, level: int = logging.INFO) -> None:
        if execution != self.execution and not self._quiet:
            log.log(level, "Execution: %s (%s)", execution, reason)
        self.execution, self.reason = execution, reason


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


def _above(backend: Backend) -> list[Backend]:
    ordered = list(BACKENDS.values())
    return ordered[ordered.index(backend) + 1 :]


def _is_out_of_memory(error: BaseException) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    is_on_cpu = isinstance(error, RuntimeError) and "allocate memory" in str(error)
    return is_on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError)
