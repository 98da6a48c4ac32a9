"""An environment's observations and actions, and how a policy's tensors map to them."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.rl.distributions import Categorical, Distribution


@dataclass(frozen=True)
class Discrete:
    """The whole numbers from ``start`` on. A policy sees an observation as a one-hot vector."""

    size: int
    start: int = 0

    def to_policy(self, observations: Tensor) -> Tensor:
        choices = torch.arange(self.start, self.start + self.size, device=observations.device)
        return observations.reshape(-1, 1) == choices

    def from_policy(self, actions: Tensor) -> Tensor:
        return actions + self.start

    def examples(self) -> Tensor:
        return torch.arange(3) % self.size + self.start


@dataclass(frozen=True)
class Box:
    """Arrays of real numbers. A policy sees them flattened.

    A policy's action is clipped to the bounds. Where both are finite, -1 to 1 spans them.
    """

    shape: tuple[int, ...]
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def to_policy(self, observations: Tensor) -> Tensor:
        return observations.reshape(-1, self.size)

    def from_policy(self, actions: Tensor) -> Tensor:
        low, high, centre, radius = (part.to(actions) for part in self._bounds)
        clipped = (centre + radius * actions).maximum(low).minimum(high)
        return clipped.reshape(*actions.shape[:-1], *self.shape)

    def examples(self) -> Tensor:
        return torch.rand(3, *self.shape, generator=torch.Generator().manual_seed(0))

    @cached_property
    def _bounds(self) -> tuple[Tensor, ...]:
        low, high = torch.tensor([self.low, self.high], dtype=torch.float64)
        is_bounded = high - low < 1e30  # some environments write the largest float for infinity
        centre, radius = (low + high) / 2, (high - low) / 2
        return low, high, centre.where(is_bounded, 0), radius.where(is_bounded, 1)


@dataclass(frozen=True)
class Spaces:
    observations: Box | Discrete
    actions: Box | Discrete

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.actions, Discrete)

    def require_fit(self, policy: Distribution) -> None:
        is_discrete = isinstance(policy, Categorical)
        size = policy.parameters.shape[-1] // (1 if is_discrete else 2)
        if (is_discrete, size) != (self.is_discrete, self.actions.size):
            needed = f"{self.actions.size} logits"
            if not self.is_discrete:
                needed = f"the pair (mean, log_std), with {self.actions.size} values in each"
            raise InputError(
                f"The policy gives {size} {'logits' if is_discrete else 'continuous values'}, but "
                f"this environment's actions need {needed}. Use ml.models.Policy("
                f"{self.observations.size}, {self.actions.size}, discrete={self.is_discrete})."
            )
