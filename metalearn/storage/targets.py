"""Finding and calling what a ``_target_`` names, and refusing to unless it is trusted."""

import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from metalearn.core.errors import InputError, MetalearnError, first_line, listing, suggestion
from metalearn.core.wording import worded


def locate(key: str, path: Any) -> Callable[..., Any]:
    try:
        found = pkgutil.resolve_name(path)
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        owner, name = getattr(error, "obj", None), getattr(error, "name", None)
        hint = (
            suggestion(name, [member for member in dir(owner) if not member.startswith("_")])
            if owner is not None
            else "Write package.module.Name, for a module that is installed or in this folder."
        )
        raise InputError(f"{key}: cannot import {path!r} ({first_line(error)}). {hint}") from error
    if not callable(found):
        raise InputError(f"{key}: {path!r} is not a class or a function. Name one.")
    return found


def parameters_of(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The arguments that ``target`` takes by name, those it hands to a base class included."""
    owners = inspect.getmro(target) if inspect.isclass(target) else ()
    signatures = [
        list(inspect.signature(vars(owner)["__init__"]).parameters.values())[1:]
        for owner in owners[:-1]
        if "__init__" in vars(owner)
    ]
    found: dict[str, inspect.Parameter] = {}
    for parameters in signatures or [list(inspect.signature(target).parameters.values())]:
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        found |= {p.name: p for p in named if p.name not in found}
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return found


def takes_any_name(target: Callable[..., Any]) -> bool:
    parameters = inspect.signature(target).parameters.values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def arguments_in(section: Mapping[str, Any], *left_out: str) -> dict[str, Any]:
    """A section's keys as arguments, with any ``_target_`` nested in them built."""
    return {k: built(k, v) for k, v in section.items() if k not in ("_target_", *left_out)}


def built(key: str, value: Any) -> Any:
    """``value`` with each ``_target_`` in it called. ``key`` names it in messages."""
    if isinstance(value, list):
        return [built(key, item) for item in value]
    if not isinstance(value, dict):
        return value
    if "_target_" not in value:
        return arguments_in(value)
    target = locate(f"{key}._target_", value["_target_"])
    arguments = arguments_in(value, "_partial_", "_args_", "_convert_")
    if target is torch.tensor and isinstance(arguments.get("dtype"), str):
        arguments["dtype"] = getattr(torch, arguments["dtype"].removeprefix("torch."))
    call = partial(target, *built(key, value.get("_args_", [])), **arguments)
    with blaming(key, value):
        return call if value.get("_partial_") else call()


def targets_in(value: Any) -> Iterator[str]:
    """Every ``_target_``, at any depth."""
    if isinstance(value, dict) and "_target_" in value:
        yield str(value["_target_"])
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from targets_in(item)


def is_built_in(section: Mapping[str, Any]) -> bool:
    return str(section["_target_"]).startswith("metalearn.")


@contextmanager
def blaming(name: str, section: Mapping[str, Any]) -> Iterator[None]:
    """Say which part of the configuration a constructor refused."""
    try:
        yield
    except MetalearnError as error:
        if not isinstance(error, InputError) or error.argument not in section:
            raise
        raise InputError(f"{name}.{error}") from error
    except (TypeError, ValueError, AssertionError) as error:
        values = ", ".join(f"{name}.{k}={v!r}" for k, v in section.items() if k != "_target_")
        refuser = section.get("_target_", name)
        raise InputError(
            f"{refuser} refused its settings: {first_line(error)}\nFix or add to: "
            f"{values or f'{name}.KEY=VALUE'}"
        ) from error


_PUBLIC_NAME = re.compile(r"(metalearn(?:\.(?:nn|inner|models|rl))?)\.(\w+)")
_HARMLESS = re.compile(
    r"metalearn\.tasks\.Oscillators\.objective|collections\.OrderedDict|torch\.tensor"
    r"|torch\.nn\.([A-Z]\w*|functional\.([a-z]\w*_loss|\w*cross_entropy\w*|kl_div))"
)


def require_trust(paths: Iterable[str], file: object, trust_code: bool) -> None:
    foreign = dict.fromkeys(path for path in paths if not _is_trusted(path))
    if foreign and not trust_code:
        raise InputError(
            f"{file} names {listing(foreign)}, and loading it would run that code. If you trust "
            f"the file, add {worded(python='trust_code=True', command='--trust-code')}."
        )


def _is_trusted(path: str) -> bool:
    """Torch's layers and losses, and our public modules and update rules."""
    if not (match := _PUBLIC_NAME.fullmatch(path)):
        return bool(_HARMLESS.fullmatch(path))
    module = importlib.import_module(match[1])
    found = getattr(module, match[2]) if match[2] in module.__all__ else None
    is_rule = match[1] == "metalearn.inner"
    return inspect.isclass(found) and (is_rule or issubclass(found, torch.nn.Module))
