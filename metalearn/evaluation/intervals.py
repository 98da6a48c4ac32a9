"""Prediction intervals, from the errors on held-out tasks.

An interval is a quantile of those errors, times an input's *spread*. The spread is the posterior's
deviation for an algorithm with a Bayesian linear head, and otherwise 1.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.task import Task
from metalearn.core.trees import Batch, Weights
from metalearn.core.wording import setting
from metalearn.learner.algorithm import Algorithm, with_statistics
from metalearn.learner.losses import scores_in
from metalearn.learner.placement import evaluating
from metalearn.nn.binding import altered

#: The level at which a test and a predictor's score report the coverage.
LEVEL = 0.9
#: An interval of that level needs so many held-out errors.
FEWEST_ERRORS = 9
#: A run with more targets than this for each example keeps no errors.
MOST_TARGETS = 10_000
#: In a task's estimate of its noise, the noise of training counts as this many rows.
_PRIOR_ROWS = 8
#: Between these numbers of errors are kept for each target: fewer if there are many targets.
_FEWEST_KEPT, _MOST_KEPT, _KEPT_IN_ALL = 99, 999, 100_000
#: A step ahead with fewer errors than this borrows those of its neighbours.
_ERRORS_FOR_A_STEP = 200


@dataclass(frozen=True)
class HeldOut:
    """Each tensor has a row for each query, and a column for each target."""

    targets: Tensor
    predictions: Tensor
    spreads: Tensor
    prior_errors: Tensor

    def errors(self) -> Tensor:
        return (self.targets - self.predictions).abs() / self.spreads


@runtime_checkable
class _HasBayesianHead(Protocol):
    """An algorithm such as ALPaCA. It also has a buffer ``noise``, with each target's variance."""

    def prior_scales(self) -> Tensor: ...


class Posterior(NamedTuple):
    """The posterior of a Bayesian linear head, given one support set.

    Attributes:
        scales: The prior's deviation for each feature, and last for the bias.
        explained: The directions of the scaled features in which the support set reduces the
            variance. Each row's squared length is the share by which it does.
        noise: The variance of each target's noise.
    """

    scales: Tensor
    explained: Tensor
    noise: Tensor

    def spread(self, features: Tensor) -> Tensor:
        """The predictive deviation of each target, given the head's inputs."""
        scaled = F.pad(features.to(self.scales), (0, 1), value=1.0) * self.scales
        variance = scaled.square().sum(1) - (scaled @ self.explained.T).square().sum(1)
        return ((1 + variance.clamp(min=0)).unsqueeze(1) * self.noise).sqrt()


@contextmanager
def as_deployed(algorithm: Algorithm) -> Iterator[Algorithm]:
    """The algorithm in eval mode, and not transductive, since a predictor may get a lone input."""
    norm = "support" if algorithm.transductive else algorithm.norm
    with altered(algorithm, norm=norm) as view, evaluating(view) as deployed:
        yield deployed


def held_out_rows(algorithm: Algorithm, task: Task, weights: Weights) -> Tensor:
    """The fields of ``HeldOut`` for one task, stacked, as a predictor would answer its queries."""
    with as_deployed(algorithm) if algorithm.transductive else nullcontext(algorithm) as deployed:
        weights = with_statistics(deployed, weights, task.support_x, task.support_y)
        found = outputs_of(deployed, task.query_x, weights)
        prior = outputs_of(deployed, task.query_x, prior_weights(deployed, task))
        y, spread = task.query_y.reshape(found.shape), torch.ones_like(found)
        if (state := posterior(deployed, task, weights)) is not None:
            spread = state.spread(head_features(deployed, task.query_x, weights))
    return torch.stack([y, found, spread.to(found), (y - prior).abs()])


def prior_weights(algorithm: Algorithm, task: Task) -> Weights:
    return algorithm.ablation_weights(task)["no_adaptation"]


def posterior(algorithm: Algorithm, task: Task, weights: Weights) -> Posterior | None:
    """``None`` unless the algorithm has a Bayesian head."""
    if not isinstance(algorithm, _HasBayesianHead):
        return None
    scales, x = algorithm.prior_scales().double(), task.support_x
    features = F.pad(head_features(algorithm, x, weights).double(), (0, 1), value=1.0) * scales
    left, singular, right = torch.linalg.svd(features, full_matrices=False)
    shares = (singular / (1 + singular.square()).sqrt()).unsqueeze(1)
    prior = outputs_of(algorithm, x, prior_weights(algorithm, task))
    residuals = (task.support_y.reshape(prior.shape) - prior).double()
    own = residuals.square().sum(0) - (shares * (left.T @ residuals)).square().sum(0)
    trained = _PRIOR_ROWS * algorithm.get_buffer("noise")
    noise = (trained + own.clamp(min=0)) / (_PRIOR_ROWS + len(residuals))
    return Posterior(scales.detach(), shares * right, noise)


def thinned(errors: Tensor) -> list[list[float]]:
    """Evenly spaced quantiles of the errors, few enough to store, for ``error_quantile``."""
    return _spaced(errors, max(_KEPT_IN_ALL // errors.shape[1], _FEWEST_KEPT)).tolist()


def errors_by_step(errors: Tensor, fewest_steps: int = 1) -> Tensor:
    """Sorted errors for ``error_quantile``, from those of held-out forecasts.

    Both have a column for each step ahead. In the given ones, NaN is an error that is not known.
    Each step takes the errors of the nearest ``fewest_steps``, or of more if those have too few.
    """
    is_known, steps = errors.isfinite(), torch.arange(errors.shape[1])
    counts, columns = is_known.sum(0), []
    for step in steps:
        nearest = (steps - step).abs().argsort(stable=True)
        needed = int((counts[nearest].cumsum(0) < _ERRORS_FOR_A_STEP).sum()) + 1
        taken = nearest[: max(needed, fewest_steps)]
        columns.append(errors[:, taken][is_known[:, taken]].unsqueeze(1))
    most = min(*map(len, columns), max(_KEPT_IN_ALL // len(columns), _FEWEST_KEPT))
    return torch.cat([_spaced(column, most) for column in columns], 1)


def _spaced(errors: Tensor, most: int) -> Tensor:
    ordered, count = errors.sort(0).values, min(len(errors), _MOST_KEPT, most)
    places = (torch.arange(1, count + 1) * (len(errors) + 1) / (count + 1)).ceil().long() - 1
    return ordered[places.clamp(max=len(errors) - 1)]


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


def outputs_of(algorithm: Algorithm, x: Batch, weights: Weights) -> Tensor:
    found = scores_in(algorithm.predict(x, weights))
    return found.reshape(len(found), -1)


def head_features(algorithm: Algorithm, x: Batch, weights: Weights) -> Tensor:
    return algorithm.find_head().features(lambda: algorithm.predict(x, weights))
