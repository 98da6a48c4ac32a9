"""What ``help`` and ``repr`` show of the public classes."""

import inspect
import re
from collections.abc import Collection
from typing import Any

_ARGS_SECTION = re.compile(r"^Args:\n((?: .*\n?)+)", re.MULTILINE)
_MOST_ITEMS = 6


def repr_of(owner: object, **fields: object) -> str:
    """``Class(name=value, ...)``, without the fields that are ``None``. Long lists are cut."""

    def short(value: object) -> str:
        if isinstance(value, list) and len(value) > _MOST_ITEMS:
            return f"{repr(value[:_MOST_ITEMS])[:-1]}, ... {len(value)} in all]"
        return repr(value)

    shown = (f"{name}={short(value)}" for name, value in fields.items() if value is not None)
    return f"{type(owner).__name__}({', '.join(shown)})"


def show_inherited_arguments(cls: Any, unsupported: Collection[str] = ()) -> None:
    """Spell out ``**options`` in the constructor's signature and in the class's docstring."""
    signature = inspect.signature(cls.__init__)
    parameters = dict(signature.parameters)
    if "__init__" in vars(cls):
        rest = [name for name, p in parameters.items() if p.kind is p.VAR_KEYWORD]
        base = next(owner for owner in cls.__mro__[1:] if "__init__" in vars(owner))
        for name, inherited in inspect.signature(base.__init__).parameters.items():
            if rest and inherited.kind is inherited.KEYWORD_ONLY:
                parameters.setdefault(name, inherited)
        parameters = {n: p for n, p in parameters.items() if n not in (*rest, *unsupported)}
        cls.__init__.__signature__ = signature.replace(parameters=list(parameters.values()))
    if cls.__doc__:
        cls.__doc__ = _with_inherited_entries(cls, parameters)


def _with_inherited_entries(cls: type, names: Collection[str]) -> str:
    entries: dict[str, str] = {}
    for owner in reversed(cls.__mro__):
        if section := _ARGS_SECTION.search(inspect.cleandoc(owner.__doc__ or "")):
            for entry in re.split(r"\n(?= {4}\S)", section[1].rstrip()):
                entries |= dict.fromkeys(re.findall(r"\w+", entry.partition(":")[0]), entry)
    listed = dict.fromkeys(entries[name] for name in names if name in entries)
    text = _ARGS_SECTION.sub("", inspect.cleandoc(cls.__doc__ or "")).rstrip()
    prose, *later = re.split(r"\n+(?=(?:Attributes|Examples):\n)", text)
    arguments = ["\n".join(["Args:", *listed])] if listed else []
    return "\n\n".join([prose, *arguments, *later])
