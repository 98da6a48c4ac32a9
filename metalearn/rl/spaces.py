"""An environment's observations and actions, and how a policy's tensors map to them."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, quoted
from metalearn.rl.distributions import Categorical, Distribution, Gaussian

_FOR_A_FAILURE = "For a failure, give a large penalty and terminate the episode."


@dataclass(frozen=True)
class Discrete:
    """The whole numbers from ``start`` on. A policy sees an observation as a one-hot vector."""

    size: int
    start: int = 0

    def read(self, observation: object) -> np.ndarray:
        """One observation from an environment, checked and copied."""
        value = np.asarray(observation)
        if value.ndim or value.item() not in range(self.start, self.start + self.size):
            raise InputError(
                f"The observation {quoted(observation)} does not fit its space: the whole numbers "
                f"from {self.start} to {self.start + self.size - 1}."
            )
        return value.astype(np.float64)

    def to_policy(self, observations: Tensor) -> Tensor:
        choices = torch.arange(self.start, self.start + self.size, device=observations.device)
        return observations.reshape(-1, 1) == choices

    def from_policy(self, actions: Tensor) -> Tensor:
        return actions + self.start


@dataclass(frozen=True)
class Box:
    """Arrays of real numbers. A policy sees them flattened."""

    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self, observation: object) -> np.ndarray:
        """Declared bounds and types are not enforced, since many environments leave their own."""
        values = np.asarray(observation)
        if values.shape != self.shape or values.dtype.kind not in "biuf":
            raise InputError(
                f"The observation {quoted(observation)} does not fit its space, which holds "
                f"numbers of the shape {self.shape}."
            )
        if not np.isfinite(values).all():
            raise InputError(f"The environment's observation is not finite. {_FOR_A_FAILURE}")
        # A copy, since an environment may return a reversed view, or write to the array later.
        return values.astype(np.float64, order="C")

    def to_policy(self, observations: Tensor) -> Tensor:
        return observations.reshape(-1, self.size)


@dataclass(frozen=True)
class ActionBox(Box):
    """Continuous actions, which are clipped to the bounds.

    A policy's -1 to 1 spans two finite bounds. With ``follows_bound``, that range moves as far as
    it must to lie within a single finite bound.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    dtype: torch.dtype = torch.float32
    follows_bound: bool = field(default=True, compare=False, repr=False)

    def from_policy(self, actions: Tensor) -> Tensor:
        # The bounds must not be rounded to a coarser type, or a clipped action might pass them.
        actions = actions.to(torch.promote_types(actions.dtype, self.dtype))
        low, high, centre, radius = actions.new_tensor(self._mapping)
        clipped = (centre + radius * actions).maximum(low).minimum(high)
        return clipped.reshape(*actions.shape[:-1], *self.shape).to(self.dtype)

    @cached_property
    def _mapping(self) -> list[list[float]]:
        # Some environments write the largest float for infinity.
        low, high = np.clip([self.low, self.high], -1e300, 1e300)
        is_bounded, inside = high - low < 1e30, np.clip(0, low + 1, high - 1) * self.follows_bound
        centre = np.where(is_bounded, (low + high) / 2, inside)
        radius = np.where(is_bounded, (high - low) / 2, 1)
        return [list(self.low), list(self.high), centre.tolist(), radius.tolist()]


@dataclass
class Spaces:
    """The two spaces of an environment.

    Attributes:
        kind: The distribution of its actions.
        width: The number of that distribution's parameters.
        noise_size: The uniform numbers that it takes to draw an action.
    """

    observations: Box | Discrete
    actions: ActionBox | Discrete

    def __post_init__(self) -> None:
        self.is_discrete, size = isinstance(self.actions, Discrete), self.actions.size
        self.kind = Categorical if self.is_discrete else Gaussian
        self.width, self.noise_size = (size, 1) if self.is_discrete else (2 * size, size)

    def require_fit(self, policy: Distribution, model: str) -> None:
        if (found := (type(policy), policy.parameters.shape[-1])) != (self.kind, self.width):
            raise InputError(
                f"The policy gives {_outputs(*found)}, but this environment's actions need "
                f"{_outputs(self.kind, self.width)}. Use ml.models.{model}("
                f"{self.observations.size}, {self.actions.size}, discrete={self.is_discrete})."
            )


def _outputs(kind: type, width: int) -> str:
    return f"{width} logits" if kind is Categorical else f"a (mean, log_std) of {width // 2} values"


def read_reward(reward: object) -> float:
    if (value := np.asarray(reward, np.float64)).size != 1:
        raise InputError(f"The reward must be one number, not {quoted(reward)}.")
    if not math.isfinite(value.item()):
        raise InputError(f"The environment's reward is not finite. {_FOR_A_FAILURE}")
    return value.item()
