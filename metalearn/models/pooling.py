"""From a backbone's output to one vector for each example, in the way that the model declares."""

import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_choice
from metalearn.core.hubs import model_file, model_json, optional_library

log = logging.getLogger(__name__)

# Features of this length give usable logits and inner rates, whatever the backbone.
_SQUARED_LENGTH = 10.0
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")


class Dense(TypedDict):
    """A linear layer that follows a sentence-transformers model's pooling."""

    folder: str
    shape: list[int]
    bias: bool
    activation: str


class Pooling(TypedDict):
    """``pooling`` is for texts, and may join several kinds by ``+``."""

    pooling: NotRequired[str]
    dense: NotRequired[list[Dense]]
    has_class_token: NotRequired[bool]


def declared_pooling(name: str, revision: str | None) -> Pooling:
    """What a sentence-transformers model declares, and for other text models the mean token."""
    modules, pooling, layers = _declared_modules(name, revision), "mean", list[Dense]()
    for module in modules:
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        if kind == "Transformer" or (kind == "Normalize" and module is modules[-1]):
            continue
        own = model_json(name, f"{folder}/config.json", revision)
        if kind == "Pooling" and own:
            pooling = "+".join(_modes_in(own))
        elif kind == "Dense" and own:
            shape, bias = [own["in_features"], own["out_features"]], own.get("bias", True)
            activation = own["activation_function"].rpartition(".")[2]
            layers.append(Dense(folder=folder, shape=shape, bias=bias, activation=activation))
        elif len(modules) > 1:
            raise InputError(
                f"{name} declares a {kind} module in {folder}, which is missing or is not "
                "supported. Choose a model that has only Pooling, Dense and a final Normalize."
            )
    return Pooling(pooling=pooling, dense=layers)


def _declared_modules(name: str, revision: str | None) -> list[dict[str, str]]:
    hub = optional_library("transformers").utils
    try:
        path = hub.cached_file(name, "modules.json", revision=revision)
    except OSError as error:
        if error.__cause__ is not None:  # a file that is known to be absent has no cause
            log.warning(
                "Warning: the hub cannot be reached, and the cache does not say how %s pools its "
                "tokens. If it is a sentence-transformers model, its features may be wrong. Load "
                "it once with the network, or name a folder that holds all its files.",
                name,
            )
        return [{"type": "Pooling", "path": "1_Pooling"}]
    return json.loads(Path(path).read_text(encoding="utf-8"))


def _modes_in(declared: Mapping[str, Any]) -> list[str]:
    """Newer files name the modes, and older ones have a flag for each."""
    flagged = {_mode(key) for key, value in declared.items() if value}
    named = declared.get("pooling_mode") or [m for m in _POOLINGS if m in flagged] or "mean"
    modes = [_mode(each) for each in (named if isinstance(named, list) else [named])]
    for mode in modes:
        require_choice("The model's pooling_mode", mode, _POOLINGS)
    return modes


def _mode(name: str) -> str:
    return name.removeprefix("pooling_mode_").partition("_token")[0].replace("cls", "first")


class Pool(torch.nn.Module):
    """Pools the output of a backbone, and scales it to a fixed length.

    Args:
        middle: Join the mean token at two thirds of the depth to a text's features.
    """

    def __init__(self, declared: Pooling, middle: bool) -> None:
        super().__init__()
        self._middle, self._dense = middle, declared.get("dense", [])
        self.follow(declared)
        for number, dense in enumerate(self._dense):
            require_choice("The activation", dense["activation"], _ACTIVATIONS)
            linear = torch.nn.Linear(dense["shape"][0], dense["shape"][1], bias=dense["bias"])
            layers = torch.nn.Sequential(linear, getattr(torch.nn, dense["activation"])())
            self.add_module(f"dense{number}", layers.requires_grad_(False))

    def follow(self, declared: Pooling) -> None:
        self._modes = declared.get("pooling", "mean").split("+")
        self.has_class_token = declared.get("has_class_token", True)

    def load_dense_layers(self, name: str, revision: str | None) -> None:
        for dense, layers in zip(self._dense, self.children(), strict=True):
            if path := model_file(name, f"{dense['folder']}/model.safetensors", revision):
                state = optional_library("safetensors.torch").load_file(path)
            elif path := model_file(name, f"{dense['folder']}/pytorch_model.bin", revision):
                state = torch.load(path, map_location="cpu", weights_only=True)
            else:
                raise InputError(f"{name} lacks the weights in {dense['folder']}. Copy it whole.")
            layers.load_state_dict({key.replace("linear.", "0."): v for key, v in state.items()})

    def forward(self, output: Tensor | Mapping[str, Tensor], mask: Tensor | None) -> Tensor:
        """``mask`` marks a text's real tokens, and is ``None`` for images."""
        if isinstance(output, Tensor):
            return _scaled(output)
        if mask is None:
            return _scaled(self._of_image(output))
        tokens = output["last_hidden_state"]
        features = torch.cat([_POOLINGS[mode](tokens, mask) for mode in self._modes], 1)
        for layers in self.children():
            features = layers(features)
        if not self._middle:
            return _scaled(features)
        states = output["hidden_states"]
        middle = _mean(states[2 * (len(states) - 1) // 3], mask)
        return _scaled(torch.cat([_scaled(features), _scaled(middle)], 1))

    def _of_image(self, output: Mapping[str, Tensor]) -> Tensor:
        if (pooled := output.get("pooler_output")) is not None:
            return pooled.flatten(1)
        if (states := output["last_hidden_state"]).ndim == 4:
            return states.mean((2, 3))
        return states[:, 0] if self.has_class_token else states.mean(1)


def _mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights.unsqueeze(-1)).sum(1) / weights.sum(1, keepdim=True)


def _scaled(features: Tensor) -> Tensor:
    squared_length = (features * features).sum(1, keepdim=True)
    return features * torch.rsqrt(squared_length / _SQUARED_LENGTH + 1e-12)


#: The modes of sentence-transformers, in the order in which it joins several. ``mask.cumsum(1) *
#: mask`` numbers the real tokens from 1, on whichever side the padding is.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "first": lambda x, mask: _mean(x, mask.cumsum(1) * mask == 1),
    "max": lambda x, mask: x.masked_fill(mask.unsqueeze(-1) == 0, -torch.inf).amax(1),
    "mean": _mean,
    "mean_sqrt_len": lambda x, mask: _mean(x, mask) * mask.sum(1, keepdim=True).sqrt(),
    "weightedmean": lambda x, mask: _mean(x, mask.cumsum(1) * mask),
    "lasttoken": lambda x, mask: _mean(x, mask.cumsum(1) * mask == mask.sum(1, keepdim=True)),
}
