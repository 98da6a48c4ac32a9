"""A model with a context vector among its weights."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Conv1d, Conv2d, Conv3d, GroupNorm, LayerNorm, Linear

from metalearn.core.errors import InputError, require_choice, require_count
from metalearn.nn.batch_norm import BatchNorm
from metalearn.nn.module import Module, call_model


class WithContext(Module):
    """Lets ``context`` change the output of one layer of ``network``.

    It acts after the norm that follows that layer, if there is one, which would cancel it.
    """

    def __init__(self, network: torch.nn.Module, *, size: int, layer: str | None = None) -> None:
        super().__init__()
        require_count("context_size", size)
        if not isinstance(network, torch.nn.Module):
            raise InputError(f"model must be an instance of torch.nn.Module, not {network!r}.")
        layers = {n: m for n, m in network.named_modules() if list(m.parameters(recurse=False))}
        convolutions = [n for n, m in layers.items() if isinstance(m, Conv1d | Conv2d | Conv3d)]
        linear = [name for name, module in layers.items() if isinstance(module, Linear)]
        if not convolutions + linear:
            raise InputError("A context enters at a convolution or a linear layer. Add one.")
        self.layer = (convolutions[:3][-1:] + linear)[0] if layer is None else layer
        require_choice("layer", self.layer, convolutions + linear)
        following = list(layers)[list(layers).index(self.layer) + 1 :][:1]
        norms = [n for n in following if isinstance(layers[n], BatchNorm | GroupNorm | LayerNorm)]
        self._site, self._is_film = (norms or [self.layer])[0], self.layer in convolutions
        chosen: Any = layers[self.layer]
        width = 2 * chosen.out_channels if self._is_film else chosen.out_features
        self.network = network
        self.context = torch.nn.Parameter(chosen.weight.new_zeros(size), requires_grad=False)
        self.modulation = Linear(size, width, bias=False).to(chosen.weight)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self.network.get_submodule(self._site).register_forward_hook(self._modulate):
            return call_model(self.network, *args, **kwargs)

    def _modulate(self, site: torch.nn.Module, args: Any, output: Tensor) -> Tensor:
        change = self.modulation(self.context.unsqueeze(0))[0]
        if not self._is_film:
            return output + change
        scale, shift = change.reshape(2, -1, *[1] * (output.ndim - 2))
        return output * (1 + scale) + shift
