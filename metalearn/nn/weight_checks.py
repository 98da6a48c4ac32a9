"""Checks that a dict of weights fits a module."""

from collections.abc import Mapping

import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing, suggestion
from metalearn.core.wording import setting
from metalearn.nn.head import head_candidates


def require_swappable(owner: torch.nn.Module, path: str) -> None:
    """Refuse a submodule whose parameters cannot be replaced, before anything is changed."""
    if isinstance(owner, torch.jit.ScriptModule) and owner.state_dict():
        raise InputError(
            f"{repr(path) if path else 'The model'} is a TorchScript module, whose weights cannot "
            "be replaced. Use the module from before torch.jit.script or torch.jit.trace, and "
            f"{setting('execution', 'compiled')} for speed."
        )


def check_weights(module: torch.nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Refuse a missing or unknown name and a wrong shape."""
    if not isinstance(weights, Mapping):
        raise InputError(
            f"weights must be a dict of tensors by name, not {type(weights).__name__}. "
            "Start from dict(model.named_parameters())."
        )
    parameters = dict(module.named_parameters())
    own: dict[str, Tensor | None] = {**parameters, **_buffers(module)}
    missing = [name for name in parameters if name not in weights]
    for name, value in weights.items():
        if name not in own:
            raise InputError(_unknown(module, name, missing or list(own)))
        if not isinstance(value, Tensor):
            raise InputError(f"weights[{name!r}] must be a tensor, not {type(value).__name__}.")
        expected = own[name]
        if expected is not None and value.shape != expected.shape:
            _require_resized_head(module, weights, name, expected)
    if missing:
        raise InputError(
            f"weights lacks {listing(missing)}. Give every parameter, frozen ones too: "
            "{**dict(model.named_parameters()), **changed}."
        )


def _buffers(module: torch.nn.Module) -> dict[str, Tensor | None]:
    """With the unset buffers, since a batch norm that tracks no statistics may be given some."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, owner in module.named_modules()
        for name, buffer in owner._buffers.items()
    }


def _unknown(module: torch.nn.Module, name: str, candidates: list[str]) -> str:
    tied = dict(module.named_parameters(remove_duplicate=False)).get(name)
    if tied is None:
        return f"weights has the unknown name {name!r}. {suggestion(name, candidates)}"
    first = next(other for other, parameter in module.named_parameters() if parameter is tied)
    return f"weights[{name!r}] is tied to {first!r}. Give it once, under that name."


def _require_resized_head(
    module: torch.nn.Module, weights: Mapping[str, Tensor], name: str, expected: Tensor
) -> None:
    shape = weights[name].shape
    path = name.rpartition(".")[0]
    is_head = path in head_candidates(module)
    if not is_head or len(shape) != expected.ndim or shape[1:] != expected.shape[1:]:
        raise InputError(
            f"weights[{name!r}] has shape {tuple(shape)}, but the model's has "
            f"{tuple(expected.shape)}. Only the last linear layer may get another number of rows."
        )
    for sibling, _ in module.get_submodule(path).named_parameters(prefix=path):
        if sibling in weights and weights[sibling].shape[:1] != shape[:1]:
            raise InputError(
                f"weights[{name!r}] has shape {tuple(shape)}, but weights[{sibling!r}] has "
                f"{tuple(weights[sibling].shape)}. Give a head's weight and bias the same rows."
            )
