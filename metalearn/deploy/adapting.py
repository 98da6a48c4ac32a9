"""Adapting an algorithm to each group of a support set. A set without groups counts as one."""

import logging
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from metalearn.core.errors import InputError, first_line, listing
from metalearn.core.kernels import in_task
from metalearn.core.targets import Categories, Target
from metalearn.core.targets.categories import TooFewOutputs
from metalearn.core.task import Task
from metalearn.core.trees import Weights, map_tensors, rows_of
from metalearn.core.wording import setting, worded
from metalearn.deploy.adapted import Adapted, Examples, Group
from metalearn.deploy.calibration import (
    UNCALIBRATED,
    calibrated_over_groups,
    cross_validated,
    fitted_to,
    name_features,
)
from metalearn.deploy.network import Network
from metalearn.deploy.support import Labelled, Options, as_task, head_inputs, head_path, part_of
from metalearn.evaluation.divergence import has_diverged, support_loss
from metalearn.evaluation.intervals import posterior, prior_weights
from metalearn.execution.results import Results
from metalearn.execution.runner import Runner
from metalearn.learner.algorithm import Algorithm, with_statistics
from metalearn.learner.gradient_based import GradientBased
from metalearn.learner.losses import scores_in
from metalearn.models.pretrained import backbone_in
from metalearn.storage.specs import Stored

log = logging.getLogger(__name__)

_MOST_POOLED_ROWS = 2000


class Adapting(NamedTuple):
    """How to adapt to a support set, as ``Predictor.from_run`` describes."""

    options: Options
    steps: int | None = None
    extras: object = None
    calibrate: bool | None = None


class _Fit(NamedTuple):
    """One task's weights. If adaptation diverged, they are those of the inner step ``stop``."""

    weights: Weights
    stop: int | None = None
    has_blown_up: bool = False


def adapt_to_support(
    algorithm: Algorithm, start: Adapted, examples: Labelled, how: Adapting, facts: Stored
) -> Adapted:
    """Fill in ``start``. The algorithm is in eval mode. ``facts`` is a run's ``inputs.json``."""
    task, target = as_task(algorithm, start.inputs, examples, how.extras), start.target
    if not (is_one := len(start.groups) == 1) and task.extras:
        raise InputError("extras are for a support set of one task.")
    calibrate = _calibrates(target, how.calibrate, facts)
    # A closed-form method has no learnt head to lose, and a ridge head can be corrected later.
    asks_for_ridge = how.calibrate and algorithm.steps is None
    suits_ridge = asks_for_ridge or backbone_in(algorithm.model) is not None
    prefers_ridge = calibrate and suits_ridge and is_one and how.steps is None
    if prefers_ridge and _steps_only_head(algorithm):  # its head need not fit the number of classes
        return with_ridge_head(algorithm, start, task)
    tasks = {group: part_of(task, rows) for group, rows in examples.groups.items() if len(rows)}
    try:
        weights, groups = _adapt_groups(algorithm, start, task, tasks, how.steps)
    except TooFewOutputs as error:
        raise _wrong_head(algorithm, error.outputs, target.names or []) from None
    if target.names:
        may_cut = is_one and facts.get("has_variable_ways", False)
        weights = _fitting_classes(algorithm, weights, task, target.names, may_cut)
    if prefers_ridge and _changes_only_head(algorithm, weights):
        return with_ridge_head(algorithm, start, task)
    adapted = replace(start, groups=groups, weights=_stored(algorithm.model, weights))
    if adapted.errors and any(group.posterior for group in groups):
        return replace(adapted, errors=adapted.errors._replace(layer=head_path(algorithm)))

    def adapt(parts: list[Task]) -> list[Weights]:
        return [fit.weights for fit in _adapt_each(algorithm, parts, how.steps)]

    try:
        if target.has_probabilities and is_one and how.calibrate is not False:
            return cross_validated(algorithm, adapted, task, weights, adapt, calibrate)
        if calibrate:
            return calibrated_over_groups(algorithm, adapted, list(tasks.values()), adapt)
    except Exception as error:  # the user's code may fail on a part, and yet work on the whole
        level = logging.WARNING if calibrate else logging.DEBUG
        log.log(level, UNCALIBRATED, first_line(error).rstrip("."))
    return adapted


