"""Specs: how configurations, runs and predictors name an object, and when to trust the name.

A spec is a dict in Hydra's form. ``_target_`` is an import path, and the other keys are its
arguments, which may be specs themselves. Four keys are optional and special:

- ``_args_`` has the positional arguments.
- With ``_partial_``, the object is the function with its arguments bound, and not its result.
- ``_attributes_`` are assigned to the object once it is built.
- ``_structure_`` is the ``structure_of`` a model whose arguments were guessed from its attributes.
"""

import importlib
import inspect
import math
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch

from metalearn.core.devices import random_state_kept
from metalearn.core.errors import (
    InputError,
    MetalearnError,
    first_line,
    listing,
    quoted,
    suggestion,
)
from metalearn.core.trees import dotted
from metalearn.core.wording import setting
from metalearn.learner.normalization import BATCH_NORM_MODES
from metalearn.models.pretrained import Pretrained

#: The parsed content of a YAML, JSON or ``.pt`` file, or a section of it.
Stored: TypeAlias = dict[str, Any]

_SPECIAL = ("_target_", "_args_", "_partial_", "_attributes_", "_structure_", "_convert_")


def without(section: Mapping[str, Any], *keys: str) -> Stored:
    return {key: value for key, value in section.items() if key not in keys}


def build(key: str, spec: Stored, *first: object) -> Any:
    """``key`` names the object in messages, and ``first`` precede its own arguments."""
    target, arguments = target_in(key, spec), built(key, without(spec, *_SPECIAL))
    if target is torch.tensor and isinstance(arguments.get("dtype"), str):
        arguments["dtype"] = getattr(torch, arguments["dtype"].removeprefix("torch."))
    call = partial(target, *first, *built(key, list(spec.get("_args_", ()))), **arguments)
    if spec.get("_partial_"):
        return call if call.args or call.keywords else target
    with blaming(key, spec):
        made = call()
    for name, value in spec.get("_attributes_", {}).items():
        setattr(made, name, value)
    return made


def built(key: str, value: object) -> Any:
    """``value`` with each spec in it built, at any depth. ``key`` names it in messages."""
    if isinstance(value, list):
        return [built(key, item) for item in value]
    if not isinstance(value, dict):
        return value
    if "_target_" in value:
        return build(key, value)
    return {name: built(f"{key}.{name}", item) for name, item in value.items()}


def rebuilt(key: str, stored: Stored, file: object, trust_code: bool, *first: object) -> Any:
    """Build a spec that was read from ``file``, if the code that it names is trusted."""
    require_trust(targets_in(stored), file, trust_code)
    try:
        with random_state_kept():
            made = build(key, stored, *first)
        if stored.get("_structure_"):
            _require_structure(stored["_structure_"], structure_of(made))
        return made
    except InputError as error:
        if "_structure_" not in stored:
            raise
        raise InputError(
            f"The model of {file} was made in Python, and cannot be built again from what was "
            f"stored: {first_line(error)} Build one as for training, and pass it as model= to "
            "ml.load or Predictor.load. For the commands, keep each argument of its constructor "
            "in an attribute of the same name, in a module that they can import."
        ) from error


def model_spec(section: Stored) -> Stored:
    """The model of a configuration, whose ``norm`` and ``head_name`` are not plain arguments."""
    spec, norm = without(section, "norm", "head_name"), section.get("norm")
    if norm and is_built_in(section) and "norm" in parameters_of(target_in("model", section)):
        spec["norm"] = "batch" if norm in BATCH_NORM_MODES else norm
    elif norm in ("layer", "group"):
        raise InputError(
            f"{setting('model.norm', norm)} is for the built-in models. Put those layers in your "
            "own model, and leave the setting out."
        )
    head = section.get("head_name")
    return spec if head is None else spec | {"_attributes_": {"head_name": head}}


def is_built_in(section: Mapping[str, object]) -> bool:
    return str(section["_target_"]).startswith("metalearn.")


def target_in(key: str, section: Mapping[str, object]) -> Callable[..., Any]:
    """The class or function that the section ``key`` names."""
    return locate(f"{key}._target_", section.get("_target_"))


def locate(key: str, path: object) -> Callable[..., Any]:
    try:
        found = pkgutil.resolve_name(path if isinstance(path, str) else "")
    except (AttributeError, ImportError, ValueError) as error:
        hint = "Write package.module.Name, for a module that is installed or in this folder."
        if isinstance(error, AttributeError) and error.obj is not None:
            hint = suggestion(error.name, [n for n in dir(error.obj) if not n.startswith("_")])
        message = f"{key}: cannot import {quoted(path)} ({first_line(error)}). {hint}"
        raise InputError(message, argument=key) from error
    if not callable(found):
        message = f"{key}: {quoted(path)} is not a class or a function. Name one."
        raise InputError(message, argument=key)
    return found


