"""A network that corrects a first forecast of every step at once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn import nn
from metalearn.core.errors import require_count, require_share
from metalearn.models.building_blocks import described


class Forecaster(nn.Module):
    """Corrects the first forecast of ``tasks.Series``, whose ``model_arguments()`` give its sizes.

    A network reads the window, and scales and shifts features of each step ahead. One linear head
    serves all steps, so a series adapts only a few weights, on all the steps of its support set.
    The head also gets a step's own inputs, such as a price, and starts from zeros.

    It returns a tensor of shape (windows, horizon, 3): the correction, and the distances from the
    forecast to its lower and its upper bound. Those are learnt multiples of the input ``spread``,
    the deviation that the first forecast expects of itself.

    Args:
        past_width: The number of inputs that describe a window.
        step_width: The number of inputs for each step ahead.
        horizon: The number of steps ahead.
        hidden: The width of the two hidden layers.
        features: The number of learnt features of a step.
        dropout: The share of the first hidden layer that is dropped in training.

    Examples:
        >>> Forecaster(20, 8, 6)(torch.zeros(2, 20), torch.zeros(2, 6, 8), torch.ones(2, 6)).shape
        torch.Size([2, 6, 3])
    """

    head_name = "head"

    @described
    def __init__(
        self,
        past_width: int,
        step_width: int,
        horizon: int,
        *,
        hidden: int = 128,
        features: int = 16,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        require_count("hidden", hidden)
        require_count("features", features)
        require_share("dropout", dropout)
        self.body = nn.Sequential(
            *(nn.Linear(past_width, hidden), torch.nn.GELU(), torch.nn.Dropout(dropout)),
            *(nn.Linear(hidden, hidden), torch.nn.GELU(), nn.Linear(hidden, 2 * features)),
        )
        self.step_offsets = torch.nn.Parameter(0.1 * torch.randn(horizon, features))
        self.step_layer = nn.Linear(step_width, features)
        # The bounds share no layer with the correction, which their loss would make worse.
        self.bounds_past = nn.Linear(past_width, features)
        self.bounds_steps = nn.Linear(step_width, features)
        self.bounds = nn.Linear(features + step_width, 2)
        self.head = nn.Linear(features + step_width, 1)
        for parameter in (*self.head.parameters(), self.bounds.weight):
            torch.nn.init.zeros_(parameter)
        torch.nn.init.ones_(self.bounds.bias)

    def forward(self, past: Tensor, steps: Tensor, spread: Tensor) -> Tensor:  # type: ignore[override]
        gain, shift = self.body(past).unsqueeze(1).chunk(2, 2)
        own = self.step_layer(steps) + self.step_offsets
        features = torch.cat([gain * own + F.gelu(shift + own), steps], 2).flatten(0, 1)
        hidden = (self.bounds_past(past).unsqueeze(1) + self.bounds_steps(steps)).tanh()
        distances = F.softplus(self.bounds(torch.cat([hidden, steps], 2))) * spread.unsqueeze(2)
        return torch.cat([self.head(features).unflatten(0, (-1, steps.shape[1])), distances], 2)