def with_ridge_head(algorithm: Algorithm, start: Adapted, task: Task) -> Adapted:
    """Answer by a ridge head on the features that the model, as it is, gives the support set."""
    own, layer = Weights(algorithm.model.named_parameters()), head_path(algorithm)
    features_of = partial(Network(start, algorithm.model).features, layer=layer)
    names = name_features(start.inputs, start.target.names or [], features_of)
    examples = Examples(head_inputs(algorithm, own, task.support_x), task.support_y.cpu(), names)
    start = replace(start, weights=_stored(algorithm.model, own))
    return fitted_to(examples, start, start.categories, layer)


def _calibrates(target: Target, asked: bool | None, facts: Stored) -> bool:
    if not isinstance(target, Categories):
        return False
    return target.needs_calibration or bool(facts.get("calibrate")) if asked is None else asked


def _stored(model: torch.nn.Module, weights: Weights) -> Weights:
    """A copy of the weights on the CPU, with the model's other persistent buffers."""
    kept = model.state_dict().keys()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in kept}
    return map_tensors(_copied, buffers | weights)


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)


def _adapt_groups(
    algorithm: Algorithm, start: Adapted, whole: Task, tasks: dict[Group, Task], steps: int | None
) -> tuple[Weights, tuple[Group, ...]]:
    """The shared weights, and each group with those of its weights that differ from them."""
    has_prior = start.target.is_continuous or bool(start.inputs.classes)
    if not (is_one := len(start.groups) == 1) and not has_prior:
        raise InputError(
            f"The support set has {len(start.groups)} tasks, but in this run each task has its "
            "own classes, so a predictor serves one. Keep one task's rows."
        )
    if empty := [group.name for group in start.groups if group not in tasks]:
        log.warning("Warning: %s have no row to adapt to, so they get the prior.", listing(empty))
    fits = dict(zip(tasks, _adapt_each(algorithm, list(tasks.values()), steps), strict=True))
    _report_divergence(algorithm, whole, fits, is_one, has_prior)
    if is_one:
        (shared,) = (fit.weights for fit in fits.values())
    else:
        stride = len(whole.support_y) // _MOST_POOLED_ROWS + 1
        with in_task(pooled := part_of(whole, slice(None, None, stride))):
            prior = prior_weights(algorithm, pooled)
            shared = with_statistics(algorithm, prior, pooled.support_x, pooled.support_y)
        log.info("Adapted to %d tasks, from %d rows.", len(fits), len(whole.support_y))
    fitted = [fit.weights for fit in fits.values()]
    differing = [name for name, w in shared.items() if any(not w.equal(f[name]) for f in fitted)]
    takes_all_steps = steps is None or steps >= algorithm.default_steps()

    def finished(group: Group) -> Group:
        (own, stop, _), state = fits.get(group, _Fit(shared, stop=0)), None
        if (is_adapted := takes_all_steps and stop is None) and start.target.is_continuous:
            with in_task(tasks[group]):
                state = posterior(algorithm, tasks[group], own)
        weights, state = map_tensors(_copied, ({name: own[name] for name in differing}, state))
        return replace(group, weights=weights, is_adapted=is_adapted, posterior=state)

    return shared, tuple(map(finished, start.groups))


def _report_divergence(
    algorithm: Algorithm, whole: Task, fits: dict[Group, _Fit], is_one: bool, has_prior: bool
) -> None:
    """A lone group may get the prior after a slight overshoot, but not after a blow-up."""

    def is_useless(fit: _Fit) -> bool:
        # Before the first step, only an algorithm with a closed-form start has learnt anything.
        if is_one and fit.stop == 0 and "no_inner_steps" not in algorithm.ablation_weights(whole):
            return fit.has_blown_up or not has_prior
        return not all(weight.isfinite().all() for weight in fit.weights.values())

    broken = [group for group, fit in fits.items() if is_useless(fit)]
    stops = {group: fit.stop for group, fit in fits.items() if fit.stop is not None}
    names = listing(group.name for group in broken or stops if group.name)
    to = names and f" to {names}"
    fix = (
        "Look for mistyped or extreme values in the support set, or train with a lower value of "
        f"{setting('algorithm.lr')}."
    )
    if broken:
        raise InputError(f"Adaptation{to} diverged, and gave no usable weights. {fix}")
    if stops:
        outcome = "so it stops at the inner step with the lowest support loss"
        steps = listing(stops.values())
        log.warning("Warning: adaptation%s diverged, %s: %s. %s", to, outcome, steps, fix)


