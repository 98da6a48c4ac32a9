"""Finding the task and the inner step at which adaptation diverged."""

import logging
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from metalearn.core.errors import NotFiniteError
from metalearn.core.gradients import grad
from metalearn.core.kernels import in_task
from metalearn.core.task import Task, task_tensors
from metalearn.core.trees import Weights
from metalearn.core.wording import setting
from metalearn.evaluation.by_step import RecordsMetrics
from metalearn.evaluation.estimates import Scores
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.gradient_based import GradientBased
from metalearn.learner.losses import total

log = logging.getLogger(__name__)

#: A query loss that rises by this many times its usual size has diverged.
_BLOWN_UP = 1000


def support_loss(algorithm: Algorithm, task: Task, weights: Weights) -> Tensor:
    """What the inner loop minimises."""
    x, y = task.support_x, task.support_y
    with in_task(task), torch.enable_grad():  # an objective may differentiate by its input
        if isinstance(algorithm, GradientBased):  # it may have a support loss of its own
            loss = algorithm.make_support_set(x, y, ways=task.ways).loss(weights)
        else:
            loss = algorithm.loss(weights, x, y)
    return loss.detach()


def has_diverged(before: Tensor, after: Tensor) -> Tensor:
    """Whether adaptation has raised the support loss by more than a tenth, or made it NaN."""
    return ~(after <= before + 0.1 * before.abs() + 1e-6)


def diagnose_step(algorithm: Algorithm, tasks: dict[int, Task], step: int) -> NotFiniteError:
    """The error for an outer step that was not finite. It runs the tasks again, one by one."""
    start = f"Outer step {step} was not taken, as its loss or gradient is not finite"
    for number, task in tasks.items():
        if cause := _cause(algorithm, task):
            return NotFiniteError(f"{start}: in training task {number}, {cause}.")
    return NotFiniteError(f"{start}: the sum over its tasks overflows. {_inner_fix()}.")


def report_divergence(scores: Scores, which_tasks: str, required: Collection[str]) -> None:
    """Raise if a ``required`` metric ends up not finite. Warn of any other loss that diverges."""

    def message(problem: str, is_bad: Tensor) -> str:
        task, step = is_bad.nonzero()[0].tolist()
        return (
            f"{problem} in {int(is_bad.any(1).sum())} of the {which_tasks} tasks, first in task "
            f"{task} after inner step {step}. {_inner_fix()}, or look for extreme values in the "
            "held-out data."
        )

    for name in filter(scores.__contains__, required):
        if (is_bad := ~scores[name].isfinite())[:, -1].any():
            raise NotFiniteError(message(f"The {name} is not finite", is_bad & is_bad[:, -1:]))
    losses, start = scores["loss"], scores["loss"][:, :1]
    usual = start.abs().maximum(start.abs().nanmedian())
    is_large = (losses - start > _BLOWN_UP * usual) & (usual > 0)
    if (is_bad := ~losses.isfinite()).any():
        log.warning("Warning: the loss %s", message("is not finite", is_bad))
    elif (is_bad := is_large & is_large[:, -1:]).any():
        log.warning("Warning: the loss %s", message(f"grows more than {_BLOWN_UP}-fold", is_bad))


def _inner_fix() -> str:
    return f"Lower {setting('algorithm.lr')}, or set {setting('algorithm.clip_norm')}"


def _cause(algorithm: Algorithm, task: Task) -> str | None:
    found = algorithm.recorded_metrics(task, None) if isinstance(algorithm, RecordsMetrics) else {}
    if not _is_finite(found.values()):
        return f"the policy diverges as it adapts. {_inner_fix()}"
    if not _is_finite(task_tensors(task)):
        return "the data is not finite, before inner step 1. Remove or replace those values"
    objective = total(algorithm.objective(task).losses)
    with in_task(task):
        *path, final = algorithm.weights_by_step(task)
        path = [] if algorithm.steps is None else path  # a closed form computes no support loss
        losses = [algorithm.loss(weights, task.support_x, task.support_y) for weights in path]
    steps = max(len(path), 1)
    if losses and not _is_finite(losses[:1]):
        fix = f"Lower {setting('optimizer.lr')}, or look for extreme data, a log or a division"
        return f"the support loss is {losses[0].item()} at inner step 1 of {steps}. {fix}"
    for number, weights in enumerate([*path[1:], final], start=1):
        if not _is_finite([*weights.values(), *losses[number : number + 1]]):
            return f"inner step {number} of {steps} diverges. {_inner_fix()}"
    if not _is_finite([objective]):
        return f"the query loss is {objective.item()} after inner step {steps}. {_inner_fix()}"
    trainable = [parameter for parameter in algorithm.parameters() if parameter.requires_grad]
    if _is_finite(g.to_dense() for g in grad(objective, trainable, unused="zeros")):
        return None
    fix = f"{_inner_fix()}, or look for a root or a norm of 0 in the model or the loss"
    return f"the loss is finite after inner step {steps}, but its gradient is not. {fix}"


@torch.no_grad()
def _is_finite(tensors: Iterable[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)
