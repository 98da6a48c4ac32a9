"""Reaching into a user's model: adding a context to one layer, and capturing a layer's output."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Conv1d, Conv2d, Conv3d, GroupNorm, LayerNorm, Linear

from metalearn.core.checkpointing import replayable
from metalearn.core.errors import Explained, InputError, require_choice, require_count, require_type
from metalearn.core.trees import map_tensors
from metalearn.nn.batch_norm import BatchNorm
from metalearn.nn.module import Module, call_with


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """The model as the user gave it to the algorithm."""
    return model.network if isinstance(model, WithContext) else model


class WithContext(Module):
    """A network with a vector among its weights, ``context``, that changes one layer's output.

    A convolution's output is scaled and shifted (FiLM). A linear layer's output is shifted, which
    equals appending the context to that layer's input. If a normalisation layer follows, the change
    is applied after it, since it would otherwise be cancelled.

    Args:
        network: Any torch module with a convolution or a linear layer.
        size: The length of the context. It starts as zeros, and does not require grad.
        layer: The layer's name. By default the third convolution, or else the first linear layer.
    """

    def __init__(self, network: torch.nn.Module, *, size: int, layer: str | None = None) -> None:
        super().__init__()
        require_count("context_size", size)
        require_type("model", network, torch.nn.Module, "an instance of torch.nn.Module")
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
        # What a predictor builds it again from, around the network.
        arguments = {"size": size, "layer": self.layer}
        self.description = {"_target_": "metalearn.nn.WithContext", **arguments}

    def forward(self, *args: object, **kwargs: object) -> object:
        with self.applied():
            return call_with(self.network, args, kwargs)

    def applied(self) -> AbstractContextManager[object]:
        """Inside the block, the context changes what ``network`` computes."""
        site = self.network.get_submodule(self._site)
        return replayable(partial(site.register_forward_hook, self._modulate))

    def _modulate(self, site: torch.nn.Module, args: object, output: Tensor) -> Tensor:
        change = self.modulation(self.context.unsqueeze(0))[0]
        if not self._is_film:
            return output + change
        scale, shift = change.reshape(2, -1, *[1] * (output.ndim - 2))
        return output * (1 + scale) + shift


@contextmanager
def capture(module: torch.nn.Module, *names: str) -> Iterator[dict[str, Any]]:
    """Collect the latest output of each named submodule, ready to be an input of ``grad``.

    That holds even if everything before it is frozen, or a later layer works in place.

    Args:
        module: The module that is called inside the block.
        names: Names of its submodules, as in ``named_modules()``.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.ReLU(inplace=True))
        >>> with capture(model, "0") as activations:
        ...     total = model(torch.tensor([-1.0, 2.0])).sum()
        >>> activations["0"].tolist(), torch.autograd.grad(total, activations["0"])[0].tolist()
        ([-1.0, 2.0], [0.0, 1.0])
    """
    if not names:
        raise InputError("capture needs the name of a submodule, as in capture(model, 'body.0').")
    submodules = dict(module.named_modules(remove_duplicate=False))
    activations = Explained("{!r} was not captured. Name it in capture, and run the model inside.")

    def keep(name: str, submodule: torch.nn.Module, args: object, output: object) -> object:
        activations[name] = map_tensors(_differentiable_copy, output)
        return map_tensors(Tensor.clone, activations[name])

    with ExitStack() as hooks:
        for name in names:
            require_choice("The submodule", name, submodules)
            hooks.enter_context(submodules[name].register_forward_hook(partial(keep, name)))
        yield activations


def _differentiable_copy(tensor: Tensor) -> Tensor:
    copy = tensor.clone()
    return copy.requires_grad_() if torch.is_grad_enabled() and copy.is_floating_point() else copy
