"""``check``, and the quick form of it that training runs."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
from torch import Tensor

from metalearn.core.errors import (
    ExecutionError,
    GradientError,
    MetalearnError,
    first_line,
    listing,
    require_choice,
)
from metalearn.core.task import Task
from metalearn.evaluation.gradient_check.differences import TOLERANCE, Differences, noise_like
from metalearn.evaluation.gradient_check.report import CheckReport
from metalearn.evaluation.gradient_check.suspects import suspects
from metalearn.execution.meta_gradient import MetaGradient
from metalearn.inner.context import requesting
from metalearn.learner.algorithm import Algorithm, inside

log = logging.getLogger(__name__)

_MOST_DIRECTIONS = 24
_EXECUTION_TOLERANCE = 1e-9


def check(
    algorithm: Algorithm,
    task: Task | Sequence[Task],
    *,
    executions: Sequence[str] = ("batched", "compiled"),
) -> CheckReport:
    """Verify the meta-gradient in float64, near the present weights. No state changes.

    Args:
        task: One task, or better a list of two: executions are then compared on a task other than
            the one that they traced.
        executions: Those to compare with the loop. Compiling takes most of the time.
    """
    for execution in executions:
        require_choice("An execution", execution, ("batched", "compiled"))
    tasks = _prepared(algorithm, [task] if isinstance(task, Task) else task)
    report = CheckReport()
    with _on_float64_copies(algorithm):
        try:
            _compare_differences(algorithm, tasks[0], report, _MOST_DIRECTIONS)
        except GradientError as error:
            return CheckReport(faults=[str(error)])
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
        with _on_float64_copies(algorithm):
            _compare_differences(algorithm, _prepared(algorithm, [task])[0], report, 1)
    except MetalearnError:
        raise
    except (RuntimeError, TypeError) as error:
        report.faults.append(f"The meta-gradient cannot be checked in float64: {first_line(error)}")
    for fault in report.faults:
        if must_pass:
            raise GradientError(fault)
        log.warning("Warning: %s", fault)


def _compare_differences(
    algorithm: Algorithm, task: Task, report: CheckReport, directions: int
) -> None:
    differences = Differences(algorithm, task)
    names, declared = list(differences.parameters), differences.approximations
    size = math.ceil(len(names) / directions)
    groups = [names[start : start + size] for start in range(0, len(names), size)]
    errors = [differences.error(group) for group in groups]
    report.difference_error = max(errors)
    report.declared = sorted(declared.held | declared.opaque)
    report.no_gradient = [
        n for n, g in differences.gradients.items() if g is None or not g.to_dense().any()
    ]
    if report.difference_error > TOLERANCE and not declared.opaque:
        wrong = [n for group, e in zip(groups, errors, strict=True) if e > TOLERANCE for n in group]
        causes = suspects(algorithm, task) or ["a no_grad block, or a value that is not finite"]
        report.faults.append(
            f"The meta-gradient{f' of {listing(wrong)}' * (directions > 1)} differs from finite "
            f"differences by {report.difference_error:.2%}. Look at {'; '.join(causes)}. If that "
            "is meant, use ml.nn.stop_gradient, or mark the function with ml.approximate."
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


def _gradient(
    algorithm: Algorithm,
    tasks: list[Task],
    execution: str = "loop",
    first_order: bool | None = None,
) -> Tensor:
    with _on_float64_copies(algorithm, jitter=0), requesting(first_order=first_order):
        MetaGradient(algorithm, execution=execution)(tasks)
        parts = [p * 0 if p.grad is None else p.grad for p in algorithm.parameters()]
        return torch.cat([part.detach().flatten() for part in parts])


def _distance(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp_min(1e-30))


def _not_adapting(algorithm: Algorithm, task: Task) -> list[str]:
    with torch.no_grad(), inside(task):
        weights = algorithm.adapt(task.support_x, task.support_y, ways=task.ways)
    own = algorithm.model.named_parameters()
    return [f"model.{name}" for name, start in own if torch.equal(weights[name], start)]


def _prepared(algorithm: Algorithm, tasks: Sequence[Task]) -> list[Task]:
    device = next(algorithm.parameters()).device
    keyed = (replace(t, key=place if t.key is None else t.key) for place, t in enumerate(tasks))
    return [task.to(device, torch.float64) for task in keyed]


@contextmanager
def _on_float64_copies(algorithm: Algorithm, jitter: float = 1e-3) -> Iterator[None]:
    """The same ``Parameter`` objects hold the copies, since a loss may close over them.

    The jitter moves weights that start at exactly 0 off a ReLU's kink.
    """
    generator = torch.Generator().manual_seed(0)
    saved = [(t, t.data, t.grad) for t in (*algorithm.parameters(), *algorithm.buffers())]
    try:
        for tensor, data, _ in saved:
            tensor.grad = None
            tensor.data = data.to(torch.float64 if data.is_floating_point() else None, copy=True)
            if tensor.requires_grad:
                tensor.data += jitter * noise_like(tensor, generator)
        with torch.enable_grad():
            yield
    finally:
        for tensor, data, gradient in saved:
            tensor.grad = None
            tensor.data = data
            tensor.grad = gradient
