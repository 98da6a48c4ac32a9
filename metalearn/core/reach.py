"""``Reach``: the values that a user's code can read without being given them.

It is found without running the code, by following attributes, closures and global names.
"""

import dis
import functools
import sys
import sysconfig
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import repeat
from numbers import Number
from operator import is_
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from metalearn.core.parameters import modules_in

_PLAIN = (type(None), str, int, float, bytes, np.generic, torch.dtype, range, Enum, Number)
_MOST_ITEMS, _MOST_DEPTH = 256, 12
#: A step into a library's object counts as several, since such objects lead to many others.
_LIBRARY_STEP = 3
_CONTAINERS = (Mapping, list, tuple, set, deque)
#: The attributes in which a module registers its parts, and its hooks.
TABLES = ("_parameters", "_buffers", "_modules")
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_BOOKKEEPING = vars(torch.nn.Module()).keys() - {"training"} | {"_origin"}
#: Torch or this package calls these, so the user's own code need not name them.
_CALLED = frozenset({"forward", "backward", "init", "update", "training"})
_CALLED |= {"__call__", "__getitem__", "__getattr__", "__float__", "__wrapped__"}
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")


class Place(NamedTuple):
    """Some values that are kept together, such as the attributes of one object."""

    owner: str
    names: Collection[object]
    read: Callable[[], Iterable[object]]
    values: tuple[object, ...]


class Uses(NamedTuple):
    """What some code names. ``reads`` has the attributes that it reads before any write to them."""

    global_names: list[str]
    imports: set[str]
    reads: set[str]
    writes: set[str]
    strings: set[str]


