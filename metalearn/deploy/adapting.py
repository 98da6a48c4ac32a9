"""From a user's support set to final weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from metalearn.core.errors import InputError
from metalearn.core.kernels import in_task
from metalearn.core.targets import Target
from metalearn.core.targets.classes import TooFewOutputs
from metalearn.core.task import Task
from metalearn.core.trees import Weights
from metalearn.core.wording import setting, worded
from metalearn.deploy.faults import divergence_fix, has_diverged, support_loss, wrong_head
from metalearn.deploy.folds import cross_validate
from metalearn.deploy.frozen_features import adapts_only_head, ridge_entries, steps_only_head
from metalearn.deploy.support import read_support
from metalearn.deploy.table_tasks import adapt_to_each_task, task_entries
from metalearn.evaluation.intervals import posterior
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import scores_in
from metalearn.learner.placement import evaluating
from metalearn.models.pretrained import backbone_in
from metalearn.tasks import InputFormat
from metalearn.tasks.tables.format import TableFormat

log = logging.getLogger(__name__)


def adapt_to_support(
    algorithm: Algorithm,
    inputs: InputFormat,
    support: Any,
    options: dict[str, Any],
    *,
    target: Target,
    has_variable_ways: bool,
    steps: int | None,
    extras: Any,
    calibrate: bool | None,
) -> tuple[dict[str, Any], Any]:
    """A predictor's entries that depend on the support set, and a few of its raw inputs.

    With ``calibrate=None``, folds are held out for the novelty threshold alone.
    """
    tasks = {}
    if isinstance(inputs, TableFormat) and inputs.task_column and not isinstance(support, tuple):
        rows = inputs.read_rows(support, options, is_labelled=True)
        tasks = {"tasks": task_entries(rows, with_history=bool(inputs.lags))}
        if not rows.is_usable.any():
            raise InputError(
                f"The first {max(inputs.lags)} rows of a task serve only as lags, so no row is "
                "left to adapt to. Give more rows."
            )
        if len(rows.groups) > 1:
            if extras is not None or calibrate:
                raise InputError("extras and calibrate are for a support set of one task.")
            with _not_transductive(algorithm):
                prior, own, entries = adapt_to_each_task(algorithm, inputs, rows, steps)
            tasks["tasks"] |= {"weights": own, "unadapted": entries.pop("unadapted")}
            entries["weights"] = stored_weights(algorithm.model, prior)
            return entries | tasks, rows.raw[:4]
        support = rows.raw[rows.is_usable], rows.y[rows.is_usable]
        inputs = _AlreadyRead(**vars(inputs))
    with _not_transductive(algorithm):
        read = read_support(
            algorithm, inputs, support, options, target=target, known=inputs.classes, extras=extras
        )
        may_use_ridge = target.has_probabilities and calibrate and steps is None
        may_use_ridge = may_use_ridge and backbone_in(algorithm.model) is not None
        weights: Weights = dict(algorithm.model.named_parameters())
        # A ridge head replaces the model's own, which then need not fit the number of classes.
        if not (may_use_ridge and steps_only_head(algorithm)):
            with evaluating(algorithm) as evaluated, in_task(read.task):
                weights = _final_weights(
                    evaluated, read.task, read.target.names, steps, has_variable_ways
                )
        entries = {
            "classes": read.target.names,
            "weights": stored_weights(algorithm.model, weights),
        }
        if may_use_ridge and adapts_only_head(algorithm, weights):
            entries |= ridge_entries(algorithm, inputs, read)
        elif target.has_probabilities and calibrate is not False:
            entries |= cross_validate(algorithm, read.task, weights, steps, bool(calibrate))
        elif target.is_continuous:
            with evaluating(algorithm) as evaluated, in_task(read.task):
                entries["posteriors"] = [posterior(evaluated, read.task, weights)]
    return entries | tasks, read.sample


class _AlreadyRead(TableFormat):
    """Takes a support set that ``read_rows`` has checked."""

    def read_support(self, support: Any, **options: Any) -> tuple[Any, Any]:
        return support


def stored_weights(model: torch.nn.Module, weights: Weights) -> Weights:
    kept = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in kept}
    return {name: weight.detach().cpu().clone() for name, weight in (buffers | weights).items()}


@contextmanager
def _not_transductive(algorithm: Algorithm) -> Iterator[None]:
    norm = algorithm.norm
    if algorithm.transductive:
        log.warning(
            "Warning: this run is transductive: its test normalised each task's queries together. "
            "A predictor answers for one input alone, by the support set's statistics, which "
            "usually costs accuracy, most with few shots. Measure it with %s, or train with %s.",
            worded(
                python="ml.evaluate after setting algorithm.norm = 'support'",
                command="'metalearn evaluate RUN model.norm=support'",
            ),
            setting("model.norm", "support"),
        )
        algorithm.norm = "support"
    try:
        yield
    finally:
        algorithm.norm = norm


def _final_weights(
    algorithm: Algorithm, task: Task, classes: list[str] | None, steps: int | None, may_cut: bool
) -> Weights:
    try:
        weights = algorithm.adapt_to(task, steps=steps)
        if classes:
            rows = scores_in(algorithm.predict(task.support_x, weights)).shape[1]
            if may_cut and rows > len(classes):
                rows = len(classes)
                weights |= {name: weights[name][:rows] for name in algorithm.find_head().names()}
    except TooFewOutputs as error:
        raise wrong_head(algorithm, error.outputs, classes or []) from None
    if classes and rows != len(classes):
        raise wrong_head(algorithm, rows, classes)
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise InputError(f"Adapting gave weights that are not finite. {divergence_fix()}")
    if algorithm.steps is not None:
        _warn_if_diverged(algorithm, task, weights, steps)
    return weights


def _warn_if_diverged(algorithm: Algorithm, task: Task, final: Weights, steps: int | None) -> None:
    loss_at = partial(support_loss, algorithm, task)
    start, end = loss_at(algorithm.adapt_to(task, steps=0)), loss_at(final)
    if has_diverged(start, end):
        path = map(loss_at, algorithm.weights_by_step(task, steps=steps))
        step = next((step for step, loss in enumerate(path) if has_diverged(start, loss)), steps)
        log.warning(
            "Warning: adaptation diverged at inner step %s. The support loss rose from %.3g to "
            "%.3g, so the predictions cannot be trusted. %s",
            *(step, start, end, divergence_fix()),
        )
