"""Adapting to each of the tasks in a table."""

import logging
from typing import Any

import numpy as np
import torch

from metalearn.core.errors import InputError, listing
from metalearn.core.kernels import in_task
from metalearn.core.targets.classes import TooFewOutputs
from metalearn.core.task import Task
from metalearn.core.trees import Weights
from metalearn.deploy.faults import divergence_fix, has_diverged, support_loss, wrong_head
from metalearn.evaluation.intervals import posterior, prior_weights
from metalearn.execution.results import Results
from metalearn.execution.runner import Runner
from metalearn.learner.algorithm import Algorithm, with_statistics
from metalearn.learner.losses import scores_in
from metalearn.learner.placement import evaluating, placed_task
from metalearn.tasks.tables.format import Rows, TableFormat

log = logging.getLogger(__name__)

_MOST_POOLED_ROWS = 2000


def task_entries(rows: Rows, *, with_history: bool) -> dict[str, Any]:
    """The tasks that a predictor knows, and for lags each one's times and targets."""
    entries: dict[str, Any] = {"names": list(rows.groups), "weights": {}}
    if with_history:
        pairs = (np.stack([rows.times[own], rows.y[own, 0]], 1) for own in rows.groups.values())
        entries["history"] = list(map(torch.from_numpy, pairs))
    return entries


def adapt_to_each_task(
    algorithm: Algorithm, inputs: TableFormat, rows: Rows, steps: int | None
) -> tuple[Weights, Weights, dict[str, Any]]:
    """The prior's weights; those that differ from them, stacked by task; and further entries."""
    usable = np.flatnonzero(rows.is_usable)
    if not (inputs.target.is_continuous or inputs.classes):
        raise InputError(
            f"The support set has {len(rows.groups)} tasks, but in this run each task has its own "
            "classes, so a predictor serves one. Keep one task's rows."
        )
    target, given = inputs.target.read_support(
        rows.y[usable], inputs.classes, inputs.encode_targets
    )
    y = given.new_zeros(len(rows.y), *given.shape[1:]).index_put((torch.tensor(usable),), given)

    def task_of(members: np.ndarray) -> Task:
        x = inputs.encode(rows.raw[members])
        return placed_task(algorithm, Task(x, y[members], x, y[members], ways=target.ways, key=0))

    members = {name: own[rows.is_usable[own]] for name, own in rows.groups.items()}
    tasks = {name: task_of(own) for name, own in members.items() if len(own)}
    if empty := [name for name in members if name not in tasks]:
        log.warning("Warning: %s have no row to adapt to, so they get the prior.", listing(empty))
    pooled = task_of(usable[:: len(usable) // _MOST_POOLED_ROWS + 1])
    with evaluating(algorithm) as algorithm:
        prior = _prior(algorithm, pooled, target.names)
        stacked = _stacked_weights(algorithm, tasks, prior, steps)
        own = [prior | {n: w[at] for n, w in stacked.items()} for at in range(len(tasks))]
        adapted = dict(zip(tasks, own, strict=True))
        if algorithm.default_steps() if steps is None else steps:
            _warn_if_diverged(algorithm, tasks, adapted, prior)
        states = {
            n: posterior(algorithm, t, adapted[n]) for n, t in tasks.items() if target.is_continuous
        }
    log.info("Adapted to %d tasks, from %d rows.", len(tasks), len(usable))
    by_task = {
        name: torch.stack([adapted.get(task, prior)[name] for task in members]).cpu()
        for name in stacked
    }
    entries = {
        "classes": target.names,
        "posteriors": [states.get(name) for name in members],
        "unadapted": empty,
    }
    return prior, by_task, entries


def _prior(algorithm: Algorithm, pooled: Task, classes: list[str] | None) -> Weights:
    try:
        with in_task(pooled):
            prior = prior_weights(algorithm, pooled)
            prior = with_statistics(algorithm, prior, pooled.support_x, pooled.support_y)
            rows = scores_in(algorithm.predict(pooled.support_x, prior)).shape[1]
    except TooFewOutputs as error:
        rows = error.outputs
    if classes and rows != len(classes):
        raise wrong_head(algorithm, rows, classes)
    return prior


def _stacked_weights(
    algorithm: Algorithm, tasks: dict[str, Task], prior: Weights, steps: int | None
) -> Weights:
    """Tasks with the same number of rows are adapted as one batch."""
    own = dict(algorithm.model.named_parameters())
    example = algorithm.adapt_to(next(iter(tasks.values())), steps=steps)
    may_differ = [n for n in example if n not in own or example[n].data_ptr() != own[n].data_ptr()]

    def adapt(task: Task) -> Results:
        weights = algorithm.adapt_to(task, steps=steps)
        return Results(summed={}, listed={name: weights[name].clone() for name in may_differ})

    runner = Runner(
        adapt, algorithm, execution="auto", chunk_size=None, expected_calls=1, quiet=True
    )
    stacked = runner(list(tasks.values())).listed
    is_finite = torch.stack([w.reshape(len(w), -1).isfinite().all(1) for w in stacked.values()])
    if broken := [name for name, ok in zip(tasks, is_finite.all(0), strict=True) if not ok]:
        raise InputError(
            f"Adapting to {listing(broken)} gave weights that are not finite. {divergence_fix()}"
        )
    return {name: weights for name, weights in stacked.items() if (weights != prior[name]).any()}


def _warn_if_diverged(
    algorithm: Algorithm, tasks: dict[str, Task], adapted: dict[str, Weights], prior: Weights
) -> None:
    diverged = [
        name
        for name, task in tasks.items()
        if has_diverged(*(support_loss(algorithm, task, each) for each in (prior, adapted[name])))
    ]
    if diverged:
        log.warning(
            "Warning: adaptation diverged for %s, so their predictions cannot be trusted. %s",
            *(listing(diverged), divergence_fix()),
        )
