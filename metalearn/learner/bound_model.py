"""The model as an objective sees it: every layer, method and parameter has the fast weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from metalearn.core.errors import GradientError
from metalearn.core.trees import tensors_in
from metalearn.learner.normalization import run_with_weights, uses_batch_statistics
from metalearn.nn.checkpointing import replayable
from metalearn.nn.head import Head
from metalearn.nn.module import call_model
from metalearn.nn.wrappers import Wrapper, unwrapped


class BoundLayer:
    """Stands in for a submodule, and puts the fast weights in place for each use of it.

    They are not left in place between uses, because a loss that closes over the model itself must
    go on reading the start weights.
    """

    def __init__(self, root: "BoundModel", module: Any) -> None:
        self._root, self._module = root, module

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For ``isinstance(layer, torch.nn.Linear)``."""
        return type(self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._root._run_part(self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_root", "_module"):
            raise AttributeError(name)
        found = self._root._run_part(_read_attribute, self._module, name)
        if callable(found) and not isinstance(found, torch.nn.Module | type):
            return partial(self._call_method, found)
        return self._bound(found)

    def __getitem__(self, key: Any) -> Any:
        return self._call_method(self._module.__getitem__, key)

    def __iter__(self) -> Iterator[Any]:
        return self._call_method(iter, self._module)

    def __len__(self) -> int:
        return len(self._module)

    def __bool__(self) -> bool:
        return bool(self._module)

    def _call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            # A generator such as parameters() must run while the weights are in place.
            return iter(list(result)) if isinstance(result, Iterator) else result

        return self._bound(self._root._run_part(call, *args, **kwargs))

    def _bound(self, value: Any) -> Any:
        """The same value, with a stand-in for each module in it."""
        if isinstance(value, torch.nn.Module):
            return BoundLayer(self._root, value)
        if isinstance(value, Iterator):
            return map(self._bound, value)
        if type(value) in (list, tuple, type({}.values()), type({}.items())):
            return (tuple if type(value) is tuple else list)(map(self._bound, value))
        return value


class BoundModel(BoundLayer):
    """A model tied to one set of weights, for the length of one call of an objective.

    Attributes:
        weights: The current weights by name, for a penalty on them.
        prediction: What the model last returned for the input ``x``.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        norm: str,
        weights: Mapping[str, Tensor],
        x: Any,
        head: Head | None,
    ) -> None:
        super().__init__(self, unwrapped(model))
        self.weights = weights
        self.prediction: Any = None
        self._model, self._norm, self._x, self._head = model, norm, x, head
        self._contexts = ExitStack()

    def __enter__(self) -> "BoundModel":
        # So that a checkpoint in the objective itself is recomputed with the same random numbers.
        self._contexts.enter_context(replayable(nullcontext))
        return self

    def __exit__(self, *error: Any) -> None:
        self._contexts.__exit__(*error)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        head = self._head
        with head.confirming(self._model) if head and not head.is_confirmed else nullcontext():
            output = self._run(partial(call_model, self._model), args, kwargs)
        if args and args[0] is self._x:
            self.prediction = output
        return output

    def __getattr__(self, name: str) -> Any:
        if name == "start_weights":
            # Without the watcher, since reading the parameters through this name is deliberate.
            with torch._C.DisableTorchFunction():
                return {n: p.view_as(p) for n, p in self._model.named_parameters()}
        return super().__getattr__(name)

    def _run_part(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a layer or a method of the model, with the weights in place."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with self._model.applied() if isinstance(self._model, Wrapper) else nullcontext():
                return function(*args, **kwargs)

        return self._run(call, args, kwargs, is_whole_model=False)

    def _run(
        self, function: Callable[..., Any], args: Any, kwargs: Any, *, is_whole_model: bool = True
    ) -> Any:
        tracked = [t for t in tensors_in((args, kwargs)) if t.requires_grad]
        if not is_whole_model:  # a layer's input may be the output of the layer before it
            tracked = [tensor for tensor in tracked if tensor.is_leaf]
        if tracked and uses_batch_statistics(self._model, self._norm, self.weights):
            for tensor in tracked:
                self._contexts.enter_context(tensor.register_hook(_refuse_input_gradient))
        call = partial(function, *args, **kwargs)
        return run_with_weights(self._model, self._norm, self.weights, call)


def _read_attribute(module: torch.nn.Module, name: str) -> Any:
    # Weight norm, spectral norm and torch's pruning compute their weight in a hook.
    for hook in module._forward_pre_hooks.values():
        if name in (getattr(hook, "name", None), getattr(hook, "_tensor_name", None)):
            hook(module, ())
    return getattr(module, name)


def _refuse_input_gradient(gradient: Tensor) -> NoReturn:
    raise GradientError(
        "The objective differentiates the model by its input, but batch statistics couple the "
        "points, so the result is not each point's own derivative. Use a layer norm, no norm, or "
        "norm='frozen'."
    )
