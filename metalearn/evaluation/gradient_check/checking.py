"""``check``, its report, and the quick form of it that training runs."""

import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from metalearn.core.driver import Driver
from metalearn.core.errors import (
    ExecutionError,
    GradientError,
    NotFiniteError,
    first_line,
    listing,
    require_choice,
)
from metalearn.core.gradients import grad
from metalearn.core.scope import driven_by
from metalearn.core.task import Task, map_task
from metalearn.core.trees import byte_size
from metalearn.core.wording import setting
from metalearn.evaluation.gradient_check.differences import TOLERANCE, Differences
from metalearn.evaluation.gradient_check.float64 import Promote, in_float64, precise_objective
from metalearn.execution.results import Results
from metalearn.execution.runner import Runner
from metalearn.learner.algorithm import Algorithm


@dataclass(kw_only=True)
class CheckReport:
    """True if there are no faults. Print it to see all the findings.

    Attributes:
        faults: What is wrong, each with its cause if the check has established one.
        inconclusive: Why finite differences could neither confirm nor refute the gradient.
        declared: The approximations that were made on purpose.
        difference_error: The largest relative distance from finite differences.
        executions: For each, its relative distance from the loop, or why it cannot run.
        first_order_distance: Between the first-order and the second-order gradient, relative to the
            second.
        no_gradient: The parameters that get no meta-gradient.
        not_adapting: The parameters that the inner loop leaves unchanged.
    """

    faults: list[str] = field(default_factory=list)
    inconclusive: str | None = None
    declared: list[str] = field(default_factory=list)
    difference_error: float | None = None
    executions: dict[str, float | str] = field(default_factory=dict)
    first_order_distance: float | None = None
    no_gradient: list[str] = field(default_factory=list)
    not_adapting: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.faults

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        def figure(value: float | str | None, form: str = "off by {:.1e}") -> str:
            return form.format(value) if isinstance(value, float) else str(value or "not compared")

        rows = {
            "Finite differences": figure(self.difference_error),
            **{f"{n.title()} against the loop": figure(v) for n, v in self.executions.items()},
            "First against second order": figure(self.first_order_distance, "{:.1%} apart"),
            "Declared approximations": listing(self.declared) or "none",
            "Without a gradient": listing(self.no_gradient, limit=30) or "none",
            "Not adapting": listing(self.not_adapting, limit=30) or "none",
        }
        lines = [f"{label + ':':29}{text}" for label, text in rows.items()]
        verdict = [f"FAULT: {fault}" for fault in self.faults]
        if self.inconclusive:
            verdict.append(f"Finite differences are inconclusive: {self.inconclusive}.")
        if self.difference_error is None and verdict:
            return "\n".join(verdict)
        return "\n".join(lines + (verdict or ["No fault found."]))


log = logging.getLogger(__name__)

_MOST_DIRECTIONS, _MOST_FROZEN_BYTES, _EXECUTION_TOLERANCE = 24, 2**26, 1e-9
_ALL_ZERO = (
    "The meta-gradient of every parameter is zero, so the outer loop would learn nothing. The "
    "loss must change smoothly with the model's output."
)
_NOT_REPEATABLE = (
    "the objective gives another value each time for the same weights; draw its random numbers "
    "with torch, and keep no state in it"
)


def check(
    algorithm: Algorithm,
    task: Task | Sequence[Task],
    *,
    executions: Sequence[str] = ("batched", "compiled"),
) -> CheckReport:
    """Verify the meta-gradient in float64, near the present weights, which stay as they are.

    Args:
        algorithm: The algorithm to check.
        task: One task, or better a list of two: executions are then compared on a task other than
            the one that they traced.
        executions: Those to compare with the loop. Compiling takes most of the time.

    Examples:
        >>> import torch
        >>> import metalearn as ml
        >>> maml = ml.MAML(ml.models.MLP(1, 1), loss=torch.nn.functional.mse_loss)
        >>> check(maml, ml.tasks.Sinusoids().task("train", 0), executions=[]).ok
        True
    """
    for execution in executions:
        require_choice("An execution", execution, ("batched", "compiled"))
    given = [task] if isinstance(task, Task) else task
    tasks = [_prepared(algorithm, each, key) for key, each in enumerate(given)]
    with in_float64(algorithm) as precise:
        try:
            report = _compare_differences(precise, tasks[0], _MOST_DIRECTIONS)
        except GradientError as error:
            return CheckReport(faults=[str(error)])
        if report.inconclusive == _NOT_REPEATABLE:
            return report
        with torch.no_grad(), Promote():
            adapted, own = precise.adapt_to(tasks[0]), precise.model.named_parameters()
        report.not_adapting = [f"model.{name}" for name, start in own if start.equal(adapted[name])]
        with suppress(GradientError):  # a first-order method may have no second order
            orders = (_gradient(precise, tasks[:1], "loop", flag) for flag in (True, False))
            report.first_order_distance = _distance(*orders)
        expected = _gradient(precise, tasks, "loop")
        for name in executions:
            try:
                report.executions[name] = off = _distance(_gradient(precise, tasks, name), expected)
            except ExecutionError as error:
                report.executions[name] = f"cannot run ({first_line(error.__cause__ or error)})"
                continue
            if not off <= _EXECUTION_TOLERANCE:
                report.faults.append(
                    f"The execution {name!r} is off the loop by {off:.1e}. Use 'loop', and look "
                    "for state that the model or the loss changes as it runs."
                )
    return report


