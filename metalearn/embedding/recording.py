"""Finding a model's frozen trunk, by following the data through one forward pass."""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from metalearn.core.modes import InterceptOperators
from metalearn.core.randomness import draws_random_numbers
from metalearn.core.trees import map_tensors, tensors_in
from metalearn.nn.frozen_trunk import FrozenTrunk, Recorded, intercepting_calls

#: An unusual size, by which the tensors that have a row for each example are known.
_EXAMPLES = 5
#: The source of whatever depends on a changing weight, a changing layer or a random number.
_CHANGING = -1


def record_trunk(
    model: torch.nn.Module,
    x: Any,
    run: Callable[[Any], Any],
    changing_weights: Iterable[Tensor],
    changing_layers: Collection[torch.nn.Module],
) -> FrozenTrunk | None:
    """``run(x)`` calls the model. The result is ``None`` if no layer can be skipped."""
    flow = _DataFlow(changing_weights, changing_layers)
    recorded, x = flow.record(map_tensors(lambda t: t[torch.arange(_EXAMPLES) % len(t)], x))
    modules = (((path, module), module) for path, module in model.named_modules() if path)
    with torch.no_grad(), intercepting_calls(modules, flow.call), InterceptOperators(flow.run):
        output = run(x)
    skipped = {path for path, call in flow.calls if call is not None}
    needed = tuple(sorted(flow.sources_of(output) & flow.per_example))
    calls = {path: [call for other, call in flow.calls if other == path] for path in skipped}
    return FrozenTrunk(recorded, dict(sorted(calls.items())), needed) if calls and needed else None


class _DataFlow:
    """Knows for each tensor which recorded tensors it was computed from.

    Attributes:
        calls: The calls so far, apart from those inside one that can be skipped.
        per_example: The numbers of the recorded tensors that have a row for each example.
    """

    def __init__(self, weights: Iterable[Tensor], layers: Collection[torch.nn.Module]) -> None:
        self.calls: list[tuple[str, Recorded | None]] = []
        self.per_example: set[int] = set()
        self._sources, self._layers = WeakTensorKeyDictionary(), layers
        self._recorded = self._changes = 0
        self._mark(list(weights), {_CHANGING})

    def sources_of(self, value: Any) -> set[int]:
        return set().union(*(self._sources.get(tensor, ()) for tensor in tensors_in(value)))

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result, sources = operator(*args, **kwargs), self.sources_of((args, kwargs))
        if draws_random_numbers(operator):
            sources.add(_CHANGING)
        self._changes += _CHANGING in sources
        self._mark(result, sources)
        return result

    def call(self, named: tuple[str, torch.nn.Module], call: partial[Any]) -> Any:
        (path, module), place, changes = named, len(self.calls), self._changes
        self.calls.append((path, None))
        output = call()
        if module in self._layers:
            self._mark(output, self.sources_of(output) | {_CHANGING})
        if _CHANGING in self.sources_of(output):
            self._changes += 1
        if self._changes > changes:
            return output
        recorded, output = self.record(output)
        self.calls[place:] = [(path, recorded)]
        return output

    def record(self, value: Any) -> tuple[Recorded, Any]:
        """Also return a copy, whose tensors count as new sources."""
        first, value = self._recorded, map_tensors(Tensor.clone, value)
        for tensor in tensors_in(value):
            self._mark(tensor, {self._recorded})
            if tensor.shape[:1] == (_EXAMPLES,):
                self.per_example.add(self._recorded)
            self._recorded += 1
        kept = map_tensors(lambda t: (t[:0] if t.shape[:1] == (_EXAMPLES,) else t).clone(), value)
        return Recorded(kept, first), value

    def _mark(self, value: Any, sources: set[int]) -> None:
        for tensor in tensors_in(value):
            self._sources[tensor] = sources
