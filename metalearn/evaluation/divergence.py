"""Finding where a value first stopped being finite."""

import logging
from collections.abc import Iterable

import torch
from torch import Tensor

from metalearn.core.errors import NotFiniteError
from metalearn.core.gradients import grad
from metalearn.core.task import Task, task_tensors
from metalearn.core.weights import Weights
from metalearn.evaluation.estimates import Scores
from metalearn.inner.context import watching_steps
from metalearn.learner.algorithm import Algorithm, inside
from metalearn.learner.losses import total

log = logging.getLogger(__name__)

_INNER_MEND = "Lower algorithm.lr, or set algorithm.clip_norm"


def diagnosis(algorithm: Algorithm, tasks: dict[int, Task], step: int) -> NotFiniteError:
    """Runs the step's tasks again, one by one."""
    start = f"Outer step {step} was not taken, as its loss or gradient is not finite"
    sizes = {}
    for number, task in tasks.items():
        cause, sizes[number] = _cause(algorithm, task)
        if cause:
            return NotFiniteError(f"{start}: in training task {number}, {cause}.")
    return NotFiniteError(
        f"{start}: the sum overflows. Training task {max(sizes, key=sizes.__getitem__)} has the "
        f"largest gradient, after inner step {algorithm.default_steps()}. {_INNER_MEND}."
    )


def warn_of_divergence(scores: Scores, split: str) -> None:
    if len(places := (~scores["loss"].isfinite()).nonzero()):
        task, step = places[0].tolist()
        log.warning(
            "Warning: the loss is not finite in %d of the %s tasks, first in task %d after inner "
            "step %d. %s, or look for extreme values in the held-out data.",
            *(len(places[:, 0].unique()), split, task, step, _INNER_MEND),
        )


def _cause(algorithm: Algorithm, task: Task) -> tuple[str | None, float]:
    if not _is_finite(task_tensors(task)):
        return "the data is not finite, before inner step 1. Remove or replace those values", 0
    path: list[Weights] = []
    with watching_steps(path.append):
        objective = total(algorithm.objective(task).losses)
    with inside(task):
        final = algorithm.adapt(task.support_x, task.support_y, ways=task.ways)
        losses = [algorithm.loss(weights, task.support_x, task.support_y) for weights in path]
    steps = max(len(path), 1)
    if losses and not _is_finite(losses[:1]):
        mend = "Lower optimizer.lr, or look for extreme data, or a log or a division in the loss"
        return f"the support loss is {losses[0].item()} at inner step 1 of {steps}. {mend}", 0
    for number, weights in enumerate([*path[1:], final], start=1):
        if not _is_finite([*weights.values(), *losses[number : number + 1]]):
            return f"inner step {number} of {steps} diverges. {_INNER_MEND}", 0
    if not _is_finite([objective]):
        return f"the query loss is {objective.item()} after inner step {steps}. {_INNER_MEND}", 0
    trainable = [parameter for parameter in algorithm.parameters() if parameter.requires_grad]
    gradients = [g.to_dense() for g in grad(objective, trainable, unused="none") if g is not None]
    if not _is_finite(gradients):
        mend = f"{_INNER_MEND}, or look for a root or a norm of 0 in the model or the loss"
        return f"the loss is finite after inner step {steps}, but its gradient is not. {mend}", 0
    return None, max(gradient.abs().max().item() for gradient in gradients)


@torch.no_grad()
def _is_finite(tensors: Iterable[Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)
