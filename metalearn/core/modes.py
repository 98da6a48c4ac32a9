"""Torch's modes and switches: seeing foreign code's operations, and turning autograd on."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from metalearn.core.trees import map_tensors

TorchFunction: TypeAlias = Callable[..., Any]
Operator: TypeAlias = torch._ops.OpOverload
#: The arguments of any torch function or operator.
Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]

#: A context that does nothing.
NOTHING = nullcontext()
#: A context for the package's own bookkeeping. A function mode slows down even reading a shape.
without_function_modes = torch._C.DisableTorchFunction
#: A context whose operators are neither traced nor counted.
without_dispatch_modes = _disable_current_modes


class InterceptOperators(TorchDispatchMode):
    """Inside the block, ``call(operator, args, kwargs)`` runs each low-level operator."""

    def __init__(self, call: Callable[[Operator, Args, Kwargs], object]) -> None:
        super().__init__()
        self.call = call

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch wraps the method below in a decorator that takes seconds to import."""
        return False

    def __torch_dispatch__(
        self, func: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return self.call(func, args, kwargs or {})


def name_of(function: object) -> str:
    return getattr(function, "__name__", "")


def backward_pass_number() -> int:
    """Identifies the backward pass that this thread is running, or is -1 outside any."""
    return torch._C._current_graph_task_id()


def autograd_enabled() -> AbstractContextManager[object]:
    """Turn autograd on, even in inference mode."""
    if torch.is_inference_mode_enabled():
        return _leaving_inference_mode()
    return NOTHING if torch.is_grad_enabled() else torch.enable_grad()


@contextmanager
def _leaving_inference_mode() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), _CopyInferenceTensors():
        yield


class _CopyInferenceTensors(TorchFunctionMode):
    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        args, usable = map_tensors(usable_by_autograd, (args, kwargs or {}))
        return func(*args, **usable)


def usable_by_autograd(tensor: Tensor) -> Tensor:
    """Autograd cannot save a tensor that was made in inference mode, but it can save a copy."""
    return tensor.clone() if tensor.is_inference() else tensor


class SharedSwitch:
    """A process-wide setting that several threads may need at once.

    The first to enter makes the setting, and the last to leave restores what the first found.
    """

    def __init__(self, make_context: Callable[[], AbstractContextManager[object]]) -> None:
        self._make_context, self._restore = make_context, ExitStack()
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._restore.enter_context(self._make_context())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore.close()


@contextmanager
def attributes_set(*settings: tuple[object, str, object]) -> Iterator[None]:
    """Assign each (owner, name, value) for the length of the block."""
    with ExitStack() as restore:
        for owner, name, value in settings:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