def _adapt_each(algorithm: Algorithm, tasks: list[Task], steps: int | None) -> list[_Fit]:
    """Adapt to the first task alone, to find the weights that change, and the rest in batches."""

    def adapt(task: Task) -> Results:
        weights = algorithm.adapt_to(task, steps=steps)
        return Results(summed={}, listed={name: weights[name].clone() for name in changed})

    finals = [algorithm.adapt_to(task, steps=steps) for task in tasks[:1]]
    if others := tasks[1:]:
        own = {name: weight.data_ptr() for name, weight in algorithm.model.named_parameters()}
        changed = [name for name, w in finals[0].items() if w.data_ptr() != own.get(name)]
        run = Runner(
            adapt, algorithm, execution="auto", chunk_size=None, expected_calls=1, quiet=True
        )
        stacked = run(others).listed
        finals += [finals[0] | {n: w[at] for n, w in stacked.items()} for at in range(len(others))]
    return list(map(partial(_checked, algorithm, steps), tasks, finals))


def _checked(algorithm: Algorithm, steps: int | None, task: Task, final: Weights) -> _Fit:
    """If adaptation has diverged, go back to the step with the lowest support loss."""
    if algorithm.steps is None or not (algorithm.default_steps() if steps is None else steps):
        return _Fit(final)
    loss_at = partial(support_loss, algorithm, task)
    first, last = loss_at(algorithm.adapt_to(task, steps=0)), loss_at(final)
    if not has_diverged(first, last):
        return _Fit(final)
    losses = torch.stack(list(map(loss_at, algorithm.weights_by_step(task, steps=steps))))
    stop = int(losses.nan_to_num(torch.inf).argmin())
    has_blown_up = not last - first < first.abs().clamp(min=1)
    return _Fit(algorithm.adapt_to(task, steps=stop), stop, has_blown_up)


def _fitting_classes(
    algorithm: Algorithm, weights: Weights, task: Task, classes: list[str], may_cut: bool
) -> Weights:
    """The weights with one output for each class, or an error."""
    with in_task(task):
        outputs = scores_in(algorithm.predict(rows_of(task.support_x, slice(2)), weights)).shape[1]
    if outputs == len(classes):
        return weights
    if outputs < len(classes) or not may_cut:
        raise _wrong_head(algorithm, outputs, classes)
    return weights | {name: weights[name][: len(classes)] for name in algorithm.find_head().names()}


def _wrong_head(algorithm: Algorithm, outputs: int, classes: list[str]) -> InputError:
    others = worded(
        python="ProtoMAML, ProtoNet, R2D2 or ALPaCA",
        command="algorithm=protomaml, protonet, r2d2 or alpaca",
    )
    return InputError(
        f"{type(algorithm).__name__} learnt a head for {outputs} classes, but there are "
        f"{len(classes)}: {listing(classes)}. Give it {outputs}, or train with {others}, whose "
        "heads take any number."
    )


def _steps_only_head(algorithm: Algorithm) -> bool:
    """Whether it is known, without adapting, that everything before the head stays as it is."""
    if not isinstance(algorithm, GradientBased) or algorithm.norm != "frozen":
        return False
    own, head = algorithm.adapting_parameters(), f"{head_path(algorithm)}."
    return bool(own) and all(name.startswith(head) for name in own)


def _changes_only_head(algorithm: Algorithm, weights: Weights) -> bool:
    head, own = f"{head_path(algorithm)}.".lstrip("."), algorithm.model.state_dict()
    return all(n.startswith(head) or (n in own and w.equal(own[n])) for n, w in weights.items())
