"""``BoundModel``: the model with its fast weights, as an objective is given it."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeAlias

from torch import Tensor

from metalearn.core.errors import GradientError
from metalearn.core.modes import Args, attributes_set, without_function_modes
from metalearn.core.trees import Weights, tensors_in
from metalearn.core.wording import setting
from metalearn.learner.normalization import without_support_statistics
from metalearn.nn.batch_norm import batch_norms
from metalearn.nn.binding import bind, weight_hooks
from metalearn.nn.module import call_with
from metalearn.nn.wrappers import WithContext, unwrapped

#: It gets the positional arguments of a call of the model, and the output.
AfterCall: TypeAlias = Callable[[Args, object], None]


class BoundModel:
    """The model that an objective is given. Its layers and parameters have the fast weights.

    It is made inside the block of its ``binding``, whose end removes the hooks that it adds.

    Attributes:
        weights: The current weights by name, for a penalty on them. So batch norm's statistics of
            the support set are left out.
    """

    def __init__(self, binding: bind[Any], bound: Any, norm: str, after_call: AfterCall) -> None:
        self._binding, self._after_call = binding, after_call
        self._network: Any = unwrapped(bound)
        self._by_batch = any(layer.training for layer in batch_norms(bound).values())
        self.weights = without_support_statistics(bound, norm, binding.weights)
        if isinstance(bound, WithContext):
            binding.enter_context(bound.applied())
        for layer in self._network.modules():
            for hook in weight_hooks(layer):  # the objective may read a weight before any call
                with attributes_set((layer, "training", False)):  # for no power iteration
                    hook(layer, ())
            if self._by_batch:  # an input that is not a leaf may be the output of the layer before
                guard = layer.register_forward_pre_hook(lambda _, args: self._guard(args, True))
                binding.enter_context(guard)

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
        self._after_call(args, output)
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
                self._binding.enter_context(tensor.register_hook(_refuse_input_gradient))


def _refuse_input_gradient(gradient: Tensor) -> NoReturn:
    raise GradientError(
        "The objective differentiates the model by its input, but batch statistics couple the "
        "points, so the result is not each point's own derivative. Use a layer norm, no norm, or "
        f"{setting('model.norm', 'frozen')}."
    )
