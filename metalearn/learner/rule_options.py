"""The settings of an update rule other than its rates, fixed or learnt."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_choice
from metalearn.core.trees import tensors_in
from metalearn.inner.rules import TensorByTensor

_SHARES = ("momentum", "dampening", "betas", "alpha", "rho")


class LearntOptions(torch.nn.Module):
    """Each is learnt as an offset to its logit or its logarithm, so that it stays in its range."""

    def __init__(self, names: Sequence[str], settings: Mapping[str, Any], like: Tensor) -> None:
        super().__init__()
        numeric = [name for name, value in settings.items() if not isinstance(value, bool)]
        self._starts: dict[str, list[float]] = {}
        for name in [names] if isinstance(names, str) else names:
            require_choice("learn_options", name, numeric)
            values = list(settings[name]) if name == "betas" else [settings[name]]
            limit = 1 if name in _SHARES else math.inf
            if not all(isinstance(value, int | float) and 0 < value < limit for value in values):
                raise InputError(
                    f"learn_options needs {name} to start at a number above 0"
                    f"{' and below 1' * (limit == 1)}, not {settings[name]!r}. Set it in "
                    "rule_options.",
                    argument="learn_options",
                )
            self._starts[name] = [math.log(v / (1 - v) if limit == 1 else v) for v in values]
            self.register_parameter(name, torch.nn.Parameter(like.new_zeros(len(values))))

    def forward(self) -> dict[str, Any]:
        options = {}
        for name, starts in self._starts.items():
            inverse = torch.sigmoid if name in _SHARES else torch.exp
            offsets = self.get_parameter(name)
            values = tuple(inverse(start + offsets[place]) for place, start in enumerate(starts))
            options[name] = values if name == "betas" else values[0]
        return options


def parameters_among(rule: Any, options: Mapping[str, Any]) -> list[torch.nn.Parameter]:
    """The ``Parameter`` objects in a built-in rule's settings, which belong to the algorithm."""
    if isinstance(rule, TensorByTensor):
        options = vars(rule)
    elif not isinstance(rule, str):
        return []
    values = [list(v) if isinstance(v, torch.nn.ParameterList) else v for v in options.values()]
    return [tensor for tensor in tensors_in(values) if isinstance(tensor, torch.nn.Parameter)]