class Reach:
    """What the modules of a tree, and some further functions or objects, can read.

    Args:
        modules: All their attributes are followed, apart from those named in ``scheduled``.
        others: Of a user's own objects, only attributes that the user's code names are followed.

    Attributes:
        found: What was reached by a reference, and not as a registered part of ``modules``.
        keys: The keys of the dicts that were found.
        reads: The attributes that a function of the user's reads before it writes to them.
        writes: The attributes that the user's code assigns to.
    """

    def __init__(self, modules: Iterable[torch.nn.Module] = (), others: Iterable[object] = ()):
        self.found: dict[int, object] = {}
        self.keys: list[object] = []
        self.reads, self.writes, self._names = set[str](), set[str](), set(_CALLED)
        self.places: list[Place] = []
        self._pending = deque((other, 0) for other in others)
        self._by_name: list[tuple[str, Mapping[str, object], set[str], int]] = []
        self._sizes: list[tuple[Collection[object], int]] = []
        for module in modules:
            self._add_module(module, 0, with_parts=False)
        while self._pending or self._follow_new_names():
            value, depth = self._pending.popleft()
            if not isinstance(value, _PLAIN) and id(value) not in self.found:
                self.found[id(value)] = value
                self._follow(value, depth)

    def is_unchanged(self) -> bool:
        """Whether every place still holds the objects that it held. This is the cheap check."""
        for container, size in self._sizes:
            if len(container) != size:
                return False
        for _, _, read, values in self.places:
            if not all(map(is_, read(), values)) and _summaries(read()) != _summaries(values):
                return False
        return True

    def settings(self) -> list[tuple[str, Hashable]]:
        """Each value under a label, in a form that is equal as long as the value means the same."""
        return [
            (
                place.owner if isinstance(name, int) else f"{place.owner}.{name}".lstrip("."),
                _summary(value),
            )
            for place in self.places
            for name, value in zip(place.names, place.values, strict=True)
        ]

    def _follow(self, value: object, depth: int) -> None:
        if depth > _MOST_DEPTH or isinstance(value, Tensor):
            return
        if isinstance(value, FunctionType):
            self._add_function(value, depth)
        elif isinstance(value, MethodType):
            self._pending += (value.__func__, depth), (value.__self__, depth)
        elif isinstance(value, partial):
            self._pending += ((part, depth) for part in (value.func, value.args, value.keywords))
        elif isinstance(value, weakref.ref):
            self._pending.append((value(), depth))
        elif isinstance(value, staticmethod | classmethod | property):
            self._pending.append((value.fget if isinstance(value, property) else value.__func__, 0))
        elif isinstance(value, torch.nn.Module) and not _is_users(type(value).__module__):
            self._add_module(value, depth, with_parts=True)
        elif isinstance(value, np.ndarray):
            if value.size <= _MOST_ITEMS:
                self._add("an array", range(value.size), partial(_entries, value), depth)
        elif isinstance(value, _CONTAINERS):
            self._add_container(value, depth)
        else:
            self._add_object(value, depth)

    def _add(
        self,
        owner: str,
        names: Collection[object],
        read: Callable[[], Iterable[object]],
        depth: int,
    ) -> None:
        if values := tuple(read()):
            self.places.append(Place(owner, names, read, values))
            self._pending += ((value, depth + 1) for value in values)

    def _add_entries(
        self, owner: str, table: Mapping[str, object], names: Iterable[str], depth: int
    ) -> None:
        names = list(names)
        self._add(owner, names, partial(map, table.get, names), depth)

    def _add_container(self, items: Collection[object], depth: int) -> None:
        with suppress(Exception):  # a foreign mapping may compute its entries, and fail
            self._sizes.append((items, len(items)))
            if len(items) <= _MOST_ITEMS and isinstance(items, Mapping):
                self.keys += items
                self._add_entries("", items, items, depth)
            elif len(items) <= _MOST_ITEMS:
                self._add("a list", range(len(items)), items.__iter__, depth)

    def _add_module(self, module: torch.nn.Module, depth: int, *, with_parts: bool) -> None:
        own, kind = vars(module), type(module)
        skipped = _BOOKKEEPING.union(scheduled := scheduled_numbers(module))
        # Of a scheduled number, it matters only that it stays a number.
        self._add(
            kind.__name__,
            scheduled,
            lambda: [isinstance(own.get(n), Tensor) for n in scheduled],
            depth,
        )
        # A recurrent layer's list of its weights is a cache, which it refreshes at each call.
        names = [n for n in own if n not in skipped and not n.startswith("_flat_weight")]
        self._add_entries(kind.__name__, own, sorted(names), depth)
        self._sizes += [(table, len(table)) for table in (own, *map(own.__getitem__, HOOKS))]
        for name in (*HOOKS, *(TABLES if with_parts else ())):
            self._add_entries(f"{kind.__name__}.{name}", own[name], own[name], depth)
        for base in kind.__mro__:
            if _is_users(base.__module__):
                self._add_class(base, depth)

    def _add_class(self, base: type, depth: int) -> None:
        """Methods that override a base class's are called from outside, so they count as named."""
        if id(base) not in self.found:
            self._pending.append((base, depth))
            inherited = {name for parent in base.__mro__[1:] for name in vars(parent)}
            self._names |= inherited.intersection(vars(base)) - {
                "__init__",
                "__module__",
                "__doc__",
            }

    def _add_function(self, function: FunctionType, depth: int) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        self._add("", code.co_freevars, partial(map, _contents, cells), depth)
        self._pending += (function.__defaults__, depth), (function.__kwdefaults__, depth)
        home = str(function.__globals__.get("__name__"))
        if _is_users(home):
            uses = _uses_of(code)
            self.reads, self.writes = self.reads | uses.reads, self.writes | uses.writes
            self._names |= uses.reads | uses.writes | uses.strings | set(uses.global_names)
            self._add_entries("", function.__globals__, uses.global_names, 0)
            self._add_entries(function.__name__, vars(function), vars(function), depth)
            self._pending += ((sys.modules.get(name), 0) for name in uses.imports)
        elif not _is_infrastructure(home):  # the user's own package may be an installed one
            table = function.__globals__
            plain = [
                n for n in _uses_of(code).global_names if isinstance(table.get(n, table), _PLAIN)
            ]
            self._add_entries("", table, plain, depth)

    def _add_object(self, value: object, depth: int) -> None:
        kind: type = type(value)
        table = getattr(value, "__dict__", {})
        if not isinstance(value, type) and _is_users(kind.__module__) and (slots := slots_of(kind)):
            read = partial(map, getattr, repeat(value), slots, repeat(None))
            self._add(kind.__name__, slots, read, depth)
        if isinstance(value, type | ModuleType):
            if _is_users(value.__module__ if isinstance(value, type) else value.__name__):
                self._by_name.append((value.__name__, table, set(), depth))
            return
        self._sizes.append((table, len(table)))
        if (
            _is_users(kind.__module__)
            or kind.__module__.partition(".")[0] in sys.stdlib_module_names
        ):
            is_module = isinstance(value, torch.nn.Module)
            for each in (table, *(table[name] for name in TABLES if is_module)):
                self._by_name.append((kind.__name__, each, set(), depth))
            for base in filter(lambda base: _is_users(base.__module__), kind.__mro__):
                self._add_class(base, depth)
        else:  # a library's code may read any of them, as with a model's configuration
            self._add_entries(kind.__name__, table, table, depth + _LIBRARY_STEP)

    def _follow_new_names(self) -> bool:
        for owner, table, done, depth in self._by_name:
            # Code that calls getattr may compute a name, and so read any of an object's settings.
            is_open = (
                "getattr" in self._names and "__module__" not in table and "__spec__" not in table
            )
            new = [
                n
                for n, v in table.items()
                if n not in done and (n in self._names or (is_open and isinstance(v, _PLAIN)))
            ]
            done.update(new)
            self._add_entries(owner, table, new, depth)
        return bool(self._pending)


