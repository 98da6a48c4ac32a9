"""Trading time for memory: a step keeps its graph, but not the tensors that the graph saved."""

import contextvars
import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from metalearn.core.devices import (
    accelerator_types,
    random_state,
    random_state_kept,
    set_random_state,
)
from metalearn.core.errors import GradientError
from metalearn.core.scope import current_scope

#: Takes one inner step, and returns its results with its loss under the key "loss".
Step = Callable[[], dict[str, Any]]

NOT_REPEATABLE = (
    "An inner step gave another result when it was recomputed, so its gradient would be wrong. "
    "Draw random numbers with torch, not with NumPy, Python or a generator of your own, and keep "
    "no state in the loss. Or turn recompute off."
)
_LARGE_VALUES = 2**20


class Surroundings:
    """The precision and the random state of now, which a second run must meet again."""

    def __init__(self) -> None:
        self.is_traced, self._random_state = current_scope().is_traced, random_state()
        self._autocast = {
            device: torch.get_autocast_dtype(device)
            for device in ("cpu", *accelerator_types())
            if torch.is_autocast_enabled(device)
        }

    @contextmanager
    def restored(self) -> Iterator[None]:
        with torch.enable_grad(), random_state_kept(), ExitStack() as precision:
            set_random_state(self._random_state)
            for device, dtype in self._autocast.items():
                precision.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield


def recomputed(step: Step) -> dict[str, Any]:
    """Run ``step``, and run it again when a backward pass first needs the tensors that it saved.

    Unlike torch's checkpoint, this lets the step take a gradient itself without a further run.
    """
    saved = _Saved(step)
    result = saved.run()
    on_cpu = [tensor for tensor in saved.tensors.values() if tensor.is_cpu]
    saved.is_large = sum(tensor.numel() for tensor in on_cpu) > _LARGE_VALUES
    saved.tensors = {}
    if saved.is_large:
        _return_freed_pages()
    return result


def _return_freed_pages() -> None:
    """Small graph nodes stay between a step's freed tensors, and glibc cannot reuse the gaps."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class _Saved:
    def __init__(self, step: Step) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.is_large = False
        self._step = step
        self._first_run: tuple[list[torch.Size], Tensor] | None = None
        self._is_running = False
        self._context, self._surroundings = contextvars.copy_context(), Surroundings()

    def run(self) -> dict[str, Any]:
        self.tensors, self._is_running = {}, True
        try:
            with saved_tensors_hooks(self._pack, self._unpack):
                result = self._step()
        finally:
            self._is_running = False
        self._require_same_as_first_run(result["loss"].detach())
        return result

    def _require_same_as_first_run(self, loss: Tensor) -> None:
        shapes = [tensor.shape for tensor in self.tensors.values()]
        if self._first_run is None:
            self._first_run = shapes, loss
            return
        first_shapes, first_loss = self._first_run
        rounding = torch.finfo(loss.dtype).eps ** 0.75
        if shapes != first_shapes or not (
            self._surroundings.is_traced
            or torch.allclose(loss, first_loss, rounding, 0, equal_nan=True)
        ):
            raise GradientError(NOT_REPEATABLE)

    def _pack(self, tensor: Tensor) -> int:
        self.tensors[len(self.tensors)] = tensor.detach()
        return len(self.tensors) - 1

    def _unpack(self, number: int) -> Tensor:
        if self._is_running:
            return self.tensors[number]
        if number not in self.tensors:
            self._context.run(self._run_again)
        return self.tensors.pop(number)

    def _run_again(self) -> None:
        if self.is_large:
            _return_freed_pages()
        with self._surroundings.restored():
            self.run()
