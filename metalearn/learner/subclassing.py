"""What ``Algorithm`` does to each subclass: wrap its methods, and check its arguments."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias
from weakref import WeakSet

from metalearn.core.errors import InputError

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

    def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(cls, self), name)(*args, **kwargs)

    wrapper = functools.wraps(found)(decorate(found if is_own else inherited))
    _wrappers.add(wrapper)
    setattr(cls, name, wrapper)


class Construction:
    """The arguments that an algorithm was made with, from which a run's folder describes it."""

    # Without a __dict__, so that execution does not search it for settings.
    __slots__ = ("args", "kwargs", "owner")

    def __init__(self, owner: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.owner, self.args, self.kwargs = owner, args, kwargs


def checking_arguments(cls: type, unsupported: Mapping[str, str], init: Method) -> Method:
    """Wraps each ``__init__``, to refuse the unsupported arguments and to remember the others."""

    def checked_init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        for name in sorted(unsupported.keys() & kwargs.keys()):
            raise InputError(
                f"{name} does not apply to {cls.__name__}, because {unsupported[name]}. Leave it "
                "out.",
                argument=name,
            )
        vars(self).setdefault("_construction", Construction(cls, args, kwargs))
        init(self, *args, **kwargs)

    return checked_init
