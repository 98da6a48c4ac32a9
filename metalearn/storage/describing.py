"""Describing objects that were made in Python, in the form that configurations use.

A description is a guess from an object's attributes. It is therefore stored with the structure of
the original, and what is built from it must have the same.
"""

import functools
import inspect
import math
import pkgutil
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

_PUBLIC_MODULES = (
    *("metalearn", "metalearn.nn", "metalearn.inner", "metalearn.models", "metalearn.tasks"),
    *("metalearn.rl", "torch.nn", "torch.nn.functional", "torch.optim"),
)
_SCALARS = (bool, int, float, str, type(None))
_MOST_VALUES = 10_000


class NotDescribable(Exception):
    """The message names the object."""


def import_path(target: Any) -> str:
    """The path under which a class or a function can be imported, a public one if it has one."""
    name = getattr(target, "__qualname__", None) or repr(target)
    for module in (*_PUBLIC_MODULES, getattr(target, "__module__", None)):
        for path in (f"{module}.{name}", f"{module}.{getattr(target, '__name__', name)}"):
            with suppress(AttributeError, ImportError, ValueError):
                if pkgutil.resolve_name(path) is target:
                    return path
    raise NotDescribable(f"{name} has no import path")


def describe(value: Any) -> Any:
    """Plain values, with a ``_target_`` for each object, that ``targets.built`` turns back."""
    if _is_scalar(value):
        return value
    if isinstance(value, list | tuple):
        return list(map(describe, value))
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, Tensor):
        return _describe_tensor(value)
    if isinstance(value, functools.partial):
        arguments = {"_args_": describe(value.args), **describe(value.keywords)}
        return describe(value.func) | arguments
    if inspect.isroutine(value) or inspect.isclass(value):
        return {"_target_": import_path(value), "_partial_": True}
    if isinstance(value, torch.nn.Module):
        return _describe_module(value)
    raise NotDescribable(f"a {type(value).__name__} cannot be stored")


def structure_of(module: torch.nn.Module) -> dict[str, Any]:
    """The class, parameters, hooks and plain attributes of every submodule."""
    owners = {id(p): name for name, p in module.named_parameters()}
    return {
        path: {
            "class": type(part).__name__,
            "parameters": [owners[id(p)] for p in part.parameters(recurse=False)],
            "hooks": len(part._forward_hooks) + len(part._forward_pre_hooks),
            "attributes": scalar_attributes(part),
        }
        for path, part in module.named_modules(remove_duplicate=False)
    }


def scalar_attributes(owner: object) -> dict[str, Any]:
    """Public attributes that hold a number, a string, a flat list of those, or a function."""
    found = {}
    for name, value in vars(owner).items():
        if name.startswith("_") or name == "training":
            continue
        if inspect.isroutine(value):
            found[name] = getattr(value, "__name__", "")
        elif isinstance(value, list | tuple) and all(map(_is_scalar, value)):
            found[name] = list(value)
        elif _is_scalar(value):
            found[name] = value
    return found


def first_difference(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """How two structures differ. An attribute that only one has may come from a newer library."""
    for path in {**then, **now}:
        if path not in then or path not in now:
            return f"the layer {path!r}"
        before, after = ({**s[path]["attributes"], **s[path], "attributes": 0} for s in (then, now))
        for key in before.keys() & after.keys():
            if before[key] != after[key]:
                return f"the {key} of {path or 'the model'!r}"
    return None


def _is_scalar(value: Any) -> bool:
    return isinstance(value, _SCALARS) and not (
        isinstance(value, float) and not math.isfinite(value)
    )


def _describe_tensor(tensor: Tensor) -> dict[str, Any]:
    if tensor.numel() > _MOST_VALUES or tensor.is_complex() or tensor.layout != torch.strided:
        raise NotDescribable(f"a tensor of shape {tuple(tensor.shape)} is among the arguments")
    made = {"_target_": "torch.tensor", "_args_": [tensor.tolist()], "dtype": str(tensor.dtype)}
    if not isinstance(tensor, torch.nn.Parameter):
        return made
    return {"_target_": "torch.nn.Parameter", "_args_": [made, tensor.requires_grad]}


def _describe_module(module: torch.nn.Module) -> dict[str, Any]:
    cls = type(module)
    if cls.__module__.startswith("metalearn.") and "description" in vars(module):
        return dict(vars(module)["description"])
    described: dict[str, Any] = {"_target_": import_path(cls)}
    if cls.__init__ is torch.nn.Sequential.__init__:
        layers = {"_target_": import_path(OrderedDict), **describe(module._modules)}
        return described | {"_args_": [layers]}
    for name, parameter in inspect.signature(cls).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        default, value = parameter.default, getattr(module, name, inspect.Parameter.empty)
        if value is parameter.empty:
            if default is parameter.empty:
                raise NotDescribable(f"{cls.__name__} does not keep its argument as self.{name}")
        elif isinstance(default, bool) and not isinstance(value, bool):
            described[name] = value is not None  # as bias=True makes self.bias
        elif not (isinstance(default, int | float | str) and callable(value)):
            described[name] = describe(value)
    return described
