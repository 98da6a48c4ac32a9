"""Holding out support examples, to fit a calibration, a ridge head and a novelty threshold."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.kernels import in_task
from metalearn.core.targets import Categories
from metalearn.core.task import Task
from metalearn.core.trees import Batch, Weights, concatenated
from metalearn.core.wording import worded
from metalearn.deploy.adapted import Adapted, Examples, Ridge
from metalearn.deploy.ridge_head import fit_ridge_head, novelty_head, rank_in_class
from metalearn.deploy.support import head_inputs, head_path, part_of
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import scores_in
from metalearn.tasks import InputFormat
from metalearn.tasks.text.format import TextFormat

log = logging.getLogger(__name__)

_FOLDS, _MOST_GROUPS = 5, 200
#: An example's near-copies lie within ``_NEAR`` times the usual distance in a class, and within
#: ``_GAP`` times that of its next neighbour. A cluster of more is a mode of the class.
_NEAR, _GAP, _MOST_NEAR_COPIES = 0.5, 0.7, 10
_COMPARED_AT_A_TIME = 1000
#: Features of one input differ by at most this share of their length, as between batches.
ROUNDING = 1e-4
UNCALIBRATED = "Warning: the probabilities are not calibrated: %s."

#: From tasks to the weights that each one adapts to.
Adapt: TypeAlias = Callable[[list[Task]], list[Weights]]


def name_features(
    inputs: InputFormat, classes: list[str], features_of: Callable[[Batch], Tensor]
) -> Tensor | None:
    """For texts, a class's name is an example of it."""
    if isinstance(inputs, TextFormat) and classes:
        return features_of(inputs.read_class_names(classes))
    return None


def fitted_to(given: Examples, adapted: Adapted, target: Categories, layer: str) -> Adapted:
    """Answer by a ridge head in place of ``layer``. It depends on these examples alone."""
    order = _canonical_order(given.features)
    features, y = given.features[order], given.y[order]
    kept, places = originals(features, target.strata(y), nearness=0).unique(return_inverse=True)
    members = target.members(y).int()
    members = torch.zeros_like(members[kept]).index_add(0, places, members) > 0
    examples = Examples(features[kept], target.from_members(members)[1], given.names)
    # While an example is held out, its near-copy would stay in and make every figure too good.
    near = originals(examples.features, examples.y, nearness=_NEAR)
    if copies := len(y) - len(near.unique()):
        log.info("%d examples repeat others, exactly or nearly.", copies)
    fit = fit_ridge_head(examples.features, examples.y, target, given.names, near)
    if given.names is not None:
        log.info("The classes' names %s.", "are used too" if fit.uses_names else "do not help")
    _report_held_out(fit.target, fit.scores, examples.y[fit.held_out])
    # The model's own head may have been adapted to examples that are removed later.
    head = {n: w for n, w in adapted.weights.items() if n.startswith(f"{layer}.".lstrip("."))}
    return replace(
        adapted,
        target=fit.target,
        weights=adapted.weights | {name: torch.zeros_like(w) for name, w in head.items()},
        ridge=Ridge(layer, fit.head, True, 1 - fit.scores.amax(1)),
        examples=examples,
    )


def cross_validated(
    algorithm: Algorithm,
    adapted: Adapted,
    task: Task,
    weights: Weights,
    adapt: Adapt,
    calibrate: bool,
) -> Adapted:
    """For a lone group with these weights, add a novelty threshold and perhaps a calibration."""
    target = adapted.categories
    if task.extras:
        raise ValueError("the extras cannot be divided into folds")
    y, novelty, results = task.support_y.cpu(), [torch.empty(0)], []
    with in_task(task):
        features = head_inputs(algorithm, weights, task.support_x)
        # Near-copies share a fold, so that none stays in while another is held out.
        first, places = originals(features, y, nearness=_NEAR).unique(return_inverse=True)
        folds = rank_in_class(target.strata(y[first])) % _FOLDS
        folds = folds.where(target.can_be_held_out(y[first]), -1)
        for fold in range(folds.max() + 1):
            kept, held = part_of(task, folds[places] != fold), part_of(task, folds[places] == fold)
            (own,), new = adapt([kept]), part_of(task, first[folds == fold])
            results.append(_scored(algorithm, own, held))
            known = head_inputs(algorithm, own, kept.support_x)
            head = novelty_head(known, kept.support_y.cpu(), target)
            novelty.append(head.novelty(head_inputs(algorithm, own, new.support_x)))
    head = novelty_head(features, y, target)
    adapted = replace(adapted, ridge=Ridge(head_path(algorithm), head, False, torch.cat(novelty)))
    return replace(adapted, target=_calibrated(target, results)) if calibrate else adapted


