"""``Reach``: the values that a user's code can read without being given them.

It is found without running the code, by following attributes, closures and global names.
"""

import dis
import functools
import sys
import sysconfig
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import compress
from numbers import Number
from operator import call, is_not
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from metalearn.core.parameters import modules_in

_PLAIN = (type(None), str, int, float, bytes, np.generic, torch.dtype, range, Enum, Number)
_CONTAINERS = (Mapping, list, tuple, set, deque)
#: Objects that only wrap a function, and the attributes in which they keep what they wrap.
_WRAPPERS = (MethodType, partial, staticmethod, classmethod, property)
_WRAPPED = ("__func__", "__self__", "func", "args", "keywords", "fget")
_MOST_ITEMS, _MOST_DEPTH = 256, 12
#: A step into a library's object counts as several, since such objects lead to many others.
_LIBRARY_STEP = 3
#: The attributes in which a module registers its parts, and its hooks.
TABLES = ("_parameters", "_buffers", "_modules")
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_BOOKKEEPING = vars(torch.nn.Module()).keys() - {"training"} | {"_origin"}
#: Torch or this package calls these, so the user's own code need not name them.
_CALLED = frozenset({"forward", "backward", "init", "update", "training"})
_CALLED |= {"__call__", "__getitem__", "__getattr__", "__float__", "__wrapped__"}
_NEVER_CALLED = frozenset({"__init__", "__module__", "__doc__"})
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_INSTALLED = sysconfig.get_path("purelib"), sysconfig.get_path("platlib")


