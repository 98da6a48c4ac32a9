"""Telling apart what a graph takes as inputs and what it has baked in."""

import logging
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from metalearn.core.errors import listing
from metalearn.core.modes import attributes_set
from metalearn.core.parameters import modules_in
from metalearn.core.reach import Settings

log = logging.getLogger(__name__)

_CHANGES_IN_A_ROW = 3
_NO_TENSOR = torch.empty(0)


class RetraceWatch:
    """Notices values that change at every call, and so make each traced graph useless.

    Attributes:
        reason: While there are any, a phrase that names them.
    """

    def __init__(self) -> None:
        self.settings = Settings()
        self.reason: str | None = None
        self._changes, self._seen, self._has_warned = 0, set[int](), False

    def update(self, module: torch.nn.Module) -> Settings:
        changed, self.reason = self.settings.update(module), None
        # Switching between a few settings is fine, since each keeps its graph.
        is_new = bool(changed) and (digest := hash(self.settings.values)) not in self._seen
        self._changes = self._changes + 1 if is_new else 0
        if is_new:
            self._seen.add(digest)
        if self._changes >= _CHANGES_IN_A_ROW:
            self.reason = f"{listing(changed, 3)} changes at every call"
        if self.reason and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Warning: %s, so no traced graph can be reused, and 'auto' uses the slower loop. "
                "Keep a number in a tensor or list it in the class's `scheduled`, and report "
                "diagnostics through Outcome.metrics.",
                self.reason,
            )
        return self.settings


class ModuleState:
    """A module as it is now.

    Attributes:
        tensors: Its parameters and buffers, then its scheduled numbers: a graph's inputs.
        signature: Differs whenever a graph that was traced earlier may no longer hold.
    """

    def __init__(self, module: torch.nn.Module, settings: Settings) -> None:
        unique = {
            id(tensor): tensor
            for owner in modules_in(module).values()
            for tensor in (*owner._parameters.values(), *owner._buffers.values())
            if tensor is not None
        }
        self.tensors = list(unique.values())
        forms = [
            (t.shape, t.layout == torch.strided and t.stride(), t.dtype, t.device, t.requires_grad)
            for t in self.tensors
        ]
        like = next((t for t in self.tensors if t.is_floating_point()), _NO_TENSOR)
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
