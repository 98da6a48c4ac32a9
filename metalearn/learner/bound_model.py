"""What an objective is given: the model with its fast weights, and the task's extras."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor

from metalearn.core.errors import GradientError, InputError
from metalearn.core.modes import attributes_set, without_function_modes
from metalearn.core.task import Task
from metalearn.core.trees import Batch, Weights, tensors_in
from metalearn.core.wording import setting
from metalearn.learner.normalization import uses_batch_statistics, without_support_statistics
from metalearn.nn.batch_norm import batch_norms
from metalearn.nn.binding import bind, weight_hooks
from metalearn.nn.module import call_with
from metalearn.nn.wrappers import WithContext, unwrapped


class BoundModel:
    """The model that an objective is given. Its layers and parameters have the fast weights.

    Attributes:
        weights: The current weights by name, for a penalty on them. So batch norm's statistics of
            the support set are left out.
        prediction: What the model last returned for the input ``x``.
    """

    def __init__(
        self,
        binding: bind[torch.nn.Module],
        bound: torch.nn.Module,
        norm: str,
        x: Batch,
        after_call: Callable[[object, bool], None],
    ) -> None:
        self._binding, self._bound, self._x, self._after_call = binding, bound, x, after_call
        self._network: Any = unwrapped(bound)
        layers = batch_norms(binding.modules)
        self._by_batch = uses_batch_statistics(layers, norm, binding.weights, bound.training)
        self._contexts = ExitStack()
        self.weights = without_support_statistics(binding.module, norm, binding.weights)
        self.prediction: object = None

    def __enter__(self) -> "BoundModel":
        if isinstance(self._bound, WithContext):
            self._contexts.enter_context(self._bound.applied())
        for layer in self._network.modules():
            _refresh_derived_weights(layer)
            if self._by_batch:  # an input that is not a leaf may be the output of the layer before
                hook = layer.register_forward_pre_hook(lambda _, args: self._guard(args, True))
                self._contexts.enter_context(hook)
        return self

    def __exit__(self, *error: object) -> None:
        self._contexts.close()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For ``isinstance(model, MyModel)``."""
        return type(self._network)

    @property
    def start_weights(self) -> Weights:
        """The meta-parameters, as aliases that the audit does not take for a mistake."""
        with without_function_modes():
            return {name: own.view_as(own) for name, own in self._binding.parameters.items()}

    def __call__(self, *args: object, **kwargs: object) -> object:
        self._guard((args, kwargs), False)
        output = call_with(self._network, args, kwargs)
        if is_prediction := bool(args) and args[0] is self._x:
            self.prediction = output
        self._after_call(output, is_prediction)
        return output

    def __getattr__(self, name: str) -> object:
        return getattr(self._network, name)

    def __getitem__(self, key: object) -> object:
        return self._network[key]

    def __iter__(self) -> Iterator[object]:
        return iter(self._network)

    def __len__(self) -> int:
        return len(self._network)

    def __bool__(self) -> bool:
        return True

    def _guard(self, inputs: object, only_leaves: bool) -> None:
        for tensor in tensors_in(inputs) if self._by_batch else ():
            if tensor.requires_grad and (tensor.is_leaf or not only_leaves):
                self._contexts.enter_context(tensor.register_hook(_refuse_input_gradient))


def _refresh_derived_weights(layer: torch.nn.Module) -> None:
    for hook in weight_hooks(layer):
        with attributes_set((layer, "training", False)):  # for no power iteration
            hook(layer, ())


def _refuse_input_gradient(gradient: Tensor) -> NoReturn:
    raise GradientError(
        "The objective differentiates the model by its input, but batch statistics couple the "
        "points, so the result is not each point's own derivative. Use a layer norm, no norm, or "
        f"{setting('model.norm', 'frozen')}."
    )


class MissingExtra(InputError, KeyError):
    """An objective reads ``extras``, and none were given."""

    __str__ = BaseException.__str__  # KeyError's own would put the message in quotes


class _NoExtras(dict[str, object]):
    def __missing__(self, name: str) -> NoReturn:
        raise MissingExtra(
            f"The objective reads extras[{name!r}], but no extras were given. Put them in the "
            "Task, or pass extras= to adapt, loss, score or Predictor.from_run."
        )


def extras_of(task: Task | None) -> object:
    if task is None or (isinstance(task.extras, dict) and not task.extras):
        return _NoExtras()
    return task.extras
