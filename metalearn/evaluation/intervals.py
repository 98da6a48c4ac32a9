"""Prediction intervals, from the errors on held-out tasks.

An interval is a quantile of those errors, times an input's *spread*. The spread is the posterior's
deviation for an algorithm with a Bayesian linear head, and otherwise 1.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.kernels import in_task
from metalearn.core.task import Task
from metalearn.core.trees import Weights
from metalearn.core.wording import setting
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import scores_in
from metalearn.learner.placement import evaluating, placed_task

#: The pooled noise counts as this many of a task's own residuals.
_PRIOR_ROWS = 8
_MOST_STORED_ERRORS = 999


@dataclass(frozen=True)
class HeldOut:
    """Each tensor has a row for each query, and a column for each target."""

    targets: Tensor
    predictions: Tensor
    spreads: Tensor
    prior_errors: Tensor

    def errors(self) -> Tensor:
        return (self.targets - self.predictions).abs() / self.spreads


def held_out_predictions(algorithm: Algorithm, tasks: Iterable[Task]) -> HeldOut:
    rows = []
    with evaluating(algorithm) as algorithm:
        for task in (placed_task(algorithm, task) for task in tasks):
            with in_task(task):
                weights = algorithm.adapt_to(task)
                found = _outputs(algorithm, task.query_x, weights)
                prior = _outputs(algorithm, task.query_x, prior_weights(algorithm, task))
                y, spread = task.query_y.reshape(found.shape), torch.ones_like(found)
                if (state := posterior(algorithm, task, weights)) is not None:
                    spread = spread_of(state, _features(algorithm, task.query_x, weights))
            rows.append(torch.stack([y, found, spread.to(found), (y - prior).abs()]))
    return HeldOut(*torch.cat(rows, 1).cpu().double())


def prior_weights(algorithm: Algorithm, task: Task) -> Weights:
    return algorithm.ablation_weights(task)["no_adaptation"]


def posterior(algorithm: Any, task: Task, weights: Weights) -> dict[str, Tensor] | None:
    """What ``spread_of`` needs, for an algorithm that has ``prior_scales()`` and ``noise``."""
    if not hasattr(algorithm, "prior_scales"):
        return None
    scales, x = algorithm.prior_scales().double(), task.support_x
    features = F.pad(_features(algorithm, x, weights).double(), (0, 1), value=1.0) * scales
    left, singular, right = torch.linalg.svd(features, full_matrices=False)
    shares = (singular / (1 + singular.square()).sqrt()).unsqueeze(1)
    prior = _outputs(algorithm, x, prior_weights(algorithm, task))
    residuals = (task.support_y.reshape(prior.shape) - prior).double()
    own = residuals.square().sum(0) - (shares * (left.T @ residuals)).square().sum(0)
    noise = (_PRIOR_ROWS * algorithm.noise + own.clamp(min=0)) / (_PRIOR_ROWS + len(residuals))
    state = {"scales": scales, "explained": shares * right, "noise": noise}
    return {name: tensor.detach().cpu() for name, tensor in state.items()}


def spread_of(state: dict[str, Tensor], features: Tensor) -> Tensor:
    scaled = F.pad(features.cpu().double(), (0, 1), value=1.0) * state["scales"]
    doubt = scaled.square().sum(1) - (scaled @ state["explained"].T).square().sum(1)
    return ((1 + doubt.clamp(min=0)).unsqueeze(1) * state["noise"]).sqrt()


def thinned(errors: Tensor) -> list[list[float]]:
    """Sorted, and few enough to store. They keep their meaning for ``error_quantile``."""
    ordered, count = errors.sort(0).values, min(len(errors), _MOST_STORED_ERRORS)
    places = (torch.arange(1, count + 1) * (len(errors) + 1) / (count + 1)).ceil().long() - 1
    return ordered[places.clamp(max=len(errors) - 1)].tolist()


def error_quantile(ordered: Tensor, level: float) -> Tensor:
    """The split-conformal quantile of sorted errors."""
    if not 0 < level < 1:
        raise InputError(f"An interval's level must be between 0 and 1, such as 0.9, not {level}.")
    if (rank := math.ceil(level * (len(ordered) + 1) - 1e-9)) > len(ordered):
        raise InputError(
            f"The run kept {len(ordered)} held-out errors, too few for an interval of {level:g}. "
            f"Ask for a lower level, or train with a higher {setting('trainer.val_tasks')}."
        )
    return ordered[rank - 1]


def _outputs(algorithm: Algorithm, x: Any, weights: Weights) -> Tensor:
    found = scores_in(algorithm.predict(x, weights))
    return found.reshape(len(found), -1)


def _features(algorithm: Algorithm, x: Any, weights: Weights) -> Tensor:
    return algorithm.find_head().features(lambda: algorithm.predict(x, weights))
