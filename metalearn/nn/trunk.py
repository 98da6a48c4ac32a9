"""``Trunk``: the part of a model that does not adapt, which needs to run only once for an input.

Inside a task, ``Reuse`` keeps its outputs from one inner step to the next. Across tasks, the
package ``embedding`` keeps its features for each example.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from metalearn.core.approximations import collecting
from metalearn.core.checkpointing import innermost_checkpoint
from metalearn.core.devices import random_state_kept
from metalearn.core.modes import (
    NOTHING,
    Args,
    InterceptOperators,
    Kwargs,
    Operator,
    without_dispatch_modes,
)
from metalearn.core.parameters import Modules, modules_in, parameters_in
from metalearn.core.randomness import draws_random_numbers, rewinding
from metalearn.core.scope import SCOPE, Setting, current_scope
from metalearn.core.trees import Batch, Tree, Weights, map_tensors, tensors_in
from metalearn.nn.audit import audit_of
from metalearn.nn.binding import intercepting, watching

#: An unusual batch size, by which the tensors that have a row for each example are known.
_EXAMPLES = 5
#: The source of whatever depends on a changing weight, a changing layer or a random number.
_CHANGING = -1
_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]


class Recorded(NamedTuple):
    """A model's input or a submodule's output, as it was for some examples.

    Attributes:
        value: Its structure. A tensor with a row for each example is kept with no rows.
        first: The number of its first tensor, among those of all recorded values.
    """

    value: object
    first: int


@dataclass(frozen=True, eq=False)
class Trunk:
    """The calls of submodules that depend only on the input and on weights that do not change.

    Submodules go by name, so the trunk also serves a copy of the model.

    Attributes:
        calls: For a submodule's name, each of its calls in order. ``None`` is one that must run.
        needed: The numbers of the tensors that the rest of the model reads. These are the features.
    """

    input: Recorded
    calls: dict[str, list[Recorded | None]]
    needed: tuple[int, ...]

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def layers_of(self, model: torch.nn.Module) -> list[torch.nn.Module]:
        return [model.get_submodule(path) for path in self.calls]

    def features_of(
        self, model: torch.nn.Module, x: Tree, run: Callable[[Tree], object]
    ) -> tuple[Tensor, ...]:
        """Let ``run(x)`` call the model until all the features are known."""
        found: dict[int, Tensor] = {}

        def keep(recorded: Recorded, value: object) -> object:
            for number, tensor in enumerate(tensors_in(value), recorded.first):
                if number in self.needed:
                    found[number] = tensor.clone()
            if len(found) == len(self.needed):
                raise _Finished
            return value

        with suppress(_Finished), self.intercepted(model, lambda r, call: keep(r, call())):
            keep(self.input, x)
            run(x)
        return tuple(found[number] for number in self.needed)

    @contextmanager
    def skipped(self, model: torch.nn.Module, features: tuple[Tensor, ...]) -> Iterator[Batch]:
        """Yield an input with which the model computes its output from ``features``."""
        known = dict(zip(self.needed, features, strict=True))
        like = next((f for f in features if f.is_floating_point()), features[0])

        def restored(recorded: Recorded, call: object = None) -> Batch:
            numbers = count(recorded.first)

            def tensor_for(kept: Tensor) -> Tensor:
                if (number := next(numbers)) in known:
                    return known[number].clone()  # the next layer may work in place
                dtype = like.dtype if kept.is_floating_point() else kept.dtype
                if kept.shape[:1] != (0,):
                    return kept.to(like.device, dtype, copy=True)
                # Only skipped calls get it, so it needs a shape but no values.
                return like.new_zeros((), dtype=dtype).expand(len(like), *kept.shape[1:])

            return map_tensors(tensor_for, recorded.value)

        with self.intercepted(model, restored):
            yield restored(self.input)

    def intercepted(
        self, model: torch.nn.Module, handler: Callable[[Recorded, Callable[[], object]], object]
    ) -> AbstractContextManager[object]:
        """For one pass, let ``handler(recorded, call)`` make each of the trunk's calls."""
        coming, is_inside = {path: iter(calls) for path, calls in self.calls.items()}, False

        def intercept(path: str, layer: torch.nn.Module, call: Callable[[], object]) -> object:
            nonlocal is_inside
            if is_inside or (recorded := next(coming[path], None)) is None:
                return call()
            is_inside = True
            try:
                return handler(recorded, call)
            finally:
                is_inside = False

        return intercepting({model.get_submodule(p): partial(intercept, p) for p in self.calls})


