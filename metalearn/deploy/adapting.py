"""Adapting an algorithm to each group of a support set. A set without groups counts as one."""

import logging
from dataclasses import replace

import torch

from metalearn.core.errors import InputError, first_line, listing
from metalearn.core.kernels import in_task
from metalearn.core.targets import Categories
from metalearn.core.targets.categories import wrong_head
from metalearn.core.task import Task
from metalearn.core.trees import Tree, Weights, map_tensors, rows_of
from metalearn.core.wording import setting
from metalearn.deploy.adapted import Adapted, Group
from metalearn.deploy.calibration import (
    UNCALIBRATED,
    calibrated_over_groups,
    cross_validated,
    fitted_to,
    name_features,
)
from metalearn.deploy.network import Network
from metalearn.deploy.ridge_head import Examples
from metalearn.deploy.stepping import Fit, adapt_each
from metalearn.deploy.support import Labelled, Request, as_task, head_inputs, head_path, part_of
from metalearn.evaluation.intervals import posterior, prior_weights
from metalearn.learner.algorithm import Algorithm, with_statistics
from metalearn.learner.gradient_based import GradientBased
from metalearn.learner.losses import scores_in
from metalearn.models.pretrained import backbone_in
from metalearn.storage.specs import Stored

log = logging.getLogger(__name__)

_MOST_POOLED_ROWS = 2000


