"""Running the part of a model that does not adapt once, and not at every inner step."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from metalearn.core.modes import InterceptOperators
from metalearn.core.randomness import draws_random_numbers
from metalearn.core.trees import map_tensors, tensors_in
from metalearn.nn.checkpointing import on_checkpoint
from metalearn.nn.frozen_trunk import intercepting_calls

#: A submodule, and how often the pass has called it.
Call: TypeAlias = tuple[torch.nn.Module, int]


class Trunk:
    """Reuses the outputs of a model's early layers over passes on the same input.

    The first pass decides which parameters are fixed: those that it takes from the model itself,
    apart from ``adapting``. Later passes skip the submodules that finished before any other weight
    was used.
    """

    def __init__(self, model: torch.nn.Module, adapting: Collection[str] = ()) -> None:
        self._model, self._adapting = model, adapting
        self._fixed: dict[str, Tensor] = {}
        self._parts: list[torch.nn.Module] = []
        self._outputs: dict[Call, Any] | None = None

    @contextmanager
    def around(self, weights: Mapping[str, Tensor], *, is_first: bool) -> Iterator[None]:
        """Enclose one pass. When the first pass is recomputed, it again runs every layer."""
        if is_first and self._outputs is None:
            with self._recording(weights):
                yield
        elif not is_first and self._outputs and self._has_same_fixed_weights(weights):
            with self._calling(self._reuse):
                yield
        else:
            yield

    @contextmanager
    def _recording(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        own = self._model.named_parameters()
        self._fixed = {
            name: p for name, p in own if weights.get(name) is p and name not in self._adapting
        }
        fixed = set(map(id, self._fixed.values()))
        self._parts = list(dict.fromkeys(_fixed_parts(self._model, fixed))) if fixed else []
        self._outputs = {}
        if not self._parts:
            yield
            return
        first = _FirstPass([w for name, w in weights.items() if name not in self._fixed])
        with self._calling(first.call), InterceptOperators(first.run), on_checkpoint(first.give_up):
            yield
        if first.is_reusable:
            self._outputs = first.outputs

    def _has_same_fixed_weights(self, weights: Mapping[str, Tensor]) -> bool:
        return all(weights[name] is own for name, own in self._fixed.items())

    def _reuse(self, call: Call, run: Callable[[], Any]) -> Any:
        kept = self._outputs or {}
        # A copy, since the next layer may work in place.
        return map_tensors(Tensor.clone, kept[call]) if call in kept else run()

    @contextmanager
    def _calling(self, handler: Callable[[Call, Callable[[], Any]], Any]) -> Iterator[None]:
        counts: Counter[torch.nn.Module] = Counter()
        is_inside = False

        def intercept(part: torch.nn.Module, call: Callable[[], Any]) -> Any:
            nonlocal is_inside
            if is_inside:
                return call()
            counts[part] += 1
            is_inside = True
            try:
                return handler((part, counts[part]), call)
            finally:
                is_inside = False

        with intercepting_calls(((part, part) for part in self._parts), intercept):
            yield


class _FirstPass:
    """Keeps the outputs that were finished before a changing weight or a random number was used.

    Attributes:
        is_reusable: False if a tensor left a kept call another way, as through a hook, or if the
            model checkpoints its layers, which must then run again as they first did.
    """

    def __init__(self, changing: list[Tensor]) -> None:
        self.outputs: dict[Call, Any] = {}
        self.is_reusable = True
        self._changing, self._is_early = set(map(id, changing)), True
        self._made: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._hidden: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def give_up(self) -> None:
        self.is_reusable = False

    def run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        used = set(map(id, tensors_in((args, kwargs))))
        self.is_reusable &= not any(number in self._hidden for number in used)
        self._is_early &= not draws_random_numbers(operator) and used.isdisjoint(self._changing)
        if self._is_early:
            self._made.update((id(tensor), tensor) for tensor in tensors_in(result))
        return result

    def call(self, call: Call, run: Callable[[], Any]) -> Any:
        self._made.clear()
        output = run()
        if self._is_early and _is_only_tensors(output):
            shown = set(map(id, tensors_in(output)))
            self._hidden.update(item for item in self._made.items() if item[0] not in shown)
            self.outputs[call] = map_tensors(Tensor.clone, output)
        return output


def _fixed_parts(module: torch.nn.Module, fixed: set[int]) -> Iterator[torch.nn.Module]:
    """The largest submodules that have parameters, all of them fixed."""
    for child in module.children():
        held = set(map(id, child.parameters()))
        is_container = isinstance(child, torch.nn.ModuleList | torch.nn.ModuleDict)
        if held and held <= fixed and not is_container and "forward" not in vars(child):
            yield child
        else:
            yield from _fixed_parts(child, fixed)


def _is_only_tensors(output: Any) -> bool:
    parts = list(output.values()) if isinstance(output, Mapping) else output
    if isinstance(parts, tuple | list):
        return all(map(_is_only_tensors, parts))
    return output is None or isinstance(output, Tensor)