class Settings:
    """The values that a module's code can reach, from one call to the next.

    Each call only compares them. They are searched for again when one has changed.

    Attributes:
        values: Each of them under a label, in a form that is equal while it means the same.
        scheduled: The attributes that are left out, since a traced graph takes them as inputs.
        tensors: Those that are reached, apart from the module's own parameters and buffers.
    """

    # Without a __dict__, so that a module may hold one without reaching itself through it.
    __slots__ = ("_changes", "_modules", "_reach", "scheduled", "tensors", "values")

    def __init__(self) -> None:
        self.values: tuple[tuple[str, Hashable], ...] = ()
        self.scheduled: list[tuple[torch.nn.Module, str]] = []
        self.tensors: list[Tensor] = []
        self._modules: list[torch.nn.Module] = []
        self._reach, self._changes = Reach(), Counter[str]()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Settings, ()

    def update(self, module: torch.nn.Module) -> dict[str, int]:
        """Return the labels of the values that have changed, each with how often it has so far."""
        modules = list(modules_in(module).values())
        if modules == self._modules and self._reach.is_unchanged():
            return {}
        before, reach = self.values, Reach(modules)
        self.values = (("the layers", tuple(map(type, modules))), *reach.settings())
        self.scheduled = [(each, name) for each in modules for name in scheduled_numbers(each)]
        self.tensors = [each for each in reach.found.values() if isinstance(each, Tensor)]
        self._modules, self._reach = modules, reach
        differences = Counter(self.values)
        differences.subtract(before or self.values)
        self._changes.update(changed := {label for (label, _), n in differences.items() if n})
        return {label: self._changes[label] for label in sorted(changed)}


@functools.cache
def slots_of(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def scheduled_numbers(module: torch.nn.Module) -> list[str]:
    """The attributes that a traced graph takes as inputs, so that they may change freely."""
    names = getattr(type(module), "scheduled", ())
    return [name for name in names if isinstance(vars(module).get(name), int | float)]


def _summary(value: object) -> Hashable:
    if isinstance(value, _PLAIN):
        return value if value == value else "nan"
    if isinstance(value, Tensor):
        # Hooks such as weight norm's replace their tensor at every call.
        return id(value) if value.is_leaf else None
    if isinstance(value, FunctionType):
        return value.__code__
    if isinstance(value, partial | MethodType):
        return _summary(value.func if isinstance(value, partial) else value.__func__)
    if isinstance(value, _CONTAINERS):
        return type(value), len(value)
    if isinstance(value, type | ModuleType | BuiltinFunctionType):
        return value.__name__
    return type(value).__qualname__ if type(value).__dictoffset__ else None


def _summaries(values: Iterable[object]) -> list[Hashable]:
    return [_summary(value) if isinstance(value, _PLAIN) else id(value) for value in values]


def _entries(array: np.ndarray) -> list[object]:
    return array.ravel().tolist()


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


def _is_infrastructure(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package in ("torch", "numpy", "metalearn") or package in sys.stdlib_module_names


@functools.cache
def _is_users(module_name: str) -> bool:
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return not (_is_infrastructure(module_name) or file.startswith(_INSTALLED))


@functools.lru_cache(maxsize=4096)
def _uses_of(code: CodeType) -> Uses:
    uses = Uses([], set(), set(), set(), set())
    for part in _nested(code):
        written = set()
        for each in dis.get_instructions(part):
            if each.opname == "LOAD_GLOBAL" and each.argval not in uses.global_names:
                uses.global_names.append(each.argval)
            elif each.opname == "IMPORT_NAME":
                uses.imports.add(each.argval)
            elif each.opname == "STORE_ATTR":
                written.add(each.argval)
            elif each.opname in _ATTRIBUTE_LOADS and each.argval not in written:
                uses.reads.add(each.argval)
        uses.writes.update(written)
        uses.strings.update(each for each in part.co_consts if isinstance(each, str))
        if {"hasattr", "getattr"} & set(part.co_names):
            uses.reads.update(uses.strings)
    return uses


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
