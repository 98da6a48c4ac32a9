"""A fully connected network."""

from collections.abc import Sequence

import torch
from torch import Tensor

from metalearn import nn
from metalearn.core.errors import require_choice, require_flag, require_share
from metalearn.models.building_blocks import (
    BodyAndHead,
    described,
    feature_count,
    norm_layer,
    widths,
)

_ACTIVATIONS = {
    "relu": torch.nn.ReLU,
    "tanh": torch.nn.Tanh,
    "gelu": torch.nn.GELU,
    "silu": torch.nn.SiLU,
}


class MLP(BodyAndHead):
    """Linear, norm and activation for each hidden width: (N, *in_shape) to (N, outputs).

    The defaults give the MAML paper's sinusoid network. Its fully connected Omniglot network is
    ``MLP((1, 28, 28), 5, hidden=(256, 128, 64, 64), norm="batch")``.

    Args:
        in_shape: The shape of one input, which is flattened.
        outputs: The number of classes, or of values to predict.
        hidden: The width of each hidden layer.
        norm: ``"batch"``, ``"layer"``, ``"group"`` or ``"none"``.
        activation: ``"relu"``, ``"tanh"``, ``"gelu"`` or ``"silu"``.
        skip: The head also gets the inputs themselves, so that it can extrapolate linearly. It then
            starts from zeros.
        dropout: The share of each hidden layer's inputs that are dropped in training.

    Examples:
        >>> MLP((1, 28, 28), 5)(torch.zeros(2, 1, 28, 28)).shape
        torch.Size([2, 5])
    """

    @described
    def __init__(
        self,
        in_shape: int | Sequence[int],
        outputs: int,
        *,
        hidden: Sequence[int] = (40, 40),
        norm: str = "none",
        activation: str = "relu",
        skip: bool = False,
        dropout: float = 0.0,
    ) -> None:
        require_share("dropout", dropout)
        require_flag("skip", skip)
        require_choice("activation", activation, _ACTIVATIONS)
        features = feature_count(in_shape)
        body: list[torch.nn.Module] = [torch.nn.Flatten()]
        for width in widths("hidden", hidden):
            body += [torch.nn.Dropout(dropout)] if dropout else []
            body += [nn.Linear(features, width), norm_layer(norm, width, images=False)]
            body.append(_ACTIVATIONS[activation]())
            features = width
        if skip:
            body, features = [_BesideInputs(*body)], features + feature_count(in_shape)
        super().__init__(body, features, outputs)
        for parameter in self.head.parameters() if skip else ():
            torch.nn.init.zeros_(parameter)


class _BesideInputs(torch.nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([super().forward(x), x.flatten(1)], 1)
