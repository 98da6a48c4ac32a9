"""``check``, its report, and the quick form of it that training runs."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from metalearn.core.driver import Driver
from metalearn.core.errors import (
    ExecutionError,
    GradientError,
    MetalearnError,
    first_line,
    listing,
    require_choice,
)
from metalearn.core.scope import driven_by
from metalearn.core.task import Task, map_task
from metalearn.evaluation.gradient_check.causes import established_causes
from metalearn.evaluation.gradient_check.differences import TOLERANCE, Differences
from metalearn.evaluation.gradient_check.float64 import on_float64_copies, promoting
from metalearn.execution.meta_gradient import MetaGradient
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
        def figure(value: float | str | None, form: str) -> str:
            if value is None:
                return "not compared"
            return value if isinstance(value, str) else form.format(value)

        rows = {
            "Finite differences": figure(self.difference_error, "off by {:.1e}"),
            **{
                f"{name.capitalize()} against the loop": figure(result, "off by {:.1e}")
                for name, result in self.executions.items()
            },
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

_MOST_DIRECTIONS = 24
_EXECUTION_TOLERANCE = 1e-9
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
    """Verify the meta-gradient in float64, near the present weights. No state changes.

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
    tasks = _prepared(algorithm, [task] if isinstance(task, Task) else task)
    report = CheckReport()
    with on_float64_copies(algorithm):
        try:
            _compare_differences(algorithm, tasks[0], report, _MOST_DIRECTIONS)
        except GradientError as error:
            return CheckReport(faults=[str(error)])
        if report.inconclusive == _NOT_REPEATABLE:
            return report
        report.not_adapting = _not_adapting(algorithm, tasks[0])
        with suppress(GradientError):  # a first-order method may have no second order
            orders = (_gradient(algorithm, tasks[:1], first_order=flag) for flag in (True, False))
            report.first_order_distance = _distance(*orders)
        _compare_executions(algorithm, tasks, executions, report)
    return report


def check_quickly(algorithm: Algorithm, task: Task, *, must_pass: bool) -> None:
    """Finite differences along a single direction."""
    report = CheckReport()
    try:
        with on_float64_copies(algorithm):
            _compare_differences(algorithm, _prepared(algorithm, [task])[0], report, 1)
    except MetalearnError:
        raise
    except Exception as error:  # the check is optional, and the user's code may raise any kind
        report.faults.append(f"The meta-gradient cannot be checked in float64: {first_line(error)}")
    if report.inconclusive:
        log.info("The check of the meta-gradient is inconclusive: %s.", report.inconclusive)
    for fault in report.faults:
        if must_pass:
            raise GradientError(fault)
        log.warning("Warning: %s", fault)


def _compare_differences(
    algorithm: Algorithm, task: Task, report: CheckReport, directions: int
) -> None:
    differences = Differences(algorithm, task)
    names, declared = list(differences.parameters), differences.approximations
    if not math.isfinite(differences.value):
        report.faults.append(
            f"The objective is {differences.value}, so it has no gradient to check."
        )
        return
    report.declared = sorted(declared.held | declared.opaque)
    report.no_gradient = [
        n for n, g in differences.gradients.items() if g is None or not g.to_dense().any()
    ]
    if report.no_gradient == names:
        report.faults.append(
            "The meta-gradient of every parameter is zero, so the outer loop would learn nothing "
            "from this task. The loss must change smoothly with the model's output."
        )
        return
    size = math.ceil(len(names) / directions)
    groups = [names[start : start + size] for start in range(0, len(names), size)]
    slopes = [differences.compare(group) for group in groups]
    error = max(slope.error for slope in slopes)
    if error > TOLERANCE and not differences.is_repeatable():
        report.inconclusive = _NOT_REPEATABLE
        return
    report.difference_error = error
    if error <= TOLERANCE or declared.opaque:
        return
    wrong = [
        n for group, slope in zip(groups, slopes, strict=True) if slope.is_wrong for n in group
    ]
    if not wrong:
        report.inconclusive = (
            "the objective is too rough near these weights, from rounding or kinks"
        )
        return
    causes = established_causes(algorithm, task, differences, wrong)
    which = f" of {listing(wrong)}" if directions > 1 else ""
    because = f"The cause is {' and '.join(causes)}." if causes else "Its cause was not found."
    error = max(slope.error for slope in slopes if slope.is_wrong)
    report.faults.append(
        f"The meta-gradient{which} differs from finite differences by {error:.2%}. {because} If "
        "that is meant, use ml.nn.stop_gradient, or mark the function with ml.approximate."
    )


def _compare_executions(
    algorithm: Algorithm, tasks: list[Task], executions: Sequence[str], report: CheckReport
) -> None:
    expected = _gradient(algorithm, tasks)
    for execution in executions:
        try:
            distance = _distance(_gradient(algorithm, tasks, execution), expected)
        except ExecutionError as error:
            report.executions[execution] = f"cannot run ({first_line(error.__cause__ or error)})"
            continue
        report.executions[execution] = distance
        if not distance <= _EXECUTION_TOLERANCE:
            report.faults.append(
                f"The execution {execution!r} is off the loop by {distance:.1e}. Use 'loop', and "
                "look for state that the model or the loss changes as it runs."
            )


class _OwnGradientsOnly(MetaGradient):
    """A check must not add to the ``.grad`` of tensors outside the algorithm."""

    def _add_outside_gradients(self, *arguments: Any) -> None:
        pass


def _gradient(
    algorithm: Algorithm,
    tasks: list[Task],
    execution: str = "loop",
    first_order: bool | None = None,
) -> Tensor:
    with on_float64_copies(algorithm, jitter=0), driven_by(Driver(first_order=first_order)):
        _OwnGradientsOnly(algorithm, execution=execution)(tasks)
        parts = [p * 0 if p.grad is None else p.grad for p in algorithm.parameters()]
        return torch.cat([part.detach().flatten() for part in parts])


def _distance(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp_min(1e-30))


def _not_adapting(algorithm: Algorithm, task: Task) -> list[str]:
    with torch.no_grad(), promoting():
        weights = algorithm.adapt_to(task)
    own = algorithm.model.named_parameters()
    return [f"model.{name}" for name, start in own if torch.equal(weights[name], start)]


def _prepared(algorithm: Algorithm, tasks: Sequence[Task]) -> list[Task]:
    device = next(algorithm.parameters()).device
    keyed = (replace(t, key=place if t.key is None else t.key) for place, t in enumerate(tasks))
    return [map_task(Tensor.detach, task.to(device, torch.float64)) for task in keyed]