def calibrated_over_groups(
    algorithm: Algorithm, adapted: Adapted, tasks: list[Task], adapt: Adapt
) -> Adapted:
    """One calibration for all of a table's groups, from the held-out rows of a sample of them."""
    tasks = [task for task in tasks if len(task.support_y) > 1]
    tasks, results = tasks[:: len(tasks) // _MOST_GROUPS + 1], list[tuple[Tensor, Tensor]]()
    for fold in range(_FOLDS):
        flags = [(t, torch.arange(len(t.support_y)) % _FOLDS == fold) for t in tasks]
        kept = [part_of(t, ~is_held) for t, is_held in flags if is_held.any()]
        held = [part_of(t, is_held) for t, is_held in flags if is_held.any()]
        results += map(partial(_scored, algorithm), adapt(kept), held)
    return replace(adapted, target=_calibrated(adapted.categories, results))


def novelty_threshold(held_out: Tensor, false_alarm_rate: float, fits_tail: bool) -> float:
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
    x, order = features.double(), _canonical_order(features)
    labels = labels.unique(dim=0, return_inverse=True)[1]
    # In that order, copies fall in the same block of a large class.
    classes = order[labels[order].argsort(stable=True)].split(labels.bincount().tolist())
    blocks = [rows for own in classes for rows in own.split(_COMPARED_AT_A_TIME) if len(rows) > 1]
    distances = [torch.cdist(x[rows], x[rows]).float() for rows in blocks]
    usual = [d.quantile(0.75, 1, interpolation="higher") for d in distances if nearness]
    first, limit = torch.arange(len(x)), nearness * torch.cat(usual).median() if usual else 0
    for rows, between in zip(blocks, distances, strict=True):
        nearest = between.topk(min(_MOST_NEAR_COPIES + 2, len(rows)), largest=False).values
        is_gap = nearest[:, :-1] <= (_GAP * nearest[:, 1:]).clamp(max=limit)
        radius = nearest[:, :-1].where(is_gap, 0).amax(1) + ROUNDING * x[rows].norm(dim=1)
        is_free = (is_near := between <= radius[:, None]).sum(1) > 1
        for place in is_free.nonzero()[:, 0]:
            if is_free[place]:
                copies = rows[is_near[place] & is_free]
                first[copies], is_free = copies.min(), is_free & ~is_near[place]
    return first


def _canonical_order(features: Tensor) -> Tensor:
    """Sorts along a fixed random direction, whatever order the examples were given in."""
    direction = torch.randn(features.shape[1], generator=torch.Generator().manual_seed(0))
    return (features.double() @ direction.double()).argsort(stable=True)


def _scored(algorithm: Algorithm, weights: Weights, held: Task) -> tuple[Tensor, Tensor]:
    with in_task(held):
        if not (scores := scores_in(algorithm.predict(held.support_x, weights))).isfinite().all():
            raise ValueError("adapting to a part of the support set diverged")
    return scores.cpu(), held.support_y.cpu()


def _calibrated(target: Categories, results: list[tuple[Tensor, Tensor]]) -> Categories:
    scores, y = concatenated(results or [(torch.empty(0), torch.empty(0))])
    target = target.calibrated(scores, y) if results else target
    _report_held_out(target, scores, y)
    return target


def _report_held_out(target: Categories, scores: Tensor, y: Tensor) -> None:
    """No split of a support set can show what its examples share, such as one shop's lighting."""
    if not len(y):
        log.warning(UNCALIBRATED, "no class has a second example to hold out")
        return
    log.info(
        "Held out in turn, %d support examples get %s %.2f. Inputs from another place or day may "
        "score far lower, so measure on such inputs with %s.",
        *(len(y), target.comparison_metric, target.comparison_score(scores, y)),
        worded(python="score", command="'metalearn score'"),
    )
