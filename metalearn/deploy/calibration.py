"""Holding out support examples, to fit a temperature, a ridge head and a novelty threshold."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from metalearn.core.errors import InputError, first_line
from metalearn.core.kernels import in_task
from metalearn.core.task import Task
from metalearn.core.trees import Weights, concatenated, rows_of
from metalearn.deploy.adapted import Adapted, Examples, Ridge
from metalearn.deploy.ridge_head import can_be_held_out, fit_ridge_head, novelty_head, rank_in_class
from metalearn.deploy.support import Support, head_inputs, head_path, part_of
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import scores_in
from metalearn.learner.placement import placed_task
from metalearn.tasks.text.format import TextFormat

log = logging.getLogger(__name__)

_FOLDS = 5
#: An example's near-copies lie within ``_NEAR`` times the usual distance in a class, and within
#: ``_GAP`` times that of its next neighbour. A cluster of more is a mode of the class.
_NEAR, _GAP, _MOST_NEAR_COPIES = 0.5, 0.7, 10
_COMPARED_AT_A_TIME = 1000


def with_ridge_head(algorithm: Algorithm, adapted: Adapted, support: Support) -> Adapted:
    """Answer by a ridge head on the frozen features of the support set and of earlier examples."""
    own, classes = dict(algorithm.model.named_parameters()), support.target.names or []
    task, names = support.task, None
    new = Examples(head_inputs(algorithm, own, task.support_x), task.support_y.cpu())
    if isinstance(inputs := adapted.inputs, TextFormat):  # a class's name is an example of it
        named = replace(task, support_x=inputs.encode(inputs.read_class_names(classes)))
        names = head_inputs(algorithm, own, placed_task(algorithm, named).support_x)
    given = concatenated([adapted.examples, new]) if adapted.examples else new
    examples = rows_of(given, originals(*given, nearness=0).unique())
    # While an example is held out, its near-copy would stay in and make every figure too good.
    distinct = originals(*examples, nearness=_NEAR).unique()
    if copies := len(given.y) - len(distinct):
        log.info("%d examples repeat others, exactly or nearly.", copies)
    fit, labels = fit_ridge_head(*examples, len(classes), names, distinct), examples.y[distinct]
    if names is not None:
        log.info("The classes' names %s.", "are used too" if fit.uses_names else "do not help")
    _report_held_out(fit.held_out, labels[can_be_held_out(labels)])
    novelty = 1 - fit.held_out.amax(1)
    ridge = Ridge(head_path(algorithm), fit.head, True, novelty)
    return replace(
        adapted, target=support.target, temperature=fit.temperature, ridge=ridge, examples=examples
    )


def cross_validated(
    algorithm: Algorithm,
    adapted: Adapted,
    task: Task,
    weights: Weights,
    adapt: Callable[[Task], Weights],
    calibrate: bool | None,
) -> Adapted:
    """Add a novelty threshold, and on request a temperature, by adapting to parts of the task."""
    y, ways = task.support_y.cpu(), task.ways or 0

    def held_out(is_held: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own, held = adapt(kept := part_of(task, ~is_held)), rows_of(task.support_x, is_held)
        head = novelty_head(head_inputs(algorithm, own, kept.support_x), y[~is_held], ways)
        novelty = head.novelty(head_inputs(algorithm, own, held))
        return scores_in(algorithm.predict(held, own)).cpu(), is_held.nonzero()[:, 0], novelty

    try:
        if task.extras:
            raise ValueError("the extras cannot be divided into folds")
        with in_task(task):
            features = head_inputs(algorithm, weights, task.support_x)
            # Near-copies share a fold, so that none stays in while another is held out.
            first, places = originals(features, y, nearness=_NEAR).unique(return_inverse=True)
            folds = (rank_in_class(y[first]) % _FOLDS).where(can_be_held_out(y[first]), -1)[places]
            results = [held_out(folds == fold) for fold in range(folds.max() + 1)]
        scores, rows, novelty = concatenated([(torch.empty(0, ways), y[:0], y[:0] * 1.0), *results])
        if not (scores.isfinite().all() and novelty.isfinite().all()):
            raise ValueError("adapting to a part of the support set diverged")
    except Exception as error:  # the user's code may fail on a part, and yet work on the whole
        if calibrate:
            _warn_uncalibrated(first_line(error))
        return adapted
    if calibrate:
        _report_held_out(scores, y[rows])
        adapted = replace(adapted, temperature=adapted.target.fit_temperature(scores, y[rows]))
    head, novelty = novelty_head(features, y, ways), novelty[torch.isin(rows, first)]
    return replace(adapted, ridge=Ridge(head_path(algorithm), head, False, novelty))


def novelty_threshold(held_out: Tensor, false_alarm_rate: float, *, fits_tail: bool) -> float:
    """The score that a new input like the held-out ones exceeds at this rate.

    It exceeds the k-th highest of n scores at the rate k / (n + 1). With ``fits_tail`` the highest
    score is not used, since it may be a stray example's. Rates below that of the second highest
    then come from an exponential tail, whose scale is fitted to the upper half of the scores.
    """
    if not 0 < false_alarm_rate < 1:
        raise InputError(f"The false-alarm rate must be between 0 and 1, not {false_alarm_rate}.")
    if not (count := len(held_out)):
        raise InputError(
            "The novelty threshold comes from held-out examples, but every class had only one, "
            "apart from copies. Make the predictor again with two or more of each."
        )
    scores, rank = held_out.double().sort(descending=True).values, false_alarm_rate * (count + 1)
    if rank >= (top := 2 if fits_tail and count >= 5 else 1):
        return scores[math.floor(rank) - 1].item()
    if not fits_tail:
        log.warning(
            "Warning: with %d held-out examples, this predictor's false-alarm rate is %.1f%%. "
            "Make it again to get a lower one.",
            *(count, 100 / (count + 1)),
        )
        return scores[0].item()
    # In an exponential tail, each gap times its rank is an independent draw of the scale.
    gaps = (torch.arange(1, count) * -scores.diff())[top - 1 : count // 2]
    return (scores[top - 1] + gaps.sum() * ((top / rank) ** (1 / len(gaps)) - 1)).item()


def originals(features: Tensor, labels: Tensor, *, nearness: float) -> Tensor:
    """For each example, the number of the first among it and its copies.

    Copies have the same label. Their features differ by rounding, or they form a small cluster
    within ``nearness`` times the usual distance between examples of a class.
    """
    x, generator = features.double(), torch.Generator().manual_seed(0)
    # Sorted along a random direction, so that copies fall in the same block of a large class.
    order = (x @ torch.randn(x.shape[1], generator=generator).double()).argsort()
    classes = order[labels[order].argsort(stable=True)].split(labels.bincount().tolist())
    blocks = [rows for own in classes for rows in own.split(_COMPARED_AT_A_TIME) if len(rows) > 1]
    usual = [torch.cdist(x[b], x[b]).quantile(0.75, 1, interpolation="higher") for b in blocks]
    first, limit = torch.arange(len(x)), nearness * torch.cat(usual).median() if usual else 0
    for rows in blocks:
        distances = torch.cdist(x[rows], x[rows])
        nearest = distances.sort().values[:, : _MOST_NEAR_COPIES + 2]
        within = nearest[:, :-1]
        radius = within.where(within <= (_GAP * nearest[:, 1:]).clamp(max=limit), 0).amax(1)
        is_near = distances <= (radius + 1e-4 * x[rows].norm(dim=1)).unsqueeze(1)
        is_free = is_near.sum(1) > 1
        for place in is_free.nonzero()[:, 0]:
            if is_free[place]:
                copies = rows[is_near[place] & is_free]
                first[copies], is_free = copies.min(), is_free & ~is_near[place]
    return first


def _report_held_out(scores: Tensor, labels: Tensor) -> None:
    if count := len(labels):
        right = int((scores.argmax(1) == labels).sum())
        log.info("Held out in turn, %d of %d examples are classified correctly.", right, count)
    else:
        _warn_uncalibrated("no class has a second example to hold out")


def _warn_uncalibrated(reason: str) -> None:
    log.warning("Warning: the probabilities are not calibrated: %s.", reason.rstrip("."))
