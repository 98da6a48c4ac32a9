"""A model's parameters by name: listing and choosing them, the head's, and their pruning masks.

A mask is a non-persistent buffer beside its parameter. It therefore moves with the module and is
an input of a traced graph, so a new mask needs no new compilation.
"""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import TypeAlias

import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_choice, require_type, suggestion

#: A module and all its parts, by path.
Modules: TypeAlias = dict[str, torch.nn.Module]
_USUAL_HEADS = ("head", "fc", "classifier")


def modules_in(root: torch.nn.Module | Modules) -> Modules:
    """``dict(root.named_modules())``, without its generators, since every forward pass needs it.

    This and the functions that use it also take its result, to save another walk.
    """
    if not isinstance(root, torch.nn.Module):
        return root
    found = {"": root}
    _add_parts(root, "", found, {id(root)})
    return found


def _add_parts(module: torch.nn.Module, prefix: str, found: Modules, seen: set[int]) -> None:
    for name, part in module._modules.items():
        if part is not None and id(part) not in seen:
            seen.add(id(part))
            found[prefix + name] = part
            if part._modules:
                _add_parts(part, f"{prefix}{name}.", found, seen)


def parameters_in(modules: torch.nn.Module | Modules) -> dict[str, Tensor]:
    """``dict(named_parameters())``."""
    found: dict[str, Tensor] = {}
    seen = set()
    for path, owner in modules_in(modules).items():
        for name, parameter in owner._parameters.items():
            if parameter is not None and id(parameter) not in seen:
                seen.add(id(parameter))
                found[f"{path}.{name}" if path else name] = parameter
    return found


def head_candidates(model: torch.nn.Module) -> list[str]:
    """The layers that may be the head, the likeliest first.

    That is the one that ``model.head_name`` names. Otherwise it is a ``Linear`` with a usual name,
    or the last one that was defined.
    """
    if (declared := getattr(model, "head_name", None)) is not None:
        layers = [path for path, layer in model.named_modules() if list(layer.parameters())]
        require_choice("head_name", declared, layers)
        return [declared]
    linear = list(linear_layers(model))
    return [path for path in reversed(linear) if path in _USUAL_HEADS] + linear[-1:]


def linear_layers(model: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    return {path: m for path, m in model.named_modules() if isinstance(m, torch.nn.Linear)}


def matching(names: Collection[str], patterns: str | Iterable[str], argument: str) -> list[str]:
    """The names that match any pattern, in their own order. Each pattern must match one."""
    require_type(argument, patterns, (list, Iterable), "a list of name patterns")
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else map(str, patterns):
        matches = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not matches:
            is_module = any(name.startswith(f"{pattern}.") for name in names)
            hint = f"Did you mean '{pattern}.*'?" if is_module else suggestion(pattern, names)
            raise InputError(f"{argument} has {pattern!r}, which matches no parameter. {hint}")
        found.update(matches)
    return [name for name in names if name in found]


_SUFFIX = "_kept"


def set_mask(module: torch.nn.Module, name: str, kept: Tensor) -> None:
    """Say which entries of the parameter ``name`` are not pruned."""
    path, _, leaf = name.rpartition(".")
    kept = kept.to(module.get_parameter(name).device, torch.bool, copy=True)
    module.get_submodule(path).register_buffer(leaf + _SUFFIX, kept, persistent=False)


def masks_of(module: torch.nn.Module | Modules) -> dict[str, Tensor]:
    """The mask of each parameter that has one, by the parameter's name."""
    return {
        f"{path}.{leaf}".lstrip("."): mask
        for path, owner in modules_in(module).items()
        if owner._non_persistent_buffers_set
        for leaf in owner._parameters
        if (mask := owner._buffers.get(leaf + _SUFFIX)) is not None
    }


def masked(tensors: dict[str, Tensor], masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Set the pruned entries to zero. A head that was resized is new, so it has no mask."""
    if not masks:
        return tensors
    pruned = [n for n in masks if n in tensors and masks[n].shape == tensors[n].shape]
    return tensors | {name: tensors[name].where(masks[name], 0) for name in pruned}


def mask_of(module: torch.nn.Module, name: str) -> Tensor:
    return module.get_buffer(name + _SUFFIX)