def parameters_of(target: Callable[..., object]) -> list[str]:
    """The arguments that ``target`` takes by name, with those that it hands to a base class."""
    owners = [each for each in getattr(target, "__mro__", ())[:-1] if "__init__" in vars(each)]
    found = []
    for owner in owners or [target]:
        parameters = inspect.signature(owner).parameters.values()
        found += [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if not takes_any_name(owner):
            break
    return list(dict.fromkeys(found))


def takes_any_name(target: Callable[..., object]) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in inspect.signature(target).parameters.values())


@contextmanager
def blaming(name: str, section: Mapping[str, object]) -> Iterator[None]:
    """Say which section of the configuration a constructor refused."""
    try:
        yield
    except MetalearnError as error:
        if not isinstance(error, InputError) or error.argument not in section:
            raise
        raise InputError(f"{name}.{error}") from error
    except (TypeError, ValueError, AssertionError) as error:
        values = ", ".join(f"{name}.{k}={quoted(v)}" for k, v in section.items() if k[0] != "_")
        raise InputError(
            f"{section.get('_target_', name)} refused its settings: {first_line(error)}\n"
            f"Fix or add to: {values or f'{name}.KEY=VALUE'}"
        ) from error


# Trust.

_PUBLIC_NAME = re.compile(r"(metalearn(?:\.(?:nn|inner|models|rl))?)\.(\w+)")
_HARMLESS = re.compile(
    r"metalearn\.(tasks\.(Oscillators|Series)\.objective|storage\.loading\.loss_of_scores)"
    r"|metalearn\.core\.targets\.[a-z]\w*\.[A-Z]\w*\.loss|collections\.OrderedDict|torch\.tensor"
    r"|torch\.nn\.([A-Z]\w*|functional\.([a-z]\w*_loss|\w*cross_entropy\w*|kl_div))"
    r"|(torch\.optim(\.lr_scheduler)?|torchvision\.transforms(\.v2)?)\.[A-Z]\w*"
)


def require_trust(paths: Iterable[str], file: object, trust_code: bool) -> None:
    """The one rule for a stored file: importing code that it names takes the user's consent."""
    if not trust_code and (foreign := [p for p in dict.fromkeys(paths) if not is_harmless(p)]):
        raise InputError(
            f"{file} names {listing(foreign)}, and loading it would run that code. If you trust "
            f"the file, add {setting('trust_code', True)}."
        )


def is_harmless(path: str) -> bool:
    """Whether it is one of torch's building blocks, or of our public modules and rules."""
    if not (match := _PUBLIC_NAME.fullmatch(path)):
        return bool(_HARMLESS.fullmatch(path))
    module = importlib.import_module(match[1])
    found = getattr(module, match[2]) if match[2] in module.__all__ else None
    is_rule = match[1] == "metalearn.inner"
    return inspect.isclass(found) and (is_rule or issubclass(found, torch.nn.Module))


def sections_in(value: object) -> Iterator[Stored]:
    """Every dict in ``value``, at any depth."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from sections_in(item)


def targets_in(value: object) -> list[str]:
    return [str(each["_target_"]) for each in sections_in(value) if each.get("_target_")]


# Whether a model was built again as it was.


def structure_of(model: torch.nn.Module) -> dict[str, Stored]:
    """The class, parameters, hooks and plain attributes of every submodule."""
    owners = {id(p): name for name, p in model.named_parameters()}
    # A backbone's attributes, such as name_or_path, say where its library loaded it from.
    loaded = {m for each in model.modules() if isinstance(each, Pretrained) for m in each.modules()}
    return {
        path: {
            "class": type(part).__name__,
            "parameters": [owners[id(p)] for p in part.parameters(recurse=False)],
            "hooks": 0 if part in loaded else len(part._forward_hooks | part._forward_pre_hooks),
            "attributes": {} if part in loaded else scalar_attributes(part),
        }
        for path, part in model.named_modules(remove_duplicate=False)
    }


def scalar_attributes(owner: object) -> Stored:
    """Public attributes that hold a number, a string, a flat list of those, or a function."""
    found: Stored = {}
    for name, value in vars(owner).items():
        if name.startswith("_") or name == "training":
            continue
        if inspect.isroutine(value):
            found[name] = getattr(value, "__name__", "")
        elif isinstance(value, list | tuple) and all(map(is_scalar, value)):
            found[name] = list(value)
        elif is_scalar(value):
            found[name] = value
    return found


def is_scalar(value: object) -> bool:
    """Whether JSON can hold it as one value."""
    return math.isfinite(value) if isinstance(value, float) else isinstance(value, int | str | None)


def _require_structure(then: Stored, now: Stored) -> None:
    """An attribute that only one of them has does not count, since a newer library may add it."""
    before, after = dotted(then), dotted(now)
    changed = [key for key in before if after.get(key, before[key]) != before[key]]
    if differing := sorted(then.keys() ^ now.keys()) or changed:
        raise InputError(f"{listing((name.lstrip('.') for name in differing), 3)} would differ.")