class Adaptation:
    """An algorithm in eval mode with one support set. Its methods give a predictor's content."""

    def __init__(self, algorithm: Algorithm, examples: Labelled, how: Request) -> None:
        self._algorithm, self._start, self._how = algorithm, examples.start, how
        self._rows, self._is_one = examples.rows, len(examples.rows) == 1
        if how.extras and not self._is_one:
            raise InputError("extras are for a support set of one group.")
        self._whole = as_task(algorithm, examples, how.extras)

    def by_ridge_head(self) -> Adapted:
        """Answer by a ridge head on the features that the model, as it is, gives the examples."""
        algorithm, start, whole = self._algorithm, self._start, self._whole
        own, layer = Weights(algorithm.model.named_parameters()), head_path(algorithm)
        names = name_features(Network(start, algorithm.model), start.target.names or [], layer)
        given = Examples(head_inputs(algorithm, own, whole.support_x), whole.support_y.cpu(), names)
        return fitted_to(given, replace(start, weights=_stored(algorithm.model, own)), layer)

    def by_algorithm(self, facts: Stored) -> Adapted:
        """Or by a ridge head, where that is better. ``facts`` is a run's ``inputs.json``."""
        algorithm, target, whole = self._algorithm, self._start.target, self._whole
        how, asked = self._how, self._how.calibrate
        if asked is None and isinstance(target, Categories):
            how = how._replace(calibrate=target.needs_calibration or facts.get("calibrate"))
        calibrate = how.calibrate and target.has_probabilities
        # A closed-form method has no learnt head to lose, and a ridge head can be corrected later.
        asks_for_ridge = asked and algorithm.steps is None
        suits_ridge = asks_for_ridge or backbone_in(algorithm.model) is not None
        prefers_ridge = calibrate and suits_ridge and self._is_one and how.steps is None
        if prefers_ridge and _steps_only_head(algorithm):  # its head need not fit the classes
            return self.by_ridge_head()
        tasks = {group: part_of(whole, rows) for group, rows in self._rows.items() if len(rows)}
        weights, groups = self._adapt_groups(tasks)
        if target.names:
            may_cut = self._is_one and facts.get("has_variable_ways", False)
            weights = self._with_outputs(weights, len(target.names), may_cut)
        if prefers_ridge and _changes_only_head(algorithm, weights):
            return self.by_ridge_head()
        adapted = replace(self._start, groups=groups, weights=_stored(algorithm.model, weights))
        if adapted.errors and any(group.posterior for group in groups):
            return replace(adapted, errors=adapted.errors._replace(layer=head_path(algorithm)))
        try:
            if target.has_probabilities and self._is_one and asked is not False:
                return cross_validated(algorithm, how, adapted, whole, weights)
            if calibrate:
                return calibrated_over_groups(algorithm, how, adapted, list(tasks.values()))
        except Exception as error:  # the user's code may fail on a part, and yet work on the whole
            level = logging.WARNING if calibrate else logging.DEBUG
            log.log(level, UNCALIBRATED, first_line(error).rstrip("."))
        return adapted

    def _adapt_groups(self, tasks: dict[Group, Task]) -> tuple[Weights, tuple[Group, ...]]:
        """The shared weights, and each group with those of its weights that differ from them."""
        algorithm, start, steps = self._algorithm, self._start, self._how.steps
        has_prior = start.target.is_continuous or bool(start.inputs.classes)
        if not (self._is_one or has_prior):
            raise InputError(
                f"The support set has {len(start.groups)} groups, but in this run each group has "
                "its own classes, so a predictor serves one. Keep one group's rows."
            )
        if empty := listing(group.name for group in start.groups if group not in tasks):
            log.warning("Warning: %s have no row to adapt to, so they get the prior.", empty)
        fits = dict(zip(tasks, adapt_each(algorithm, list(tasks.values()), steps), strict=True))
        self._report_divergence(fits, has_prior)
        fitted, count = [fit.weights for fit in fits.values()], len(self._whole.support_y)
        shared = fitted[0]
        if not self._is_one:
            rows = slice(None, None, count // _MOST_POOLED_ROWS + 1)
            with in_task(pooled := part_of(self._whole, rows)):
                prior = prior_weights(algorithm, pooled)
                shared = with_statistics(algorithm, prior, pooled.support_x, pooled.support_y)
            log.info("Adapted to %d groups, from %d rows.", len(fits), count)
        differing = [n for n, w in shared.items() if any(not w.equal(own[n]) for own in fitted)]
        takes_all_steps = steps is None or steps >= algorithm.default_steps()

        def finished(group: Group) -> Group:
            (own, stop, _), state = fits.get(group, Fit(shared, stop=0)), None
            if (is_adapted := takes_all_steps and stop is None) and start.target.is_continuous:
                with in_task(tasks[group]):
                    state = posterior(algorithm, tasks[group], own)
            weights, state = _copied(({name: own[name] for name in differing}, state))
            return replace(group, weights=weights, is_adapted=is_adapted, posterior=state)

        return shared, tuple(map(finished, start.groups))

    def _report_divergence(self, fits: dict[Group, Fit], has_prior: bool) -> None:
        """A lone group may get the prior after a slight overshoot, but not after a blow-up."""

        def is_useless(fit: Fit) -> bool:
            # Before the first step, only an algorithm with a closed-form start has learnt anything.
            is_unmoved = self._is_one and fit.stop == 0
            if is_unmoved and "no_inner_steps" not in self._algorithm.ablation_weights(self._whole):
                return fit.has_blown_up or not has_prior
            return not all(weight.isfinite().all() for weight in fit.weights.values())

        broken = [group for group, fit in fits.items() if is_useless(fit)]
        stops = {group: fit.stop for group, fit in fits.items() if fit.stop is not None}
        names = listing(group.name for group in broken or stops if group.name)
        to, rate = names and f" to {names}", setting("algorithm.lr")
        fix = f"Look for mistyped or extreme values in the support set, or lower {rate} in training"
        if broken:
            raise InputError(f"Adaptation{to} diverged, and gave no usable weights. {fix}.")
        if steps := listing(stops.values()):
            outcome = "so it stops at the inner step with the lowest support loss"
            log.warning("Warning: adaptation%s diverged, %s: %s. %s.", to, outcome, steps, fix)

    def _with_outputs(self, weights: Weights, ways: int, may_cut: bool) -> Weights:
        """The weights with one output for each class, or an error."""
        with in_task(self._whole):
            outputs = self._algorithm.predict(rows_of(self._whole.support_x, slice(2)), weights)
        if (count := scores_in(outputs).shape[1]) < ways or (count > ways and not may_cut):
            raise wrong_head(count, ways)
        head = self._algorithm.find_head().names() if count > ways else ()
        return weights | {name: weights[name][:ways] for name in head}


def _stored(model: torch.nn.Module, weights: Weights) -> Weights:
    """A copy of the weights on the CPU, with the model's other persistent buffers."""
    kept = model.state_dict().keys()
    return _copied({name: each for name, each in model.named_buffers() if name in kept} | weights)


def _copied(tree: Tree) -> Tree:
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), tree)


def _steps_only_head(algorithm: Algorithm) -> bool:
    """Whether it is known, without adapting, that everything before the head stays as it is."""
    if not isinstance(algorithm, GradientBased) or algorithm.norm != "frozen":
        return False
    own, head = algorithm.adapting_parameters(), f"{head_path(algorithm)}."
    return bool(own) and all(name.startswith(head) for name in own)


def _changes_only_head(algorithm: Algorithm, weights: Weights) -> bool:
    head, own = f"{head_path(algorithm)}.".lstrip("."), algorithm.model.state_dict()
    return all(n.startswith(head) or (n in own and w.equal(own[n])) for n, w in weights.items())
