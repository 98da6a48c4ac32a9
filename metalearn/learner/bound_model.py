"""The model as an objective sees it: every layer, method and parameter has the fast weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from metalearn.core.errors import GradientError
from metalearn.core.modes import without_function_modes
from metalearn.core.trees import tensors_in
from metalearn.core.wording import setting
from metalearn.learner.normalization import run_with_weights, uses_batch_statistics
from metalearn.nn.checkpointing import replayable
from metalearn.nn.head import Head
from metalearn.nn.module import call_model
from metalearn.nn.wrappers import Wrapper, unwrapped


class BoundLayer:
    """Stands in for a submodule, and puts the fast weights in place for each use of it.

    They are not left in place between uses, because a loss that closes over the model itself must
    still read the start weights.
    """

    def __init__(self, root: "BoundModel | None", module: Any) -> None:
        self._owner, self._module = root, module

    @property
    def _root(self) -> Any:
        # The model does not refer to itself, since that cycle would keep its graph in memory.
        return self if self._owner is None else self._owner

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For ``isinstance(layer, torch.nn.Linear)``."""
        return type(self._module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._root._run_part(self._module, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("_owner", "_module"):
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
        super().__init__(None, unwrapped(model))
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
        self._refuse_gradient_by(t for t in tensors_in((args, kwargs)) if t.requires_grad)
        call = partial(call_model, self._model, *args, **kwargs)
        with head.confirming(self._model) if head and not head.is_confirmed else nullcontext():
            output = run_with_weights(self._model, self._norm, self.weights, call)
        if args and args[0] is self._x:
            self.prediction = output
        return output

    def __getattr__(self, name: str) -> Any:
        if name == "start_weights":
            # Without the watcher, since reading the parameters through this name is deliberate.
            with without_function_modes():
                return {n: p.view_as(p) for n, p in self._model.named_parameters()}
        return super().__getattr__(name)

    def _run_part(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a layer or a method of the model, with the weights in place."""

        def call() -> Any:
            with self._model._applied() if isinstance(self._model, Wrapper) else nullcontext():
                return function(*args, **kwargs)

        # An input that is not a leaf may be the output of the layer before.
        inputs = tensors_in((args, kwargs))
        self._refuse_gradient_by(t for t in inputs if t.requires_grad and t.is_leaf)
        return run_with_weights(self._model, self._norm, self.weights, call)

    def _refuse_gradient_by(self, inputs: Iterator[Tensor]) -> None:
        for tensor in inputs:
            if uses_batch_statistics(self._model, self._norm, self.weights):
                self._contexts.enter_context(tensor.register_hook(_refuse_input_gradient))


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
        f"{setting('model.norm', 'frozen')}."
    )
