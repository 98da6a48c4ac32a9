"""Cross-validating an algorithm on a support set, for a temperature and a novelty threshold."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import first_line
from metalearn.core.kernels import in_task
from metalearn.core.task import Task
from metalearn.core.trees import Weights, concatenated, rows_of
from metalearn.deploy.calibration import (
    can_be_held_out,
    originals,
    rank_in_class,
    report_held_out,
    warn_uncalibrated,
)
from metalearn.deploy.frozen_features import adapts_only_head, head_inputs, head_path
from metalearn.deploy.ridge_head import fit_ridge_head
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import scores_in
from metalearn.learner.placement import evaluating

_FOLDS = 5


def cross_validate(
    algorithm: Algorithm, task: Task, weights: Weights, steps: int | None, calibrate: bool
) -> dict[str, Any]:
    """A predictor's entries. ``weights`` are those from the whole support set."""
    try:
        if task.extras:
            raise ValueError("the extras cannot be divided into folds")
        with evaluating(algorithm) as algorithm, in_task(task):
            return _entries(algorithm, task, weights, steps, calibrate)
    except Exception as error:  # the predictor works without them, and this runs the user's code
        if calibrate:
            warn_uncalibrated(first_line(error))
        return {}


def _entries(
    algorithm: Algorithm, task: Task, weights: Weights, steps: int | None, calibrate: bool
) -> dict[str, Any]:
    y, features = task.support_y.cpu(), head_inputs(algorithm, weights, task.support_x)
    # Copies share a fold, so that none stays in while another is held out.
    first, places = originals(features, y).unique(return_inverse=True)
    folds = torch.where(can_be_held_out(y[first]), rank_in_class(y[first]) % _FOLDS, -1)[places]
    results = [_fold(algorithm, task, folds == n, steps) for n in range(folds.max() + 1)]
    nothing = torch.empty(0, task.ways or 0), y[:0], torch.empty(0)
    scores, labels, novelty = concatenated([nothing, *results])
    if not (scores.isfinite().all() and novelty.isfinite().all()):
        raise ValueError("adapting to a part of the support set diverged")
    if calibrate:
        report_held_out(scores, labels)
    is_frozen = adapts_only_head(algorithm, weights)
    return {
        "temperature": task.target.fit_temperature(scores, labels) if calibrate else 1.0,
        "support": {"features": features, "y": y} if is_frozen else None,
        "ridge_head": {
            "layer": head_path(algorithm),
            "state": dict(fit_ridge_head(features, y, task.ways or 0).head.state_dict()),
            "answers": False,
            "held_out_novelty": novelty,
        },
    }


def _fold(
    algorithm: Algorithm, task: Task, is_held: Tensor, steps: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The held-out examples' scores, labels and novelty, after adapting to the others."""
    y = task.support_y.cpu()
    kept, held = (rows_of(task.support_x, rows) for rows in (~is_held, is_held))
    part = replace(task, support_x=kept, support_y=task.support_y[~is_held])
    weights = algorithm.adapt_to(part, steps=steps)
    fit = fit_ridge_head(head_inputs(algorithm, weights, kept), y[~is_held], task.ways or 0)
    novelty = fit.head.novelty(head_inputs(algorithm, weights, held))
    return scores_in(algorithm.predict(held, weights)).cpu(), y[is_held], novelty
