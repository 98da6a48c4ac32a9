"""Running a user's code in float64 throughout, whatever precision it asks for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from metalearn.core.checkpointing import replayable
from metalearn.core.task import Task
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import Outcome
from metalearn.learner.placement import in_precision

_CASTS = {"float": Tensor.double, "half": Tensor.double, "bfloat16": Tensor.double}
#: These read a tensor's attributes or bits, or need the tensor itself and not a copy.
_AS_THEY_ARE = frozenset({"__get__", "__set__", "view", "grad", "backward", "register_hook"})


def noise_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype).to(tensor.device)


@contextmanager
def on_float64_copies(algorithm: Algorithm, jitter: float = 1e-3) -> Iterator[None]:
    """The same ``Parameter`` objects hold the copies, since a loss may close over them.

    The jitter moves weights that start at exactly 0 off a ReLU's kink.
    """
    generator, objective = torch.Generator().manual_seed(0), algorithm.objective
    dense = [
        t for t in (*algorithm.parameters(), *algorithm.buffers()) if t.layout == torch.strided
    ]
    saved = [(tensor, tensor.data, tensor.grad) for tensor in dense]
    replaced = vars(algorithm).get("objective")

    def promoted_objective(task: Task) -> Outcome:
        with promoting():
            return objective(task)

    try:
        for tensor, data, _ in saved:
            tensor.grad = None
            is_frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
            precise = in_precision(data, torch.float64)
            tensor.data = precise if is_frozen else precise.clone()
            if tensor.requires_grad:
                tensor.data += jitter * noise_like(tensor, generator)
        vars(algorithm)["objective"] = replaced or promoted_objective
        with torch.enable_grad():
            yield
    finally:
        if replaced is None:
            vars(algorithm).pop("objective", None)
        for tensor, data, gradient in saved:
            tensor.grad = None
            tensor.data = data
            tensor.grad = gradient


@contextmanager
def promoting() -> Iterator[None]:
    """Make casts to a lower precision give float64, and convert any other tensor on use."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with replayable(_Promote):
            yield
    finally:
        torch.set_default_dtype(default)


class _Promote(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _AS_THEY_ARE:
            return func(*args, **kwargs)
        # The target of an operation in place must stay the same tensor.
        kept = int(name == "__setitem__" or (name.endswith("_") and not name.endswith("__")))
        args = *args[:kept], *map(_promoted, args[kept:])
        kwargs = {key: value if key == "out" else _promoted(value) for key, value in kwargs.items()}
        return _CASTS.get(name, func)(*args, **kwargs)


def _promoted(value: Any) -> Any:
    if isinstance(value, Tensor):
        return in_precision(value, torch.float64)
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    return type(value)(map(_promoted, value)) if type(value) in (list, tuple) else value
