"""A policy network for reinforcement learning."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from metalearn import nn
from metalearn.core.errors import require_flag, require_number
from metalearn.models.building_blocks import described, feature_count
from metalearn.models.mlp import MLP

_LEAST_LOG_STD = math.log(1e-6)
#: Scaled observations stay as they are up to this size.
_LINEAR_RANGE = 3.0


class Policy(nn.Module):
    """A fully connected policy for observations of shape (N, in_shape).

    For discrete actions it returns their logits. For continuous ones it returns a Gaussian's mean
    and log standard deviation, which is a parameter and adapts like the others.

    Args:
        in_shape: The number of values in an observation.
        outputs: The number of discrete actions, or of values in a continuous one.
        discrete: Whether the actions are discrete.
        hidden: The widths of the hidden layers.
        activation: ``"relu"``, ``"tanh"``, ``"gelu"`` or ``"silu"``.
        std: The Gaussian's standard deviation before training.
        compress_outliers: Once observations are scaled, values beyond three times their range grow
            only logarithmically. A sensor that was nearly at rest then cannot swamp the others.

    Examples:
        >>> mean, log_std = Policy(2, 2)(torch.zeros(5, 2))
        >>> mean.shape, log_std.shape
        (torch.Size([5, 2]), torch.Size([2]))
    """

    centre: Tensor
    scale: Tensor
    is_scaled: Tensor

    @described
    def __init__(
        self,
        in_shape: int | Sequence[int],
        outputs: int,
        *,
        discrete: bool = False,
        hidden: Sequence[int] = (100, 100),
        activation: str = "relu",
        std: float = 1.0,
        compress_outliers: bool = True,
    ) -> None:
        super().__init__()
        require_flag("discrete", discrete)
        require_flag("compress_outliers", compress_outliers)
        self.compress_outliers = compress_outliers
        require_number("std", std, positive=True)
        self.network = MLP(in_shape, outputs, hidden=hidden, activation=activation)
        for layer in self.network.modules():
            if isinstance(layer, torch.nn.Linear):
                torch.nn.init.xavier_uniform_(layer.weight)
                torch.nn.init.zeros_(layer.bias)
        start = torch.full((outputs,), math.log(std))
        self.log_std = None if discrete else torch.nn.Parameter(start)
        self.register_buffer("centre", torch.zeros(feature_count(in_shape)))
        self.register_buffer("scale", torch.ones(feature_count(in_shape)))
        self.register_buffer("is_scaled", torch.tensor(False))

    def scale_observations(self, low: Tensor, high: Tensor) -> None:
        """Map observations from this range to the range -1 to 1.

        The first training tasks from a Gymnasium source call it, unless you already have.

        Args:
            low: The usual lowest value of each entry of an observation.
            high: The usual highest.
        """
        self.centre.copy_((low + high) / 2)
        self.scale.copy_(torch.where(high > low, 2 / (high - low), 1))
        self.is_scaled.fill_(True)

    def forward(self, x: Tensor, *, weights: Any = None) -> Any:  # type: ignore[override]
        if weights is not None:
            return self(x, weights=weights)
        x = (x - self.centre) * self.scale
        if self.compress_outliers:
            inside = x.clamp(-_LINEAR_RANGE, _LINEAR_RANGE)
            x = torch.where(self.is_scaled, inside + (x - inside).asinh(), x)
        outputs = self.network(x)
        return outputs if self.log_std is None else (outputs, self.log_std.clamp(_LEAST_LOG_STD))