class Embedded(NamedTuple):
    """Stands in for a batch of inputs. An algorithm that is given it skips the trunk."""

    features: tuple[Tensor, ...]
    trunk: Trunk


class _Finished(Exception):
    pass


def find_trunk(
    model: torch.nn.Module,
    x: Tree,
    run: Callable[[Tree], object],
    changing_weights: Iterable[Tensor],
    changing_layers: Collection[torch.nn.Module] = (),
) -> Trunk | None:
    """Follow the data through ``run(x)``, which binds and calls the model.

    It runs on a few examples of ``x``. Without an ``x``, the trunk has no features, and keeps no
    values. The result is ``None`` if no layer can be skipped.
    """
    flow = _DataFlow(changing_weights, has_input=x is not None)
    recorded, x = flow.record(map_tensors(lambda t: t[torch.arange(_EXAMPLES) % len(t)], x))
    layers = {layer: path for path, layer in modules_in(model).items() if path}
    handlers = {m: partial(flow.call, path, m in changing_layers) for m, path in layers.items()}
    with intercepting(handlers), InterceptOperators(flow.run):
        output = run(x)
    skipped = sorted({call.path for call in flow.calls if call.output is not None})
    if not skipped or any(call.has_leaked for call in flow.calls):
        return None
    calls = {path: [call.output for call in flow.calls if call.path == path] for path in skipped}
    return Trunk(recorded, calls, tuple(sorted(flow.sources_of(output) & flow.per_example)))


@dataclass
class _Call:
    """``output`` is set if the call can be skipped. ``operators`` numbers those that it ran.

    It has leaked if a tensor that it made got out another way than its output, as through a hook.
    """

    path: str
    output: Recorded | None = None
    operators: range = range(0)
    has_leaked: bool = False


