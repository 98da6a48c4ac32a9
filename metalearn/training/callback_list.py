"""A run's callbacks, and their state in its checkpoints."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing
from metalearn.training.callback import Callback

log = logging.getLogger(__name__)

_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)


class CallbackList:
    """Each callback's state is stored under its class's name, with a number from the second on."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self._named: dict[str, Callback] = {}
        counts: Counter[str] = Counter()
        for callback in callbacks:
            name = type(callback).__name__
            if not type(callback).__module__.startswith("metalearn."):
                name = f"user.{name}"
            counts[name] += 1
            self._named[name if counts[name] == 1 else f"{name} {counts[name]}"] = callback

    def __iter__(self) -> Iterator[Callback]:
        return iter(self._named.values())

    def state_dict(self) -> dict[str, Any]:
        states = {name: callback.state_dict() for name, callback in self._named.items()}
        for name, state in states.items():
            _require_plain(state, type(self._named[name]).__name__)
        return {name: state for name, state in states.items() if state}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name, callback in self._named.items():
            if name in states:
                callback.load_state_dict(states[name])
        unused = [n.removeprefix("user.") for n in states if n not in self._named and "." in n]
        if unused:
            log.warning(
                "Warning: the run saved the state of %s, which is no longer among its callbacks. "
                "Later checkpoints will not have it.",
                listing(unused),
            )


def _require_plain(value: Any, owner: str) -> None:
    """Anything else would make the whole checkpoint unreadable without running code."""
    if isinstance(value, dict) or type(value) in (list, tuple, torch.Size):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _require_plain(item, owner)
    elif type(value) not in _PLAIN and not isinstance(value, Tensor):
        raise InputError(
            f"{owner}.state_dict returned a {type(value).__name__}, which a checkpoint cannot "
            "hold. Return tensors, Python numbers and strings, in dicts and lists."
        )
