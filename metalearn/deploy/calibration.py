"""Holding out support examples, to fit a calibration, a ridge head and a novelty threshold."""

import logging
import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.kernels import in_task
from metalearn.core.targets import Categories
from metalearn.core.task import Task
from metalearn.core.trees import Weights, concatenated, map_tensors, rows_of
from metalearn.deploy.adapted import Adapted, Ridge
from metalearn.deploy.network import Network
from metalearn.deploy.ridge_head import Examples, fit_ridge_head, novelty_head, rank_in_class
from metalearn.deploy.stepping import Fit, adapt_each
from metalearn.deploy.support import Request, head_inputs, head_path, part_of
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import scores_in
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


def name_features(network: Network, classes: list[str], layer: str) -> Tensor | None:
    """For texts, a class's name is an example of it."""
    if isinstance(inputs := network.adapted.inputs, TextFormat) and classes:
        return network.features(inputs.read_class_names(classes), layer)
    return None


def fitted_to(given: Examples, adapted: Adapted, layer: str) -> Adapted:
    """Answer by a ridge head in place of ``layer``. It depends on these examples alone."""
    if len(given.features) != len(given.y) or not given.features.isfinite().all():
        raise InputError(
            "The model's head does not get one finite row for each example. Look for extreme "
            "values in the support set."
        )
    target, order = adapted.categories, _canonical_order(given.features)
    features, y = given.features[order], given.y[order]
    kept, places = originals(features, target.strata(y), nearness=0).unique(return_inverse=True)
    members = target.members(y).int()
    members = torch.zeros_like(members[kept]).index_add(0, places, members) > 0
    examples = Examples(features[kept], target.from_members(members)[1], given.names)
    # While an example is held out, its near-copy would stay in and make every figure too good.
    near = originals(examples.features, examples.y, nearness=_NEAR)
    if copies := len(y) - len(near.unique()):
        log.info("Examples that repeat others, exactly or nearly: %d.", copies)
    fit = fit_ridge_head(examples, target, near)
    if given.names is not None:
        log.info("The classes' names %s.", "are used too" if fit.uses_names else "do not help")
    _report_held_out(fit.target, fit.scores, examples.y[fit.held_out])
    # The model's own head may have been adapted to examples that are removed later.
    head = {n: w for n, w in adapted.weights.items() if n.startswith(f"{layer}.".lstrip("."))}
    weights = adapted.weights | map_tensors(torch.zeros_like, head)
    ridge = Ridge(layer, dict(fit.head.state_dict()), True, 1 - fit.scores.amax(1))
    return replace(adapted, target=fit.target, weights=weights, ridge=ridge, examples=examples)


def cross_validated(
    algorithm: Algorithm, how: Request, adapted: Adapted, task: Task, weights: Weights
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
            (fit,), new = adapt_each(algorithm, [kept], how.steps), first[folds == fold]
            results.append(_scored(algorithm, fit, held))
            features_of = partial(head_inputs, algorithm, fit.weights)
            head = novelty_head(features_of(kept.support_x), kept.support_y.cpu(), target)
            novelty.append(head.novelty(features_of(rows_of(task.support_x, new))))
    state = dict(novelty_head(features, y, target).state_dict())
    adapted = replace(adapted, ridge=Ridge(head_path(algorithm), state, False, torch.cat(novelty)))
    return _calibrated(adapted, results) if how.calibrate else adapted


def calibrated_over_groups(
    algorithm: Algorithm, how: Request, adapted: Adapted, tasks: list[Task]
) -> Adapted:
    """One calibration for all of a table's groups, from the held-out rows of a sample of them."""
    tasks = [task for task in tasks if len(task.support_y) > 1]
    tasks, results = tasks[:: len(tasks) // _MOST_GROUPS + 1], list[tuple[Tensor, Tensor]]()
    for fold in range(_FOLDS):
        flags = [(t, torch.arange(len(t.support_y)) % _FOLDS == fold) for t in tasks]
        kept = [part_of(t, ~is_held) for t, is_held in flags if is_held.any()]
        held = [part_of(t, is_held) for t, is_held in flags if is_held.any()]
        results += map(partial(_scored, algorithm), adapt_each(algorithm, kept, how.steps), held)
    return _calibrated(adapted, results)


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
        lowest = 100 / (count + 1)
        log.warning("Warning: the false-alarm rate is %.1f%%. Adapt again for a lower one.", lowest)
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


def _scored(algorithm: Algorithm, fit: Fit, held: Task) -> tuple[Tensor, Tensor]:
    with in_task(held):
        scores = scores_in(algorithm.predict(held.support_x, fit.weights))
    if not scores.isfinite().all():
        raise ValueError("adapting to a part of the support set diverged")
    return scores.cpu(), held.support_y.cpu()


def _calibrated(adapted: Adapted, results: list[tuple[Tensor, Tensor]]) -> Adapted:
    scores, y = concatenated(results or [(torch.empty(0), torch.empty(0))])
    _report_held_out(target := adapted.categories, scores, y)
    return replace(adapted, target=target.calibrated(scores, y)) if results else adapted


def _report_held_out(target: Categories, scores: Tensor, y: Tensor) -> None:
    """No split of a support set can show what its examples share, such as one shop's lighting."""
    if len(y):
        log.info(
            "Held out in turn, %d support examples get %s %.2f. Inputs from another place or day "
            "may score far lower, so measure the predictor on such inputs.",
            *(len(y), target.comparison_metric, target.comparison_score(scores, y)),
        )
    else:
        log.warning(UNCALIBRATED, "no class has a second example to hold out")
