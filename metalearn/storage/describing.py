"""Describing a run's objects for its ``inputs.json`` and, in Python, its ``description.json``."""

import functools
import inspect
import pkgutil
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from metalearn.core.introspection import construction_of
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import real_parameter
from metalearn.nn.wrappers import unwrapped
from metalearn.storage.specs import Stored, is_scalar, scalar_attributes, structure_of
from metalearn.tasks import TaskSource
from metalearn.tasks.input_format import ItemFormat
from metalearn.tasks.source import InteractiveSource, facts_of
from metalearn.tasks.tensors import input_format_of

_PUBLIC_MODULES = (
    *("metalearn", "metalearn.nn", "metalearn.inner", "metalearn.models", "metalearn.tasks"),
    *("metalearn.rl", "torch.nn", "torch.nn.functional", "torch.optim"),
)
_MOST_VALUES = 10_000


class _NotDescribable(Exception):
    """An object has no spec. The message says which, and why."""


def inputs_of(algorithm: Algorithm, tasks: TaskSource) -> Stored:
    """The content of ``inputs.json``, with which a run can be adapted without its data."""
    inputs, facts = input_format_of(tasks), facts_of(tasks)
    return {
        "inputs": inputs.describe(),
        "calibrate": isinstance(inputs, ItemFormat),
        **(facts.target or tasks.task("train", 0).target).reported().describe(),
        "model": own_spec(unwrapped(algorithm.model)),
        **({"is_interactive": True} if isinstance(tasks, InteractiveSource) else {}),
        **({"has_variable_ways": True} if facts.has_variable_ways else {}),
        **(facts.findings.as_dict() if facts.findings else {}),
    }


def describe_model(algorithm: Algorithm) -> Stored:
    """The ``model`` entry, or ``None`` there and the reason under ``model_problem``."""
    model = unwrapped(algorithm.model)
    head = {"head_name": model.head_name} if "head_name" in vars(model) else {}
    try:
        spec = _described(model)
    except _NotDescribable as error:
        return {"model": None, "model_problem": str(error)}
    return {"model": spec | {"_attributes_": head, "_structure_": structure_of(model)}}


def describe_algorithm(algorithm: Algorithm) -> Stored:
    """The ``algorithm`` entry, or ``None`` there and the reason under ``algorithm_problem``."""
    made, cls = construction_of(algorithm), type(algorithm)
    try:
        if made is None or inspect.getattr_static(made.owner, "__init__") is not cls.__init__:
            raise _NotDescribable(f"the arguments of {cls.__name__} are not known")
        args, kwargs = list(made.args), dict(made.kwargs)
        if (args.pop(0) if args else kwargs.pop("model", None)) is not unwrapped(algorithm.model):
            raise _NotDescribable(f"{cls.__name__} does not take the model first")
        spec = _call(cls, *args, **kwargs)
    except _NotDescribable as error:
        return {"algorithm": None, "algorithm_problem": str(error)}
    # Attributes such as lr may have been assigned to since it was built.
    attributes = {n: v for n, v in scalar_attributes(algorithm).items() if v == vars(algorithm)[n]}
    return {
        "algorithm": spec | {"_attributes_": attributes},
        "dtype": str(real_parameter(algorithm).dtype).removeprefix("torch."),
        "frozen": [name for name, p in algorithm.named_parameters() if not p.requires_grad],
    }


def class_of(made: object) -> Stored:
    """A spec without arguments. A class that cannot be imported has only its name."""
    with suppress(_NotDescribable):
        return {"_target_": _import_path(type(made))}
    return {"_target_": type(made).__name__}


def own_spec(model: torch.nn.Module) -> Stored | None:
    """The built-in models keep their own spec."""
    is_built_in = type(model).__module__.startswith("metalearn.")
    return vars(model).get("description") if is_built_in else None


def _import_path(target: object) -> str:
    """The path under which a class or a function can be imported, a public one if it has one."""
    names = [getattr(target, key, repr(target)) for key in ("__qualname__", "__name__")]
    own = [module.__name__] if (module := inspect.getmodule(target)) else []
    for path in (f"{m}.{name}" for m in (*_PUBLIC_MODULES, *own) for name in names):
        with suppress(AttributeError, ImportError, ValueError):
            if pkgutil.resolve_name(path) is target:
                return path
    raise _NotDescribable(f"{names[0]} has no import path")


def _call(target: object, /, *args: object, **kwargs: object) -> Stored:
    return {"_target_": _import_path(target), "_args_": _described(args), **_described(kwargs)}


def _described(value: object) -> Any:
    """Plain values, with a spec for each object. ``specs.built`` turns them back."""
    if is_scalar(value):
        return value
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _described(item) for key, item in value.items()}
    if isinstance(value, torch.nn.Parameter):
        return _call(torch.nn.Parameter, value.detach(), value.requires_grad)
    if isinstance(value, Tensor):
        if value.numel() > _MOST_VALUES or value.is_complex() or value.layout != torch.strided:
            raise _NotDescribable(f"a tensor of shape {tuple(value.shape)} is among the arguments")
        return {"_target_": "torch.tensor", "_args_": [value.tolist()], "dtype": str(value.dtype)}
    if isinstance(value, functools.partial):
        return _call(value.func, *value.args, **value.keywords) | {"_partial_": True}
    if inspect.isroutine(value) or inspect.isclass(value):
        return _call(value) | {"_partial_": True}
    if isinstance(value, torch.nn.Module):
        return own_spec(value) or _guessed_spec(value)
    raise _NotDescribable(f"a {type(value).__name__} cannot be stored")


def _guessed_spec(module: torch.nn.Module) -> Stored:
    """Take each argument of the constructor from the attribute of the same name."""
    cls, arguments = type(module), dict[str, object]()
    if cls.__init__ is torch.nn.Sequential.__init__:
        return _call(cls) | {"_args_": [_call(OrderedDict, **module._modules)]}
    for name, parameter in inspect.signature(cls).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        default, value = parameter.default, getattr(module, name, parameter.empty)
        if value is parameter.empty:
            if default is parameter.empty:
                raise _NotDescribable(f"{cls.__name__} does not keep its argument as self.{name}")
        elif isinstance(default, bool) and not isinstance(value, bool):
            arguments[name] = value is not None  # bias=True makes a tensor self.bias
        elif not (isinstance(default, int | float | str) and callable(value)):
            arguments[name] = value
    return _call(cls, **arguments)
