"""Looking into classes: their ``repr`` and ``help``, their arguments, and wrapping methods."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias
from weakref import WeakSet

from metalearn.core.errors import InputError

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


Method: TypeAlias = Callable[..., Any]

_wrappers: WeakSet[Method] = WeakSet()


def wrap_method(
    cls: type, name: str, decorate: Callable[[Method], Method], *, always: bool = False
) -> None:
    """Decorate a method of ``cls``, even one that comes from a mixin.

    One that is inherited with its wrapper is left alone, unless ``always`` is set.
    """
    found, is_own = getattr(cls, name), name in vars(cls)
    if not (is_own or always) and found in _wrappers:
        return

    def inherited(self: object, /, *args: object, **kwargs: object) -> object:
        return getattr(super(cls, self), name)(*args, **kwargs)

    wrapper = functools.wraps(found)(decorate(found if is_own else inherited))
    _wrappers.add(wrapper)
    setattr(cls, name, wrapper)


class Construction:
    """The arguments that an algorithm was made with, from which a run's folder describes it."""

    # Without a __dict__, so that execution does not search it for settings.
    __slots__ = ("args", "kwargs", "owner")

    def __init__(self, owner: type, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.owner, self.args, self.kwargs = owner, args, kwargs


def construction_of(made: object) -> Construction | None:
    return vars(made).get("_construction")


def checking_arguments(cls: type, unsupported: Mapping[str, str], init: Method) -> Method:
    """Wraps each ``__init__``, to refuse the unsupported arguments and to remember the others."""

    def checked_init(self: object, /, *args: object, **kwargs: object) -> None:
        for name in sorted(unsupported.keys() & kwargs.keys()):
            reason = f"does not apply to {cls.__name__}, because {unsupported[name]}"
            raise InputError(f"{name} {reason}. Leave it out.")
        vars(self).setdefault("_construction", Construction(cls, args, kwargs))
        init(self, *args, **kwargs)

    return checked_init
