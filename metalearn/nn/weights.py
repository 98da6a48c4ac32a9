"""Checking that a dict of weights fits a module, and making a separate module that holds it."""

import copy
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

from metalearn.core.errors import InputError, invalid, listing, require_type, suggestion
from metalearn.core.parameters import head_candidates, modules_in
from metalearn.nn.batch_norm import BatchNorm, keep_statistics_by_call

AnyModule = TypeVar("AnyModule", bound=torch.nn.Module)


def materialize(module: AnyModule, weights: Mapping[str, Tensor]) -> AnyModule:
    """A separate copy of ``module`` that holds ``weights``, detached from their graph.

    Args:
        module: Any torch module. It is left unchanged.
        weights: Tensors for any of its parameters and buffers, by name. The others stay its own.
    """
    weights = completed(module, dict(module.named_parameters()), weights)
    # deepcopy takes what it finds in the memo as already copied, which keeps ties.
    memo: dict[int, object] = {
        id(own): torch.nn.Parameter(weights[name].detach().clone(), own.requires_grad)
        for name, own in module.named_parameters()
    }
    for owner in module.modules():
        derived = [value for value in vars(owner).values() if isinstance(value, Tensor)]
        memo |= {id(value): value.detach().clone() for value in derived if not value.is_leaf}
    duplicate = copy.deepcopy(module, memo)
    for path, owner in duplicate.named_modules():
        for name in owner._buffers:
            if (value := weights.get(f"{path}.{name}".lstrip("."))) is not None:
                owner._buffers[name] = value.detach().clone()
        if isinstance(owner, torch.nn.Linear) and "weight" in owner._parameters:
            owner.out_features = len(owner.weight)
        vars(owner).pop("_origin", None)
    keep_statistics_by_call(duplicate)
    return duplicate


def completed(
    module: torch.nn.Module, parameters: Mapping[str, Tensor], weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """Fill in the module's own ``parameters``. Refuse an unknown name and a wrong shape."""
    require_type("weights", weights, (dict, Mapping), "a dict of tensors by parameter name")
    own: dict[str, Tensor | None] = dict(parameters)
    if not weights.keys() <= own.keys():
        # With the unset buffers, since a batch norm that tracks no statistics may be given some.
        for path, owner in modules_in(module).items():
            own |= {f"{path}.{key}".lstrip("."): buffer for key, buffer in owner._buffers.items()}
    whole = {**parameters, **weights}
    for name, value in weights.items():
        if name not in own:
            raise InputError(_unknown(module, name, [n for n in own if n not in weights] or [*own]))
        if not isinstance(value, Tensor):
            raise invalid(f"weights[{name!r}]", value, "a tensor")
        if (expected := own[name]) is not None and value.shape != expected.shape:
            _require_resized_head(module, whole, name, expected)
    return whole


def _unknown(module: torch.nn.Module, name: str, candidates: list[str]) -> str:
    tied = dict(module.named_parameters(remove_duplicate=False)).get(name)
    if tied is None:
        return f"weights has the unknown name {name!r}. {suggestion(name, candidates)}"
    first = next(other for other, parameter in module.named_parameters() if parameter is tied)
    return f"weights[{name!r}] is tied to {first!r}. Give it once, under that name."


def _require_resized_head(
    module: torch.nn.Module, weights: Mapping[str, Tensor], name: str, expected: Tensor
) -> None:
    shape, (path, _, leaf) = weights[name].shape, name.rpartition(".")
    layer = module.get_submodule(path)
    if isinstance(layer, BatchNorm) and "running_" in leaf and shape[1:] == expected.shape:
        return  # statistics with a row for each call of the layer
    siblings = [each for each, _ in layer.named_parameters(prefix=path) if each in weights]
    has_same_rows = all(weights[each].shape[:1] == shape[:1] for each in siblings)
    is_resized = has_same_rows and len(shape) == expected.ndim and shape[1:] == expected.shape[1:]
    if not (is_resized and path in head_candidates(module)):
        raise InputError(
            f"weights[{name!r}] has shape {tuple(shape)}, but the model's has "
            f"{tuple(expected.shape)}. Only the last linear layer may get another number of rows, "
            f"and {listing(siblings)} would then need the same rows."
        )
