"""Adapting to several tasks, and going back to an earlier inner step where that diverges."""

from functools import partial
from typing import NamedTuple

import torch

from metalearn.core.task import Task
from metalearn.core.trees import Weights
from metalearn.evaluation.divergence import has_diverged, support_loss
from metalearn.execution.results import Results
from metalearn.execution.runner import Runner
from metalearn.learner.algorithm import Algorithm


class Fit(NamedTuple):
    """One task's weights. If adaptation diverged, they are those of the inner step ``stop``."""

    weights: Weights
    stop: int | None = None
    has_blown_up: bool = False


def adapt_each(algorithm: Algorithm, tasks: list[Task], steps: int | None) -> list[Fit]:
    """Adapt to the first task alone, to find the weights that change, and the rest in batches."""

    def adapt(task: Task) -> Results:
        weights = algorithm.adapt_to(task, steps=steps)
        return Results(summed={}, listed={name: weights[name].clone() for name in changed})

    finals = [algorithm.adapt_to(task, steps=steps) for task in tasks[:1]]
    if others := tasks[1:]:
        own = {name: weight.data_ptr() for name, weight in algorithm.model.named_parameters()}
        changed = [name for name, w in finals[0].items() if w.data_ptr() != own.get(name)]
        stacked = Runner(adapt, algorithm, quiet=True)(others).listed
        finals += [finals[0] | {n: w[at] for n, w in stacked.items()} for at in range(len(others))]
    return list(map(partial(_checked, algorithm, steps), tasks, finals))


def _checked(algorithm: Algorithm, steps: int | None, task: Task, final: Weights) -> Fit:
    """If adaptation has diverged, go back to the step with the lowest support loss."""
    if algorithm.steps is None or not (algorithm.default_steps() if steps is None else steps):
        return Fit(final)
    loss_at = partial(support_loss, algorithm, task)
    first, last = loss_at(algorithm.adapt_to(task, steps=0)), loss_at(final)
    if not has_diverged(first, last):
        return Fit(final)
    losses = torch.stack(list(map(loss_at, algorithm.weights_by_step(task, steps=steps))))
    stop = int(losses.nan_to_num(torch.inf).argmin())
    has_blown_up = not last - first < first.abs().clamp(min=1)
    return Fit(algorithm.adapt_to(task, steps=stop), stop, has_blown_up)
