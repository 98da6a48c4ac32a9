"""Pruning masks, kept beside their parameters as buffers that no state dict holds.

As buffers they move with the module and enter traced graphs as inputs, so a new mask needs no new
compilation.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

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