def check_quickly(algorithm: Algorithm, tasks: Iterable[Task], mode: str) -> None:
    """Finite differences along a single direction. ``mode`` is ``Trainer``'s ``check``.

    A fault must show on two tasks, so that a chance run of kinks stops no run. A gradient of zero
    must show on all, since a hinge loss or a sparse reward gives that on some.
    """
    frozen = byte_size([p for p in algorithm.parameters() if not p.requires_grad])
    if mode != "error" and frozen > _MOST_FROZEN_BYTES:
        log.info("Skipping the gradient check, since it would copy the frozen weights.")
        return
    faults: list[str] = []
    try:
        for task in tasks:  # drawn outside the block, which may change the algorithm's weights
            with in_float64(algorithm) as precise:
                report = _compare_differences(precise, _prepared(algorithm, task, 0), 1)
            faults += [fault for fault in report.faults if fault != _ALL_ZERO]
            if len(faults) == 2 or (report.ok and not faults):
                break
    except Exception as error:  # the user's code may raise any kind in float64
        message = f"meta-gradient cannot be checked in float64: {first_line(error)}"
        if mode == "error":
            raise GradientError(f"The {message}") from error
        report = CheckReport(inconclusive=f"the {message}".rstrip("."))
    if report.inconclusive:
        log.info("The check of the meta-gradient is inconclusive: %s.", report.inconclusive)
    elif report.faults and mode == "warn":
        log.warning("Warning: %s", report.faults[0])
    elif report.faults:
        way_out = f"To train anyway, set {setting('trainer.check', 'skip')}."
        raise GradientError(f"{report.faults[0]} {way_out}")


def _compare_differences(algorithm: Algorithm, task: Task, directions: int) -> CheckReport:
    differences = Differences(algorithm, task)
    if not math.isfinite(differences.value):
        raise NotFiniteError(f"The objective is {differences.value}, so it has no gradient.")
    names, declared = list(differences.parameters), differences.approximations
    zero = [n for n, g in differences.gradients.items() if g is None or not g.to_dense().any()]
    report = CheckReport(declared=sorted(declared.held | declared.opaque), no_gradient=zero)
    if zero == names:
        return replace(report, faults=[_ALL_ZERO])
    size = math.ceil(len(names) / directions)
    groups = [tuple(names[start : start + size]) for start in range(0, len(names), size)]
    slopes = {group: differences.compare(group) for group in groups}
    error = max(slope.error for slope in slopes.values())
    if error > TOLERANCE and not differences.is_repeatable():
        return replace(report, inconclusive=_NOT_REPEATABLE)
    report.difference_error = error
    if error <= TOLERANCE or declared.opaque:
        return report
    if not (wrong := [n for group, slope in slopes.items() if slope.is_wrong for n in group]):
        return replace(report, inconclusive="rounding or kinks make the objective too rough here")
    causes, which = differences.causes(wrong), f" of {listing(wrong)}" if directions > 1 else ""
    because = f"The cause is {' and '.join(causes)}." if causes else "Its cause was not found."
    error = max(slope.error for slope in slopes.values() if slope.is_wrong)
    report.faults.append(
        f"The meta-gradient{which} differs from finite differences by {error:.2%}. {because} If "
        "that is meant, use ml.nn.stop_gradient, or mark the function with ml.approximate."
    )
    return report


def _gradient(
    algorithm: Algorithm, tasks: list[Task], execution: str, first_order: bool | None = None
) -> Tensor:
    """The sum over the tasks. Unlike ``MetaGradient``, this writes to no ``.grad`` or buffer."""
    trainable = {name: p for name, p in algorithm.named_parameters() if p.requires_grad}

    def one_task(task: Task) -> Results:
        objective = precise_objective(algorithm, task)
        found = grad(objective, trainable, retain_graph=True, unused="zeros")
        return Results(summed={n: g.to_dense().detach() for n, g in found.items()}, listed={})

    runner = Runner(one_task, algorithm, execution=execution, chunk_size=None, expected_calls=1)
    with driven_by(Driver(first_order=first_order)):
        return torch.cat([summed.flatten() for summed in runner(tasks).summed.values()])


def _distance(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp_min(1e-30))


def _prepared(algorithm: Algorithm, task: Task, key: int) -> Task:
    task = replace(task, key=key if task.key is None else task.key)
    return map_task(Tensor.detach, task.to(next(algorithm.parameters()).device, torch.float64))
