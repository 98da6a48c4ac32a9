"""Finding where a user's code cuts the graph, and holding those values constant."""

import sys
import traceback
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from metalearn.core.approximations import held_constant
from metalearn.core.trees import map_tensors, tensors_in
from metalearn.core.wording import PACKAGE, TORCH, users_line

_READS = frozenset({"detach", "data", "item", "tolist", "numpy", "__float__", "tensor"})
_ABOUT_THE_TENSOR = frozenset({"size", "dim", "numel", "__len__", "data_ptr", "__set__"})


class HoldCuts(TorchFunctionMode):
    """Notes each cut. Those in ``held`` become declared constants, and hooks there are skipped.

    If finite differences agree with the gradient only while a cut is held, that cut is the cause
    of their difference. A sample from ``torch.distributions`` is always held, because a loss that
    uses one means it as a constant.

    Attributes:
        places: A description of each cut that was seen, with its file and line.
    """

    def __init__(self, held: Collection[str] | None) -> None:
        super().__init__()
        self.places: dict[str, None] = {}
        self._held = held

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, kind = kwargs or {}, _kind_of_cut(func)
        if kind is None or not any(t.requires_grad for t in tensors_in((args, kwargs))):
            return func(*args, **kwargs)
        frames = traceback.StackSummary.extract(
            traceback.walk_stack(sys._getframe()), limit=60, lookup_lines=False
        )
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


def _kind_of_cut(func: Callable[..., Any]) -> str | None:
    name = getattr(func, "__name__", "")
    # Reading an attribute such as .data arrives as the __get__ of a descriptor.
    attribute = (
        getattr(getattr(func, "__self__", None), "__name__", "") if name == "__get__" else ""
    )
    if name == "register_hook":
        return "gradient hook"
    # Forward-mode autograd is off only inside a custom Function, which states its own derivative.
    if not torch._C._is_fwd_grad_enabled():
        return None
    if (attribute or name) in _READS:
        return f".{attribute or name}"
    if torch.is_grad_enabled() or name in _ABOUT_THE_TENSOR or attribute not in ("", "T", "mT"):
        return None
    return "no_grad"
