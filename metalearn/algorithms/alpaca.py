"""ALPaCA (Harrison, Sharma and Pavone, 2018; arXiv:1807.08912), and its form for classes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn import GradientBased, InputError, Outcome, SupportSet, Task

Weights: TypeAlias = dict[str, Tensor]

#: The prior's scales must move by orders of magnitude at an outer rate that suits the weights.
_SCALE_GAIN = 10.0
_BOUND_ITERATIONS = 6
_NOISE_MOMENTUM = 0.05


class ALPaCA(GradientBased):
    """A Bayesian linear head on learnt features, around a learnt mean function.

    The model's own head is the mean of a Gaussian prior, which has a learnt scale for each feature.
    Adapting replaces it by the posterior's mean in regression, and for classes by an approximate
    mode of the softmax's posterior. Any inner steps follow that; by default there are none. In
    regression, a support example whose targets are all NaN is left out of the closed form.

    Unlike the paper, it trains on the given loss and not on the predictive likelihood, and the
    prior's covariance is diagonal.

    Args:
        prior_scale: The initial deviation of a task's head, in units of the noise.

    Attributes:
        noise: The variance of the targets' noise, a running estimate from the training queries.
    """

    def __init__(
        self, model: torch.nn.Module, *, prior_scale: float = 1.0, steps: int = 0, **options: Any
    ) -> None:
        super().__init__(model, steps=steps, **options)
        self.require_arguments("positive number", prior_scale=prior_scale)
        self.find_head().require_linear(with_bias=True)
        like = self.find_head().layer.weight
        self._prior_scale = prior_scale
        # An objective's targets need not be the head's outputs, so they give no noise.
        self._has_objective = options.get("objective") is not None
        self.log_scales = torch.nn.Parameter(like.new_zeros(like.shape[1] + 1))
        self.noise = torch.nn.Buffer(like.new_ones(like.shape[0]))

    def prior_scales(self) -> Tensor:
        """The prior's deviation for each of the head's inputs, and last for its bias."""
        width = len(self.log_scales) - 1
        start = F.pad(torch.full_like(self.log_scales[1:], width**-0.5), (0, 1), value=1.0)
        return self._prior_scale * start * (_SCALE_GAIN * self.log_scales).exp()

    def starting_weights(self, support: SupportSet) -> Weights:
        if not isinstance(y := support.y, Tensor):
            raise InputError("ALPaCA fits its head to the targets, so they must be one tensor.")
        head, prior = self.find_head(), self._prior(support.ways)
        with support.first_pass(prior):
            features = head.features(lambda: self.loss(prior, support.x, y))
        weight, bias = (prior[name].to(features.dtype) for name in head.names())
        with torch.autocast(features.device.type, enabled=False):
            scaled, mean = self._scaled(features), F.linear(features, weight, bias)
            if (target := head.target(y)).is_continuous:
                is_known = ~y.reshape(mean.shape).isnan().all(1, keepdim=True)
                residuals = target.residuals(mean, y).where(is_known, 0)
                change = _ridge_solver(scaled * is_known, 1.0)(residuals)
            else:
                # Newton's method with the Hessian's bound of 1/2 (Böhning, 1992) never diverges.
                solve, shift = _ridge_solver(scaled, 2.0), torch.zeros_like(mean)
                for _ in range(_BOUND_ITERATIONS):
                    change = solve(shift + 2 * target.residuals(mean + shift, y))
                    shift = scaled @ change
        change = change.T * self.prior_scales()
        fitted = head.weights(weight + change[:, :-1], bias + change[:, -1])
        return prior | {n: w.requires_grad_() if w.is_leaf else w for n, w in fitted.items()}

    def training_objective(self, task: Task) -> Outcome:
        weights = self.adapt_to(task)
        outcome = self.score_queries(weights, task)
        if self._has_objective or not self.find_head().target(task.query_y).is_continuous:
            return outcome
        with torch.no_grad():
            factor, prediction = self._variance_factor(task.query_x, task.support_x, weights)
            seen = ((task.query_y.reshape(prediction.shape) - prediction).square() / factor).mean(0)
            noise = self.noise.lerp(seen.to(self.noise), _NOISE_MOMENTUM)
        return replace(outcome, buffers=outcome.buffers | {"noise": noise})

    def predict_variance(self, x: Any, support_x: Any, weights: Weights) -> Tensor:
        """In regression, return the predictive variance of each target.

        Args:
            x: The inputs to predict for.
            support_x: The inputs of the support set.
            weights: What ``adapt`` returned for that support set.
        """
        return self._variance_factor(x, support_x, weights)[0] * self.noise

    def ablation_weights(self, task: Task) -> dict[str, Weights]:
        found = {"no_adaptation": self._prior(task.ways)}
        if self.default_steps():
            found["no_inner_steps"] = self.adapt_to(task, steps=0)
        return found

    def _prior(self, ways: int | None) -> Weights:
        """A class that the head has no row for starts from zeros."""
        head, own = self.find_head(), Weights(self.model.named_parameters())
        if ways is None or not (more := ways - len(head.layer.weight)):
            return own
        weight, bias = F.pad(head.layer.weight, (0, 0, 0, more)), F.pad(head.layer.bias, (0, more))
        return own | head.weights(weight, bias)

    def _scaled(self, features: Tensor) -> Tensor:
        return F.pad(features, (0, 1), value=1.0) * self.prior_scales()

    def _variance_factor(self, x: Any, support_x: Any, weights: Weights) -> tuple[Tensor, Tensor]:
        """The predictive variance in units of the noise, and the head's output."""
        head = self.find_head()
        features = head.features(lambda: self.predict(x, weights))
        support = self._scaled(head.features(lambda: self.predict(support_x, weights)))
        with torch.autocast(features.device.type, enabled=False):
            query = self._scaled(features)
            explained = (query * _ridge_solver(support, 1.0)(support @ query.T).T).sum(1)
            output = F.linear(features, *(weights[name].to(features) for name in head.names()))
        return 1 + (query.square().sum(1) - explained).clamp(min=0).unsqueeze(1), output


def _ridge_solver(x: Tensor, ridge: float) -> Callable[[Tensor], Tensor]:
    """A function from targets to coefficients. Its system has the size of the smaller side of x.

    In float64 on a CPU, since a wide prior makes the system ill-conditioned.
    """
    wide = x.double() if x.device.type == "cpu" else x
    diagonal = ridge * torch.eye(min(x.shape), dtype=wide.dtype, device=x.device)
    if len(x) <= x.shape[1]:
        first, second = wide.T, torch.linalg.inv_ex(wide @ wide.T + diagonal).inverse
    else:
        first, second = torch.linalg.inv_ex(wide.T @ wide + diagonal).inverse, wide.T
    return lambda y: (first @ (second @ y.to(wide))).to(x.dtype)
