"""Torch's function and dispatch modes, which let the package see the operations of foreign code."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode

Mode = TypeVar("Mode", bound=TorchFunctionMode)


def active_mode(kind: type[Mode]) -> Mode | None:
    """The active function mode of this class. Torch suspends them all in a backward pass."""
    stack = _get_current_function_mode_stack()
    return next((mode for mode in stack if isinstance(mode, kind)), None)


def without_function_modes() -> Any:
    """A context for the package's own checks. A mode slows down even reading a shape."""
    return torch._C.DisableTorchFunction()


class InterceptOperators(TorchDispatchMode):
    """Inside the block, ``call(operator, args, kwargs)`` runs each low-level operator."""

    def __init__(self, call: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self.call = call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})
