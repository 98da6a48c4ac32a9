"""Telling apart what a graph takes as inputs and what it has baked in."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

_PLAIN = (type(None), str, bool, int, float, FunctionType)
_DEFAULT = torch.empty(0)
_BOOKKEEPING = vars(torch.nn.Module()).keys() - {"training"}


class ModuleState:
    """A module as it is now.

    Attributes:
        tensors: Its parameters and buffers, then its scheduled numbers: a graph's inputs.
        signature: Differs whenever a graph that was traced earlier may no longer hold.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        unique: dict[int, Tensor] = {}
        self._scheduled: list[tuple[torch.nn.Module, str]] = []
        settings: list[Any] = []
        self._attributes: list[tuple[torch.nn.Module, str, int]] = []
        for owner in module.modules():
            scheduled = getattr(type(owner), "scheduled", ())
            settings += type(owner), *owner._forward_hooks, *owner._forward_pre_hooks
            attributes = vars(owner)
            for name in _setting_names(tuple(attributes)):
                value = attributes[name]
                if name in scheduled and isinstance(value, int | float):
                    self._scheduled.append((owner, name))
                else:
                    self._attributes.append((owner, name, len(settings)))
                    settings.append(value if isinstance(value, _PLAIN) else _summary(value))
            for tensor in (*owner._parameters.values(), *owner._buffers.values()):
                if tensor is not None:
                    unique[id(tensor)] = tensor
        self.tensors = list(unique.values())
        settings += [
            (t.shape, t.layout == torch.strided and t.stride(), t.dtype, t.device, t.requires_grad)
            for t in self.tensors
        ]
        settings += [_autocast(tensor.device.type) for tensor in self.tensors[:1]]
        self.signature: tuple[Hashable, ...] = tuple(settings)
        like = next((t for t in self.tensors if t.is_floating_point()), _DEFAULT)
        dtype = torch.promote_types(like.dtype, torch.float32)
        self.tensors += [
            torch.full((), getattr(owner, name), dtype=dtype, device=like.device)
            for owner, name in self._scheduled
        ]

    def changes_since(self, earlier: "ModuleState") -> list[str]:
        """The attributes that differ, each as ``Class.name``."""
        then = {(owner, name): earlier.signature[at] for owner, name, at in earlier._attributes}
        return [
            f"{type(owner).__name__}.{name}"
            for owner, name, at in self._attributes
            if then.get((owner, name)) != self.signature[at]
        ] or ["a hook or a tensor's shape"]

    @contextmanager
    def scheduled_as_tensors(self) -> Iterator[None]:
        """Put the tensors in the place of the scheduled numbers, for a tracer to follow."""
        tensors = self.tensors[len(self.tensors) - len(self._scheduled) :]
        with ExitStack() as restore:
            for (owner, name), tensor in zip(self._scheduled, tensors, strict=True):
                restore.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, tensor)
            yield


@lru_cache(maxsize=1024)
def _setting_names(attributes: tuple[str, ...]) -> list[str]:
    """Without torch's bookkeeping, and without a recurrent layer's cache of its weights."""
    return sorted(n for n in set(attributes) - _BOOKKEEPING if not n.startswith("_flat_weight"))


def _summary(value: Any, depth: int = 3) -> Hashable:
    if isinstance(value, _PLAIN):
        return value
    if depth and type(value) in (tuple, list):  # first, since this runs at every call
        return tuple([v if isinstance(v, _PLAIN) else _summary(v, depth - 1) for v in value])
    if isinstance(value, Tensor):
        # Hooks such as weight norm's replace their tensor at every call.
        return id(value) if value.is_leaf else None
    if not depth or isinstance(value, torch.nn.Module | type | ModuleType):
        return None
    if isinstance(value, partial):
        value = value.func, value.args, value.keywords
    if isinstance(value, Sequence):
        return tuple(_summary(item, depth - 1) for item in value)
    # Settings may sit in a dict, or in an object such as a model's config.
    settings = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return tuple((name, _summary(item, depth - 1)) for name, item in settings.items())


def _autocast(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
