"""The distributions of actions. Each is one tensor, whose last axis holds its parameters.

Unlike those of ``torch.distributions``, they sample from given noise, and their KL divergence stays
finite for a very unlikely action.
"""

import math
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from metalearn.core.errors import InputError

#: A forbidden action's logit of minus infinity would make the entropy and the KL NaN.
LEAST_LOGIT = -1e9


@dataclass(frozen=True)
class Gaussian:
    """Independent normal values. ``parameters`` holds the means, and then the log deviations."""

    parameters: Tensor

    def sample(self, uniform: Tensor) -> Tensor:
        mean, log_std = self.parameters.chunk(2, -1)
        return mean + log_std.exp() * torch.special.ndtri(uniform).to(mean)

    def mode(self) -> Tensor:
        return self.parameters.chunk(2, -1)[0]

    def log_probability(self, actions: Tensor) -> Tensor:
        mean, log_std = self.parameters.chunk(2, -1)
        distance = (actions - mean) * (-log_std).exp()
        return -(distance * distance / 2 + log_std + math.log(2 * math.pi) / 2).sum(-1)

    def entropy(self) -> Tensor:
        return (self.parameters.chunk(2, -1)[1] + math.log(2 * math.pi * math.e) / 2).sum(-1)

    def kl(self, other: "Distribution") -> Tensor:
        shift, growth = (other.parameters - self.parameters).chunk(2, -1)
        distance = shift * (-other.parameters.chunk(2, -1)[1]).exp()
        return (growth + ((-2 * growth).expm1() + distance * distance) / 2).sum(-1)

    def fisher_product(self, change: Tensor) -> Tensor:
        of_mean, of_log_std = change.chunk(2, -1)
        precision = (-2 * self.parameters.chunk(2, -1)[1]).exp()
        return torch.cat([precision * of_mean, 2 * of_log_std], -1)


@dataclass(frozen=True)
class Categorical:
    """One of several actions. ``parameters`` holds their logits."""

    parameters: Tensor

    def sample(self, uniform: Tensor) -> Tensor:
        # The first action whose cumulative probability passes the number.
        return (self.parameters.softmax(-1).cumsum(-1)[..., :-1] < uniform).sum(-1)

    def mode(self) -> Tensor:
        return self.parameters.argmax(-1)

    def log_probability(self, actions: Tensor) -> Tensor:
        return self.parameters.log_softmax(-1).gather(-1, actions.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        logs = self.parameters.log_softmax(-1)
        return -(logs.exp() * logs).sum(-1)

    def kl(self, other: "Distribution") -> Tensor:
        logs = self.parameters.log_softmax(-1)
        return (logs.exp() * (logs - other.parameters.log_softmax(-1))).sum(-1)

    def fisher_product(self, change: Tensor) -> Tensor:
        shares = self.parameters.softmax(-1)
        return shares * (change - (shares * change).sum(-1, keepdim=True))


Distribution: TypeAlias = Gaussian | Categorical


def distribution_from(output: object) -> Distribution:
    """Read a policy's output: logits, or a pair of the mean and the log standard deviation."""
    if isinstance(output, Tensor):
        return Categorical(output.clamp(min=LEAST_LOGIT))
    if isinstance(output, tuple | list) and [isinstance(p, Tensor) for p in output] == [True] * 2:
        return Gaussian(torch.cat([output[0], output[1].expand_as(output[0])], -1))
    raise InputError(
        f"The policy returns a {type(output).__name__}. Return a tensor of logits for discrete "
        "actions, or the pair (mean, log_std) for continuous ones."
    )
