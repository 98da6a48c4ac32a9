"""Running a user's code in float64 throughout, whatever precision it asks for."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from metalearn.core.checkpointing import replayable
from metalearn.core.modes import Args, Kwargs, TorchFunction, attributes_set, name_of
from metalearn.core.parameters import modules_in
from metalearn.core.task import Task
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import total
from metalearn.learner.placement import in_precision
from metalearn.nn.audit import audit_of
from metalearn.nn.binding import altered

_JITTER = 1e-3
_CASTS = {"float": Tensor.double, "half": Tensor.double, "bfloat16": Tensor.double}
#: These read a tensor's attributes or bits, or need the tensor itself and not a copy.
_AS_THEY_ARE = frozenset({"__get__", "__set__", "view", "grad", "backward", "register_hook"})


def noise_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype).to(tensor.device)


@contextmanager
def in_float64(algorithm: Algorithm) -> Iterator[Algorithm]:
    """Yield a copy of the algorithm in float64, whose trainable weights have a little noise.

    The noise moves weights that start at exactly 0 off a ReLU's kink. If the user's code holds a
    parameter itself, as in a closure or a hook, a copy would compute something else. The
    algorithm's own tensors then get the new values, until the block ends.
    """
    generator, held = torch.Generator().manual_seed(0), audit_of(modules_in(algorithm)).held_tensors
    is_held = any(id(p) in held or p._backward_hooks for p in algorithm.parameters())

    def precise(tensor: Tensor) -> Tensor:
        values = in_precision(tensor.detach(), torch.float64)
        return values + _JITTER * noise_like(values, generator) if tensor.requires_grad else values

    with altered(algorithm) as view, torch.inference_mode(False), torch.enable_grad():
        dense = [t for t in (*view.parameters(), *view.buffers()) if t.layout == torch.strided]
        if view is not algorithm and not is_held:
            aliases: dict[int, Any] = {id(tensor): copy.copy(tensor) for tensor in dense}
            for table in (t for part in view.modules() for t in (part._parameters, part._buffers)):
                table.update({name: aliases.get(id(t), t) for name, t in table.items()})
            dense = list(aliases.values())
        with attributes_set(*((tensor, "data", precise(tensor)) for tensor in dense)):
            yield view


def precise_objective(algorithm: Algorithm, task: Task) -> Tensor:
    with replayable(Promote):
        return total(algorithm.objective(task).losses)


class Promote(TorchFunctionMode):
    """Makes casts to a lower precision give float64, and converts any other tensor, old or new.

    Unlike torch's default dtype, a mode affects only its own thread.
    """

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        name, kwargs = name_of(func), kwargs or {}
        if name in _AS_THEY_ARE:
            return func(*args, **kwargs)
        # The target of an operation in place must stay the same tensor.
        kept = int(name == "__setitem__" or (name.endswith("_") and not name.endswith("__")))
        args = *args[:kept], *map(_promoted, args[kept:])
        kwargs = {key: value if key == "out" else _promoted(value) for key, value in kwargs.items()}
        result = _CASTS.get(name, func)(*args, **kwargs)
        if kept or "out" in kwargs or not isinstance(result, Tensor):
            return result
        result = in_precision(result, torch.float64)
        return result.detach().requires_grad_() if kwargs.get("requires_grad") else result


def _promoted(value: object) -> object:
    if isinstance(value, Tensor):
        return in_precision(value, torch.float64)
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_promoted, value))
    return value
