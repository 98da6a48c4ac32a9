"""Finding the task and the inner step at which adaptation diverged."""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor

from metalearn.core.errors import NotFiniteError
from metalearn.core.gradients import grad
from metalearn.core.kernels import in_task
from metalearn.core.task import Task, task_tensors
from metalearn.core.wording import setting
from metalearn.evaluation.by_step import RecordsMetrics
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import total

log = logging.getLogger(__name__)

#: A query loss that rises by this many times its usual size has diverged.
_BLOWN_UP = 1000


def diagnose_step(algorithm: Algorithm, tasks: dict[int, Task], step: int) -> NotFiniteError:
    """The error for an outer step that was not finite. It runs the tasks again, one by one."""
    start = f"Outer step {step} was not taken, as its loss or gradient is not finite"
    sizes = {}
    for number, task in tasks.items():
        cause, sizes[number] = _cause(algorithm, task)
        if cause:
            return NotFiniteError(f"{start}: in training task {number}, {cause}.")
    return NotFiniteError(
        f"{start}: the sum overflows. Training task {max(sizes, key=sizes.__getitem__)} has the "
        f"largest gradient, after inner step {algorithm.default_steps()}. {_inner_fix()}."
    )


def warn_of_divergence(losses: Tensor, which_tasks: str) -> None:
    """``losses`` has a row for each task and a column for each inner step."""
    start = losses[:, :1]
    usual = start.abs().maximum(start.abs().nanmedian())
    has_blown_up = (losses - start > _BLOWN_UP * usual) & (usual > 0)
    for problem, is_bad in (
        ("is not finite", ~losses.isfinite()),
        (f"grows more than {_BLOWN_UP}-fold", has_blown_up & has_blown_up[:, -1:]),
    ):
        if len(places := is_bad.nonzero()):
            task, step = places[0].tolist()
            log.warning(
                "Warning: the loss %s in %d of the %s tasks, first in task %d after inner step "
                "%d. %s, or look for extreme values in the held-out data.",
                *(problem, len(places[:, 0].unique()), which_tasks, task, step, _inner_fix()),
            )
            return


def _inner_fix() -> str:
    return f"Lower {setting('algorithm.lr')}, or set {setting('algorithm.clip_norm')}"


def _cause(algorithm: Algorithm, task: Task) -> tuple[str | None, float]:
    recorded = (
        algorithm.recorded_metrics(task, None) if isinstance(algorithm, RecordsMetrics) else {}
    )
    if recorded and not _is_finite(recorded.values()):
        return f"the policy diverges as it adapts. {_inner_fix()}", 0
    if not _is_finite(task_tensors(task)):
        return "the data is not finite, before inner step 1. Remove or replace those values", 0
    objective = total(algorithm.objective(task).losses)
    with in_task(task):
        *path, final = algorithm.weights_by_step(task)
        if algorithm.steps is None:  # a closed-form method never sees the unadapted loss
            path = []
        losses = [algorithm.loss(weights, task.support_x, task.support_y) for weights in path]
    steps = max(len(path), 1)
    if losses and not _is_finite(losses[:1]):
        fix = (
            f"Lower {setting('optimizer.lr')}, or look for extreme data, or a log or a division in "
            "the loss"
        )
        return f"the support loss is {losses[0].item()} at inner step 1 of {steps}. {fix}", 0
    for number, weights in enumerate([*path[1:], final], start=1):
        if not _is_finite([*weights.values(), *losses[number : number + 1]]):
            return f"inner step {number} of {steps} diverges. {_inner_fix()}", 0
    if not _is_finite([objective]):
        return f"the query loss is {objective.item()} after inner step {steps}. {_inner_fix()}", 0
    trainable = [parameter for parameter in algorithm.parameters() if parameter.requires_grad]
    gradients = [g.to_dense() for g in grad(objective, trainable, unused="none") if g is not None]
    if not _is_finite(gradients):
        fix = f"{_inner_fix()}, or look for a root or a norm of 0 in the model or the loss"
        return f"the loss is finite after inner step {steps}, but its gradient is not. {fix}", 0
    return None, max(gradient.abs().max().item() for gradient in gradients)


@torch.no_grad()
def _is_finite(tensors: Iterable[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)
