"""The inputs of a model's head, and the entries of a predictor that are fitted on them."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.randomness import in_task
from metalearn.core.task import Task
from metalearn.core.trees import count_of, rows_of
from metalearn.core.weights import Weights
from metalearn.deploy.calibration import can_be_held_out, fit_temperature, rank_in_class
from metalearn.deploy.ridge_head import fit_ridge_head
from metalearn.deploy.support import Support, read_support
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import scores_in
from metalearn.learner.placement import evaluating, placed_task
from metalearn.nn.batch_norm import batch_norms
from metalearn.tasks import InputFormat

log = logging.getLogger(__name__)

_FOLDS, _INPUTS_AT_A_TIME = 5, 64


def fit_on_frozen_features(
    model: torch.nn.Module,
    inputs: InputFormat,
    support: Any,
    options: dict[str, Any],
    earlier: dict[str, Any],
) -> dict[str, Any]:
    """The entries of a predictor that answers by a ridge head.

    Args:
        earlier: A predictor's entries, whose ``classes`` and ``support`` are kept.
    """
    algorithm = _Unadapted(
        model, loss=F.cross_entropy, norm="frozen" if batch_norms(model) else None
    )
    read = read_support(algorithm, inputs, support, options, known=earlier.get("classes", ()))
    return ridge_entries(algorithm, inputs, read, earlier.get("support"))


def ridge_entries(
    algorithm: Algorithm, inputs: InputFormat, read: Support, kept: dict[str, Tensor] | None = None
) -> dict[str, Any]:
    """Fit a ridge head on the unadapted features of ``read``, and on those that were ``kept``."""
    classes, own, names = read.classes or [], dict(algorithm.model.named_parameters()), None
    with evaluating(algorithm):
        features, labels = _head_inputs(algorithm, own, read.task.support_x), read.task.support_y
        if (raw := inputs.read_class_names(classes)) is not None:
            named = placed_task(algorithm, replace(read.task, support_x=inputs.encode(raw)))
            names = _head_inputs(algorithm, own, named.support_x)
    if kept:
        features, labels = torch.cat([kept["features"], features]), torch.cat([kept["y"], labels])
    fit = fit_ridge_head(features, labels, len(classes), names)
    if names is not None:
        log.info(
            "The names of the classes %s.", "are used too" if fit.uses_names else "do not help"
        )
    _report_held_out(fit.held_out, labels[can_be_held_out(labels)], is_calibrated=True)
    return {
        "classes": classes,
        "temperature": fit.temperature,
        "support": {"features": features, "y": labels},
        "ridge_head": {
            "layer": algorithm.find_head().path,
            "state": dict(fit.head.state_dict()),
            "answers": True,
            "held_out_novelty": 1 - fit.held_out.amax(1),
        },
    }


def cross_validate(
    algorithm: Algorithm, support: Support, weights: Weights, steps: int | None, calibrate: bool
) -> dict[str, Any]:
    """The entries with which an adapted algorithm's predictor is calibrated and finds novelty."""
    task, y = support.task, support.task.support_y.cpu()
    folds = torch.where(can_be_held_out(y), rank_in_class(y) % _FOLDS, -1)
    if task.extras:
        return _not_calibrated("its extras cannot be divided into folds", calibrate)
    try:
        with evaluating(algorithm), in_task(task):
            features = _head_inputs(algorithm, weights, task.support_x)
            results = [_fold(algorithm, task, folds == n, steps) for n in range(folds.max() + 1)]
    except InputError as error:
        return _not_calibrated(str(error), calibrate)
    nothing = torch.empty(0, task.ways or 0), y[:0], torch.empty(0)
    scores, labels, novelty = map(torch.cat, zip(nothing, *results, strict=True))
    if not (scores.isfinite().all() and novelty.isfinite().all()):
        return _not_calibrated("adapting to a part of the support set diverged", calibrate)
    _report_held_out(scores, labels, calibrate)
    is_frozen = adapts_only_head(algorithm, weights)
    return {
        "temperature": fit_temperature(scores, labels)[0] if calibrate and len(labels) else 1.0,
        "support": {"features": features, "y": y} if is_frozen else None,
        "ridge_head": {
            "layer": algorithm.find_head().path,
            "state": dict(fit_ridge_head(features, y, task.ways or 0).head.state_dict()),
            "answers": False,
            "held_out_novelty": novelty,
        },
    }


def adapts_only_head(algorithm: Algorithm, weights: Weights) -> bool:
    head, own = algorithm.find_head().names(), algorithm.model.state_dict()
    return all(n in head or (n in own and torch.equal(w, own[n])) for n, w in weights.items())


class _Unadapted(Algorithm):
    """Lets the embedder treat everything before the head as a frozen trunk."""

    def adapt(
        self, x: Any, y: Any, *, steps: int | None = None, ways: int | None = None
    ) -> dict[str, Tensor]:
        head = self.find_head()
        return dict(self.model.named_parameters()) | head.zeros(head.count_classes(y, ways))


def _fold(
    algorithm: Algorithm, task: Task, is_held: Tensor, steps: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The held-out examples' scores, labels and novelty, after adapting to the others."""
    y = task.support_y.cpu()
    kept, held = (rows_of(task.support_x, rows) for rows in (~is_held, is_held))
    part = replace(task, support_x=kept, support_y=task.support_y[~is_held])
    weights = algorithm.adapt_to(part, steps=steps)
    fit = fit_ridge_head(_head_inputs(algorithm, weights, kept), y[~is_held], task.ways or 0)
    novelty = fit.head.novelty(_head_inputs(algorithm, weights, held))
    return scores_in(algorithm.predict(held, weights)).cpu(), y[is_held], novelty


@torch.no_grad()
def _head_inputs(algorithm: Algorithm, weights: Mapping[str, Tensor], x: Any) -> Tensor:
    head, parts = algorithm.find_head(), []
    for rows in torch.arange(count_of(x)).split(_INPUTS_AT_A_TIME):
        batch = rows_of(x, rows)
        parts.append(head.features(partial(algorithm.predict, batch, weights)).cpu())
    if not (features := torch.cat(parts)).isfinite().all():
        raise InputError("The features of the support set are not finite. Look for extreme values.")
    return features


def _report_held_out(scores: Tensor, labels: Tensor, is_calibrated: bool) -> None:
    if len(labels):
        right = int((scores.argmax(1) == labels).sum())
        log.info(
            "Held out in turn, %d of %d examples are classified correctly.", right, len(labels)
        )
    else:
        _not_calibrated("no class has a second example to hold out", is_calibrated)


def _not_calibrated(reason: str, was_wanted: bool) -> dict[str, Any]:
    if was_wanted:
        log.warning("Warning: the probabilities are not calibrated: %s.", reason.rstrip("."))
    return {}
