"""Policy networks for reinforcement learning."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Buffer

from metalearn import nn
from metalearn.core.errors import require_choice, require_each, require_number
from metalearn.models.building_blocks import described, feature_count
from metalearn.models.mlp import MLP

_LEAST_LOG_STD = math.log(1e-6)
#: Scaled observations stay as they are up to this size.
_LINEAR_RANGE = 3.0
_CELLS = {"gru": torch.nn.GRU, "lstm": torch.nn.LSTM}


class BasePolicy(nn.Module):
    """Scales observations, and reads the outputs of an MLP as a distribution of actions."""

    def __init__(self, network: MLP, size: int, discrete: bool, std: float, compress: bool) -> None:
        super().__init__()
        require_each("flag", discrete=discrete, compress_outliers=compress)
        require_number("std", std, positive=True)
        self.network, self.compress_outliers = network, compress
        for layer in self.network.modules():
            if isinstance(layer, torch.nn.Linear):
                torch.nn.init.xavier_uniform_(layer.weight)
                torch.nn.init.zeros_(layer.bias)
        start = torch.full((network.head.out_features,), math.log(std))
        self.log_std = None if discrete else torch.nn.Parameter(start)
        self.centre, self.scale = Buffer(torch.zeros(size)), Buffer(torch.ones(size))
        self.is_scaled = Buffer(torch.tensor(False))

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

    def _scaled(self, observations: Tensor) -> Tensor:
        x = (observations - self.centre) * self.scale
        if not self.compress_outliers:
            return x
        inside = x.clamp(-_LINEAR_RANGE, _LINEAR_RANGE)
        return torch.where(self.is_scaled, inside + (x - inside).asinh(), x)

    def _with_std(self, outputs: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        return outputs if self.log_std is None else (outputs, self.log_std.clamp(_LEAST_LOG_STD))


class Policy(BasePolicy):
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
        network = MLP(in_shape, outputs, hidden=hidden, activation=activation)
        super().__init__(network, feature_count(in_shape), discrete, std, compress_outliers)

    def forward(self, x: Tensor, *, weights: Any = None) -> Any:  # type: ignore[override]
        if weights is not None:
            return self(x, weights=weights)
        return self._with_std(self.network(self._scaled(x)))


class RecurrentPolicy(BasePolicy):
    """A policy for ``RL2``: a GRU or an LSTM, and then an MLP that also gets the step's inputs.

    ``policy(x, state)`` takes ``x`` of shape (N, time, in_shape + outputs + 2), as ``RL2`` lays it
    out. It returns what ``Policy`` would for each step, and the state after the last.

    Args:
        in_shape: The number of values in an observation.
        outputs: The number of discrete actions, or of values in a continuous one.
        discrete: Whether the actions are discrete.
        cell: ``"gru"`` or ``"lstm"``.
        state_size: The width of its hidden state.
        hidden: The widths of the MLP's hidden layers.
        activation: ``"relu"``, ``"tanh"``, ``"gelu"`` or ``"silu"``.
        std: The Gaussian's standard deviation before training.

    Examples:
        >>> logits, state = RecurrentPolicy(1, 5, discrete=True)(torch.zeros(3, 10, 8))
        >>> logits.shape, state.shape
        (torch.Size([3, 10, 5]), torch.Size([1, 3, 64]))
    """

    @described
    def __init__(
        self,
        in_shape: int | Sequence[int],
        outputs: int,
        *,
        discrete: bool = False,
        cell: str = "gru",
        state_size: int = 64,
        hidden: Sequence[int] = (64,),
        activation: str = "tanh",
        std: float = 1.0,
    ) -> None:
        require_choice("cell", cell, _CELLS)
        require_each("positive count", state_size=state_size, outputs=outputs)
        inputs = feature_count(in_shape) + outputs + 2
        network = MLP(inputs + state_size, outputs, hidden=hidden, activation=activation)
        super().__init__(network, feature_count(in_shape), discrete, std, compress=True)
        self.recurrence = _CELLS[cell](inputs, state_size, batch_first=True)
        with torch.no_grad():
            network.head.weight.mul_(0.1)  # so that it starts by trying all actions alike
        for name, weight in self.recurrence.named_parameters():
            # Torch's default is so small that little of an input reaches the next steps.
            for gate in weight.detach().split(state_size) if "weight" in name else ():
                torch.nn.init.orthogonal_(gate) if "hh" in name else gate.normal_(0, inputs**-0.5)

    def forward(self, x: Tensor, state: object = None) -> tuple[object, object]:  # type: ignore[override]
        size = len(self.centre)
        x = torch.cat([self._scaled(x[..., :size]), x[..., size:]], -1)
        remembered, state = self.recurrence(x, state)
        outputs = self.network(torch.cat([x, remembered], -1).flatten(0, 1))
        return self._with_std(outputs.unflatten(0, x.shape[:2])), state
