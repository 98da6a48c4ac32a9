"""Finding where a user's code cuts the graph, or replaces its derivative."""

import inspect
import sys
import traceback
from collections.abc import Collection

import torch
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from metalearn.core.approximations import held_constant
from metalearn.core.modes import Args, Kwargs, TorchFunction, name_of
from metalearn.core.trees import map_tensors, tensors_in
from metalearn.core.wording import PACKAGE, TORCH, users_line

_READS = frozenset({"detach", "data", "item", "tolist", "numpy", "__float__", "tensor"})
_LIBRARIES = ("torch.", "metalearn.")
_ABOUT_THE_TENSOR = frozenset({"size", "dim", "numel", "__len__", "data_ptr", "__set__"})


class HoldCuts(TorchFunctionMode):
    """Notes each cut. Those in ``held`` become declared constants, and hooks there are skipped.

    If finite differences agree with the gradient only while a cut is held, that cut is the cause
    of their difference. A sample from ``torch.distributions`` is always held, because a loss that
    uses one means it as a constant.

    Attributes:
        places: A description of each cut that was seen, with its file and line.
        functions: Each of the user's ``autograd.Function`` classes, with its first arguments.
    """

    def __init__(self, held: Collection[str] | None) -> None:
        super().__init__()
        self.places: dict[str, None] = {}
        self.functions: dict[type[Function], Args] = {}
        users = (f for f in Function.__subclasses__() if not f.__module__.startswith(_LIBRARIES))
        self._held, self._forwards = held, {inspect.unwrap(f.forward).__code__: f for f in users}

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        # Forward-mode autograd is off only inside a custom Function, which has its own derivative.
        is_custom = not torch._C._is_fwd_grad_enabled()
        kwargs, kind = kwargs or {}, None if is_custom else _kind_of_cut(func)
        for frame, _ in traceback.walk_stack(sys._getframe()) if is_custom else ():
            if (function := self._forwards.get(frame.f_code)) is not None:
                names, rest, _, values = inspect.getargvalues(frame)
                given = *map(values.get, names), *values.get(rest or "", ())
                has_context = function.setup_context is Function.setup_context
                self.functions.setdefault(function, given[has_context:])
        if kind is None or not any(t.requires_grad for t in tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        stack = traceback.walk_stack(sys._getframe())
        frames = traceback.StackSummary.extract(stack, limit=60, lookup_lines=False)
        callers = [frame for frame in frames if frame.name != "__torch_function__"]
        if any(f.filename.startswith(f"{TORCH}distributions") for f in callers[:3]):
            name = "sampling"
        elif kind != "no_grad" and callers[0].filename.startswith((PACKAGE, TORCH)):
            return func(*args, **kwargs)
        else:
            name = f"the {kind} in {users_line(reversed(callers[:12]))}"
            self.places[name] = None
            if self._held is not None and name not in self._held:
                return func(*args, **kwargs)
        if kind == "gradient hook":
            return func(args[0], lambda gradient: None)
        args, kwargs = map_tensors(
            lambda t: held_constant(name, t).clone() if t.requires_grad else t, (args, kwargs)
        )
        return func(*args, **kwargs)


def _kind_of_cut(func: TorchFunction) -> str | None:
    # Reading an attribute such as .data arrives as the __get__ of a descriptor.
    is_attribute = (name := name_of(func)) == "__get__"
    name = name_of(func.__self__) if is_attribute else name  # type: ignore[attr-defined]
    if name == "register_hook":
        return "gradient hook"
    if name in _READS:
        return f".{name}"
    reads_values = name in ("T", "mT") if is_attribute else name not in _ABOUT_THE_TENSOR
    return "no_grad" if reads_values and not torch.is_grad_enabled() else None
