"""Choosing a model's parameters by name pattern, and their pruning masks.

A mask is a non-persistent buffer beside its parameter. It therefore moves with the module and is
an input of a traced graph, so a new mask needs no new compilation.
"""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from metalearn.core.errors import InputError, suggestion


def matching(names: Collection[str], patterns: str | Iterable[str], argument: str) -> list[str]:
    """The names that match any pattern, in their own order. Each pattern must match one."""
    if not isinstance(patterns, Iterable):
        raise InputError(
            f"{argument} must be a list of name patterns, not {patterns!r}.", argument=argument
        )
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else map(str, patterns):
        matches = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not matches:
            is_module = any(name.startswith(f"{pattern}.") for name in names)
            hint = f"Did you mean '{pattern}.*'?" if is_module else suggestion(pattern, names)
            raise InputError(
                f"{argument} has {pattern!r}, which matches no parameter. {hint}", argument=argument
            )
        found.update(matches)
    return [name for name in names if name in found]


def freeze_matching(model: torch.nn.Module, patterns: str | Iterable[str]) -> None:
    parameters = dict(model.named_parameters())
    for name in matching(parameters, patterns, "freeze"):
        parameters[name].requires_grad_(False)


_SUFFIX = "_kept"


def set_mask(module: torch.nn.Module, name: str, kept: Tensor) -> None:
    """Say which entries of the parameter ``name`` are not pruned."""
    path, _, leaf = name.rpartition(".")
    kept = kept.to(module.get_parameter(name).device, torch.bool, copy=True)
    module.get_submodule(path).register_buffer(leaf + _SUFFIX, kept, persistent=False)


def masks_of(module: torch.nn.Module) -> dict[str, Tensor]:
    """The mask of each parameter that has one, by the parameter's name."""
    return {
        f"{path}.{leaf}".lstrip("."): mask
        for path, owner in module.named_modules()
        if owner._non_persistent_buffers_set
        for leaf in owner._parameters
        if (mask := owner._buffers.get(leaf + _SUFFIX)) is not None
    }


def masked(tensors: dict[str, Tensor], masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Set the pruned entries to zero. A head that was resized is new, so it has no mask."""
    return {
        name: tensor.where(masks[name], 0)
        if name in masks and masks[name].shape == tensor.shape
        else tensor
        for name, tensor in tensors.items()
    }


def mask_of(module: torch.nn.Module, name: str) -> Tensor:
    return module.get_buffer(name + _SUFFIX)