class Uses(NamedTuple):
    """What some code names. ``reads`` has the attributes that it reads before any write to them."""

    global_names: set[str]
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
        settings: Each value under a label, in a form that is equal while the value means the same.
        reads: The attributes that a function of the user's reads before it writes to them.
        writes: The attributes that the user's code assigns to.
    """

    def __init__(self, modules: Iterable[torch.nn.Module] = (), others: Iterable[object] = ()):
        self.found: dict[int, object] = {}
        self.settings: list[tuple[str, Hashable]] = []
        self.reads, self.writes, self._names = set[str](), set[str](), set(_CALLED)
        self._readers: list[Callable[[], object]] = []
        self._values: list[object] = []
        self._pending = deque((other, 0) for other in others)
        self._by_name: list[tuple[str, Mapping[str, object], set[str], int]] = []
        for module in modules:
            self._add_module(module, 0, HOOKS)
            self._watch(partial(len, parts := module._modules))
            for name in parts:
                self._watch(partial(parts.get, name))
        while self._pending or self._follow_new_names():
            value, depth = self._pending.popleft()
            if not isinstance(value, _PLAIN) and id(value) not in self.found:
                self.found[id(value)] = value
                if depth <= _MOST_DEPTH and not isinstance(value, Tensor):
                    self._follow(value, depth)

    def is_unchanged(self) -> bool:
        """Whether each place holds what it held. Every call asks, so the loops are all in C."""
        try:
            now = list(map(call, self._readers))
        except IndexError:  # a list has shrunk
            return False
        replaced = compress(zip(now, self._values, strict=True), map(is_not, now, self._values))
        return all(isinstance(a, _PLAIN) and _summary(a) == _summary(b) for a, b in replaced)

    def _watch(self, read: Callable[[], object]) -> object:
        """Let ``is_unchanged`` compare what ``read`` returns with the value that it has now."""
        self._values.append(value := read())
        self._readers.append(read)
        return value

    def _add(self, label: str, read: Callable[[], object], depth: int) -> None:
        """Watch a value, list it among the settings, and follow it."""
        self.settings.append((label, _summary(value := self._watch(read))))
        self._pending.append((value, depth + 1))

    def _add_entries(
        self, owner: str, table: Mapping[Any, object], keys: Iterable[object], depth: int
    ) -> None:
        for key in list(keys):
            label = f"{owner}.{key}".lstrip(".") if isinstance(key, str) else owner or "a dict"
            self._add(label, partial(table.get, key), depth)

    def _follow(self, value: object, depth: int) -> None:
        if isinstance(value, FunctionType):
            self._add_function(value, depth)
        elif isinstance(value, _WRAPPERS):
            self._pending += ((getattr(value, name, None), depth) for name in _WRAPPED)
        elif isinstance(value, weakref.ref):
            self._pending.append((value(), depth))
        elif isinstance(value, torch.nn.Module) and not _is_users(type(value).__module__):
            self._add_module(value, depth, (*HOOKS, *TABLES))
        elif isinstance(value, np.ndarray):
            for place in range(value.size if value.size <= _MOST_ITEMS else 0):
                self._add("an array", partial(value.item, place), depth)
        elif isinstance(value, _CONTAINERS):
            with suppress(Exception):  # a foreign mapping may compute its entries, and fail
                self._add_container(value, depth)
        elif not isinstance(value, type | ModuleType):
            self._add_object(value, depth)
        elif _is_users(value.__module__ if isinstance(value, type) else value.__name__):
            self._by_name.append((value.__name__, vars(value), set(), depth))

    def _add_container(self, items: Any, depth: int) -> None:
        self._watch(partial(len, items))
        if len(items) > _MOST_ITEMS:
            return
        self._pending += ((item, depth + 1) for item in items)  # a dict's keys too
        if isinstance(items, Mapping):
            self._add_entries("", items, items, depth)
        elif isinstance(items, set):
            self._add("a set", lambda: hash(frozenset(items)), depth)
        else:
            for place in range(len(items)):
                self._add("a list", partial(items.__getitem__, place), depth)

    def _add_module(self, module: torch.nn.Module, depth: int, tables: Iterable[str]) -> None:
        own, kind = vars(module), type(module).__name__
        scheduled = scheduled_numbers(module)
        if scheduled:  # it matters only that they stay numbers
            self._watch(lambda: scheduled_numbers(module) == scheduled)
        # A recurrent layer's list of its weights is a cache, which it refreshes at each call.
        names = [n for n in own.keys() - _BOOKKEEPING if not n.startswith("_flat_weight")]
        self._add_entries(kind, own, sorted({*names} - {*scheduled}), depth)
        self._watch(partial(len, own))
        for name in tables:
            self._watch(partial(len, own[name]))
            self._add_entries(f"{kind}.{name}", own[name], own[name], depth)
        self._add_classes(type(module), depth)

    def _add_classes(self, kind: type, depth: int) -> None:
        """Methods that override a base class's are called from outside, so they count as named."""
        for base in kind.__mro__:
            if _is_users(base.__module__) and id(base) not in self.found:
                self._pending.append((base, depth))
                inherited = {name for parent in base.__mro__[1:] for name in vars(parent)}
                self._names |= inherited.intersection(vars(base)) - _NEVER_CALLED

    def _add_function(self, function: FunctionType, depth: int) -> None:
        code, table = function.__code__, function.__globals__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add(name, partial(_contents, cell), depth)
        self._pending += (function.__defaults__, depth), (function.__kwdefaults__, depth)
        if _is_infrastructure(home := str(table.get("__name__"))):
            return
        uses = _uses_of(code)
        if not _is_users(home):  # it may still be the user's own package, if that is installed
            plain = (n for n in uses.global_names if isinstance(table.get(n, table), _PLAIN))
            return self._add_entries("", table, sorted(plain), depth)
        self.reads, self.writes = self.reads | uses.reads, self.writes | uses.writes
        self._names |= uses.reads | uses.writes | uses.strings | uses.global_names
        self._add_entries("", table, sorted(uses.global_names), 0)
        self._add_entries(function.__name__, vars(function), vars(function), depth)
        self._pending += ((sys.modules.get(name), 0) for name in sorted(uses.imports))

    def _add_object(self, value: object, depth: int) -> None:
        kind: type = type(value)
        self._watch(partial(len, table := getattr(value, "__dict__", {})))
        is_users = _is_users(kind.__module__)
        for name in slots_of(kind) if is_users else ():
            self._add(f"{kind.__name__}.{name}", partial(getattr, value, name, None), depth)
        if is_users or kind.__module__.partition(".")[0] in sys.stdlib_module_names:
            parts = TABLES if isinstance(value, torch.nn.Module) else ()
            for each in (table, *(table[name] for name in parts)):
                self._by_name.append((kind.__name__, each, set(), depth))
            self._add_classes(kind, depth)
        else:  # a library's code may read any of them, as with a model's configuration
            self._add_entries(kind.__name__, table, table, depth + _LIBRARY_STEP)

    def _follow_new_names(self) -> bool:
        for owner, table, done, depth in self._by_name:
            named = table.keys() & self._names
            # Code that calls getattr may compute a name, and so read any of an object's settings.
            if "getattr" in self._names and table.keys().isdisjoint(("__module__", "__spec__")):
                named |= {name for name, value in table.items() if isinstance(value, _PLAIN)}
            self._add_entries(owner, table, sorted(named - done), depth)
            done |= named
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
    __slots__ = ("_changes", "_module", "_reach", "scheduled", "tensors", "values")

    def __init__(self) -> None:
        self.values: tuple[tuple[str, Hashable], ...] = ()
        self.scheduled: list[tuple[torch.nn.Module, str]] = []
        self.tensors: list[Tensor] = []
        self._module: torch.nn.Module | None = None
        self._reach, self._changes = Reach(), Counter[str]()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Settings, ()

    def update(self, module: torch.nn.Module) -> dict[str, int]:
        """Return the labels of the values that have changed, each with how often it has so far."""
        if module is self._module and self._reach.is_unchanged():
            return {}
        before, reach = self.values, Reach(modules := list(modules_in(module).values()))
        self.values = (("the layers", tuple(map(type, modules))), *reach.settings)
        self.scheduled = [(each, name) for each in modules for name in scheduled_numbers(each)]
        self.tensors = [each for each in reach.found.values() if isinstance(each, Tensor)]
        self._module, self._reach = module, reach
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
    uses, parts = Uses(set(), set(), set(), set(), set()), [code]
    for part in parts:
        parts += (each for each in part.co_consts if isinstance(each, CodeType))
        written = set()
        for each in dis.get_instructions(part):
            if each.opname == "LOAD_GLOBAL":
                uses.global_names.add(each.argval)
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
