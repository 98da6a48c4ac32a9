"""Telling apart what a graph takes as inputs and what it has baked in."""

import logging
from collections.abc import Hashable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from metalearn.core.errors import listing
from metalearn.core.modes import attributes_set
from metalearn.core.parameters import modules_in
from metalearn.core.reach import Reach, scheduled_numbers

log = logging.getLogger(__name__)

_CHANGES_IN_A_ROW = 3


class Settings:
    """The plain values that a module's code can reach, which a trace bakes into its graph.

    Each call only compares them. They are searched for again when one has changed.

    Attributes:
        values: Each of them, under a label.
        tensors: Those that it reaches, apart from its own parameters and buffers.
        always_changing: While some change at every call, a phrase that names them.
    """

    def __init__(self, *, is_quiet: bool = False) -> None:
        self.tensors: list[Tensor] = []
        self.values: tuple[tuple[str, Hashable], ...] = ()
        self.scheduled: list[tuple[torch.nn.Module, str]] = []
        self.always_changing: str | None = None
        self._modules: list[torch.nn.Module] = []
        self._reach = Reach()
        self._changes, self._seen, self._has_warned = 0, set[int](), is_quiet

    def update(self, modules: list[torch.nn.Module]) -> None:
        before = self.values
        if modules != self._modules or not self._reach.is_unchanged():
            self._modules, self._reach = modules, Reach(modules)
            self.values = (("", tuple(map(type, modules))), *self._reach.settings())
            self.tensors = [each for each in self._reach.found.values() if isinstance(each, Tensor)]
            self.scheduled = [(each, name) for each in modules for name in scheduled_numbers(each)]
        if before is self.values or before in ((), self.values):
            self._changes, self.always_changing = 0, None
            return
        # Switching between a few settings is fine, since each keeps its graph.
        digest = hash(self.values)
        self._changes = 0 if digest in self._seen else self._changes + 1
        self._seen.add(digest)
        self.always_changing = None
        if self._changes >= _CHANGES_IN_A_ROW:
            changed = dict.fromkeys(label for label, _ in set(self.values) - set(before))
            self.always_changing = f"{listing(sorted(changed), 3)} changes at every call"
            self._warn()

    def _warn(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "Warning: %s, so no traced graph can be reused, and 'auto' uses the slower loop. "
                "Keep a number in a tensor or list it in the class's `scheduled`, and report "
                "diagnostics through Outcome.metrics.",
                self.always_changing,
            )


class ModuleState:
    """A module as it is now.

    Attributes:
        tensors: Its parameters and buffers, then its scheduled numbers: a graph's inputs.
        signature: Differs whenever a graph that was traced earlier may no longer hold.
    """

    def __init__(self, module: torch.nn.Module, settings: Settings) -> None:
        modules = list(modules_in(module).values())
        settings.update(modules)
        unique = {
            id(tensor): tensor
            for owner in modules
            for tensor in (*owner._parameters.values(), *owner._buffers.values())
            if tensor is not None
        }
        self.tensors = list(unique.values())
        forms = [
            (t.shape, t.layout == torch.strided and t.stride(), t.dtype, t.device, t.requires_grad)
            for t in self.tensors
        ]
        like = next((t for t in self.tensors if t.is_floating_point()), torch.empty(0))
        device = like.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        self.signature = settings.values, autocast, *forms
        dtype = torch.promote_types(like.dtype, torch.float32)
        self._scheduled: list[tuple[object, str, Tensor]] = [
            (owner, name, torch.full((), getattr(owner, name), dtype=dtype, device=like.device))
            for owner, name in settings.scheduled
        ]
        self.tensors += [tensor for _, _, tensor in self._scheduled]

    def scheduled_as_tensors(self) -> AbstractContextManager[None]:
        """Put the tensors in the place of the scheduled numbers, for a tracer to follow."""
        return attributes_set(*self._scheduled)
