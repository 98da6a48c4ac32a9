"""Calling a model on what its frozen layers once returned, without running those layers again."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from metalearn.core.trees import map_tensors, tensors_in


class Recorded(NamedTuple):
    """A model's input or a submodule's output, as it was for some examples.

    Attributes:
        value: Its structure. A tensor with a row for each example is kept with no rows.
        first: The number of its first tensor, among those of all recorded values.
    """

    value: Any
    first: int


@dataclass(frozen=True, eq=False)
class FrozenTrunk:
    """The calls of submodules that depend only on the input and on frozen weights.

    Submodules go by name, so the trunk also serves a copy of the model.

    Attributes:
        calls: For a submodule's name, each of its calls in order. ``None`` is one that must run.
        needed: The numbers of the tensors that the rest of the model reads. These are the features.
    """

    input: Recorded
    calls: dict[str, list[Recorded | None]]
    needed: tuple[int, ...]

    def __deepcopy__(self, memo: Any) -> "FrozenTrunk":
        return self

    def features_of(
        self, model: torch.nn.Module, x: Any, run: Callable[[Any], object]
    ) -> tuple[Tensor, ...]:
        """Let ``run(x)`` call the model until all the features are known."""
        found: dict[int, Tensor] = {}

        def keep(recorded: Recorded, value: Any) -> Any:
            for number, tensor in enumerate(tensors_in(value), recorded.first):
                if number in self.needed:
                    found[number] = tensor.clone()
            if len(found) == len(self.needed):
                raise _Finished
            return value

        with suppress(_Finished), self._intercepted(model, lambda r, call: keep(r, call())):
            run(keep(self.input, x))
        return tuple(found[number] for number in self.needed)

    @contextmanager
    def skipped(self, model: torch.nn.Module, features: tuple[Tensor, ...]) -> Iterator[Any]:
        """Yield an input with which the model computes its output from ``features``."""
        known = dict(zip(self.needed, features, strict=True))
        like = next((f for f in features if f.is_floating_point()), features[0])

        def restored(recorded: Recorded, call: object = None) -> Any:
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

        with self._intercepted(model, restored):
            yield restored(self.input)

    @contextmanager
    def _intercepted(
        self, model: torch.nn.Module, handler: Callable[[Recorded, Callable[[], Any]], Any]
    ) -> Iterator[None]:
        coming, is_inside = {path: iter(calls) for path, calls in self.calls.items()}, False

        def intercept(path: str, call: Callable[[], Any]) -> Any:
            nonlocal is_inside
            if is_inside or (recorded := next(coming[path], None)) is None:
                return call()
            is_inside = True
            try:
                return handler(recorded, call)
            finally:
                is_inside = False

        with intercepting_calls(((p, model.get_submodule(p)) for p in self.calls), intercept):
            yield


class Embedded(NamedTuple):
    """Stands in for a batch of inputs. ``call_model`` takes it, and skips the trunk."""

    features: tuple[Tensor, ...]
    trunk: FrozenTrunk


class _Finished(Exception):
    pass


@contextmanager
def intercepting_calls(
    modules: Iterable[tuple[Any, torch.nn.Module]], handler: Callable[[Any, Any], Any]
) -> Iterator[None]:
    """Let ``handler(key, call)`` replace each module's ``forward``. Its hooks still run."""

    def forward(key: Any, own: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(key, partial(own, *args, **kwargs))

    with ExitStack() as restore:
        for key, module in modules:
            if "forward" in vars(module):
                restore.callback(vars(module).update, forward=module.forward)
            else:
                restore.callback(vars(module).pop, "forward")
            vars(module)["forward"] = partial(forward, key, module.forward)
        yield