class _DataFlow:
    """Knows for each tensor which recorded tensors it was computed from.

    Attributes:
        calls: The calls so far, apart from those inside one that can be skipped.
        per_example: The numbers of the recorded tensors that have a row for each example.
    """

    def __init__(self, changing: Iterable[Tensor], *, has_input: bool) -> None:
        self._rows = (_EXAMPLES,) if has_input else None
        self.calls: list[_Call] = []
        self.per_example: set[int] = set()
        self._sources, self._made_at = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()
        self._writes: list[tuple[Tensor, set[int]]] = []
        self._recorded = self._changes = self._operators = 0
        self._has_branched, self._checkpoint = False, innermost_checkpoint()
        self._mark(list(changing), {_CHANGING})

    def sources_of(self, value: object) -> set[int]:
        found: set[int] = set()
        for tensor in tensors_in(value):
            found.update(self._sources.get(tensor, ()))
            found.update(*(new for written, new in self._writes if _is_alias(tensor, written)))
        return found

    def run(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        result, sources = operator(*args, **kwargs), self.sources_of((args, kwargs))
        if draws_random_numbers(operator) or self._has_branched:
            sources.add(_CHANGING)
        # Python code that reads a changing value may take another path in the next pass.
        self._has_branched |= _CHANGING in sources and isinstance(result, bool | int | float)
        self._changes += _CHANGING in sources
        for tensor in tensors_in((args, kwargs)):
            if (made := self._made_at.get(tensor)) is not None:
                for call in self.calls:
                    call.has_leaked |= made in call.operators
        self._mark(result, sources)
        # A write through a view also changes the tensor behind it, and its other views.
        if operator._schema.is_mutable and isinstance(result, Tensor) and result._is_view():
            self._writes.append((result, sources))
        self._made_at.update((tensor, self._operators) for tensor in tensors_in(result))
        self._operators += 1
        return result

    def call(
        self, path: str, is_changing: bool, layer: torch.nn.Module, call: Callable[[], object]
    ) -> object:
        place, changes, first = len(self.calls), self._changes, self._operators
        self.calls.append(_Call(path))
        output = call()
        if is_changing:
            self._mark(output, self.sources_of(output) | {_CHANGING})
        self._changes += _CHANGING in (sources := self.sources_of(output))
        # A checkpointed segment must run again in the backward pass just as it first did.
        if self._changes > changes or innermost_checkpoint() != self._checkpoint:
            return output
        # An output that depends on the examples needs a row for each, which windows do not have.
        has_rows = any(tensor.shape[:1] == self._rows for tensor in tensors_in(output))
        if not _is_only_tensors(output) or (sources & self.per_example and not has_rows):
            return output
        operators = range(first, self._operators)
        recorded, output = self.record(output)
        self.calls[place:] = [_Call(path, recorded, operators)]
        return output

    def record(self, value: Tree) -> tuple[Recorded, Tree]:
        """Also return a copy, whose tensors count as new sources."""
        first, value = self._recorded, map_tensors(Tensor.clone, value)
        for tensor in tensors_in(value):
            self._mark(tensor, {self._recorded})
            if tensor.shape[:1] == self._rows:
                self.per_example.add(self._recorded)
            self._recorded += 1

        def kept(tensor: Tensor) -> Tensor:
            return (tensor[:0] if tensor.shape[:1] == self._rows else tensor).detach().clone()

        return Recorded(self._rows and map_tensors(kept, value), first), value

    def _mark(self, value: object, sources: set[int]) -> None:
        for tensor in tensors_in(value):
            self._sources[tensor] = sources


def _is_only_tensors(output: object) -> bool:
    parts = list(output.values()) if isinstance(output, Mapping) else output
    if isinstance(parts, tuple | list):
        return all(map(_is_only_tensors, parts))
    return output is None or isinstance(output, Tensor | int | float | str)


class Reuse:
    """Keeps the trunk's outputs from a first pass, for later passes on the same input.

    The first pass decides which parameters are fixed: those that it takes from the model itself,
    apart from the trainable ones among ``adapting``.
    """

    def __init__(self, model: torch.nn.Module, adapting: Collection[str] = ()) -> None:
        self._model, self._adapting = model, adapting
        self._fixed, self._changing_layers = Weights(), Modules()
        self._trunk: Trunk | None = None
        self._outputs: dict[int, object] = {}
        self._has_run = False

    def first_pass(
        self, weights: Mapping[str, Tensor], run: Callable[[], object]
    ) -> AbstractContextManager[object]:
        """Enclose the first pass. The audit calls ``run`` to make one more like it."""
        if self._has_run:  # it is being recomputed, and must again run every layer
            return NOTHING
        modules, self._has_run = modules_in(self._model), True
        own = parameters_in(modules)
        weights = {**own, **weights}
        may_adapt = {name for name, p in own.items() if name in self._adapting and p.requires_grad}
        self._fixed = {n: p for n, p in own.items() if weights[n] is p and n not in may_adapt}
        if not self._fixed:
            return NOTHING
        changing = {name: w for name, w in weights.items() if name not in self._fixed}
        owners = (name.rpartition(".")[0] for name in changing)
        self._changing_layers = {n: modules[n] for n in owners if not modules[n]._modules}
        calls = audit_of(modules).calls(tuple(changing), *(m.training for m in modules.values()))
        if calls.is_due():
            calls.finding = self._costly_trunk(run, changing.values())
        calls.count += 1
        self._trunk = calls.finding
        return NOTHING if self._trunk is None else self._reusing(self._trunk, is_first=True)

    def later_pass(self, weights: Mapping[str, Tensor]) -> AbstractContextManager[object]:
        if self._trunk is None or any(weights.get(n, p) is not p for n, p in self._fixed.items()):
            return NOTHING
        return self._reusing(self._trunk, is_first=False)

    def _costly_trunk(self, run: Callable[[], object], changing: Iterable[Tensor]) -> Trunk | None:
        """The calls of layers with parameters that can be skipped."""
        # The extra pass must not show in a trace, a recomputed step, a gradient check or a buffer.
        with (
            without_dispatch_modes(),
            torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t),
            collecting(),
            Setting(SCOPE, current_scope()._replace(writes=None, carried=None)),
            random_state_kept(),
            rewinding(),
        ):
            trunk = find_trunk(self._model, None, lambda _: run(), changing)
        calls = {} if trunk is None else trunk.calls
        costly = {n: calls[n] for n in calls if parameters_in(self._model.get_submodule(n))}
        return replace(trunk, calls=costly) if trunk and costly else None

    @contextmanager
    def _reusing(self, trunk: Trunk, *, is_first: bool) -> Iterator[None]:
        """Stop at the first changing layer, since this task may branch unlike the audited one."""
        changed: list[str] = []

        def reuse(recorded: Recorded, call: Callable[[], object]) -> object:
            # It hands out and keeps copies, since the next layer may work in place.
            if not changed and recorded.first in self._outputs:
                return map_tensors(Tensor.clone, self._outputs[recorded.first])
            output = call()
            if not changed and is_first:
                self._outputs[recorded.first] = map_tensors(Tensor.clone, output)
            return output

        ends = watching(self._changing_layers, lambda path, _: changed.append(path))
        with ends, trunk.intercepted(self._model, reuse):
            yield
