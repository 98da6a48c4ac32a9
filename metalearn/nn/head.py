"""A model's head: the layer that turns features into outputs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_flag, require_number
from metalearn.core.modes import backward_pass_number
from metalearn.core.parameters import head_candidates, linear_layers
from metalearn.core.stand_ins import at_least_float32
from metalearn.core.targets import Categories, Target, target_of
from metalearn.core.trees import Weights
from metalearn.core.wording import worded
from metalearn.nn.binding import bind, intercepting, recording_inputs, watching
from metalearn.nn.module import call_model


def misjudged_head(model: torch.nn.Module, x: object) -> str | None:
    """The ``Linear`` that runs last on ``x``, if another would be taken for the head."""
    called = [""]
    with watching(linear_layers(model), lambda n, _: called.append(n)), bind(model, {}) as bound:
        call_model(bound, x)
    return called[-1] if called[-1] and called[-1] != head_candidates(model)[0] else None


class Head:
    """The head of one model, as ``Algorithm.find_head`` returns it.

    Attributes:
        path: The layer's name in the model.
        layer: The layer itself.
    """

    # Without a __dict__, so that its reference to the layer does not stop ``bind`` from copying.
    __slots__ = ("_is_declared", "_method", "layer", "path")

    def __init__(self, model: torch.nn.Module, method: str) -> None:
        self._method = method
        if not (candidates := head_candidates(model)):
            other = worded(python="MAML(adapt=...)", command="algorithm=maml algorithm.adapt=...")
            raise InputError(
                f"{method} needs the model's head, but the model has no Linear layer. Set "
                f"model.head_name to the name of its output layer, or name the weights in {other}."
            )
        self.path = candidates[0]
        self.layer: Any = model.get_submodule(self.path)
        self._is_declared = getattr(model, "head_name", None) is not None
        if not set(self.names()) <= dict(model.named_parameters()).keys():
            raise InputError(f"{method} needs a head of its own. Untie {self.path!r}.")

    def require_linear(self, *, with_bias: bool) -> None:
        """Refuse a head whose weights this class cannot make."""
        lacks_bias = with_bias and list(dict(self.layer.named_parameters())) != ["weight", "bias"]
        if lacks_bias or not isinstance(self.layer, torch.nn.Linear):
            raise InputError(
                f"{self._method} sets the head's weights itself. Make {self.path!r} a plain Linear"
                f"{' with bias=True' if with_bias else ''}."
            )

    def confirming(self, model: torch.nn.Module) -> AbstractContextManager[object]:
        """For the audit: refuse a guessed head if another ``Linear`` runs after it."""
        called, during = list[str](), backward_pass_number()

        def watch(path: str, args: object) -> None:
            # A checkpointed segment runs again in the backward pass, after the head.
            if not path or self._is_declared or backward_pass_number() != during:
                called.clear()
            elif path != self.path and self.path in called:
                raise InputError(
                    f"{self.path!r} was taken for the model's head, but {path!r} runs after it. "
                    "Set model.head_name to the name of the output layer."
                )
            called.append(path)

        return watching({"": model, **linear_layers(model)}, watch)

    def target(self, y: Tensor, ways: int | None = None) -> Target:
        """What to fit the head to. Soft labels are fitted as values, even if there are ``ways``."""
        return replace(target_of(y), ways=ways)

    def count_classes(self, y: Tensor, ways: int | None) -> int:
        """The rows that a head needs for these labels: ``ways``, or else the highest plus one."""
        return self._categories(y, ways).count_outputs(y)

    def _categories(self, y: Tensor, ways: int | None) -> Categories:
        if not (isinstance(target := self.target(y, ways), Categories) and target.has_rows(y)):
            raise InputError(
                f"{self._method} makes a head with a row for each class here, so it needs one "
                "integer label for each example and cannot do regression. Use MAML, ANIL or R2D2."
            )
        return target

    def names(self) -> list[str]:
        """The names of the head's parameters in the model."""
        return [name for name, _ in self.layer.named_parameters(prefix=self.path)]

    def weights(self, weight: Tensor, bias: Tensor) -> Weights:
        """A weight matrix and a bias, under the head's names."""
        values = (value.to(self.layer.weight.dtype) for value in (weight, bias))
        return dict(zip(self.names(), values, strict=False))

    def zeros(self, rows: int) -> Weights:
        """A head of zeros with this many outputs."""
        new = self.layer.weight.new_zeros
        return self.weights(new(rows, self.layer.in_features), new(rows))

    def nearest_mean(
        self, features: Tensor, y: Tensor, ways: int, scale: float | Tensor
    ) -> Weights:
        """A head that scores each class by minus the squared distance to its mean features.

        For a class mean c, the weights are 2c and the bias is -|c|^2, both times ``scale``. The
        rest of the distance is the same for all classes. A class without examples gets a finite
        score that is never the highest.
        """
        with torch.autocast(features.device.type, enabled=False):
            return self.weights(*self._categories(y, ways).nearest_mean(features, y, scale))

    def make_scale(self, scale: float, learn_scale: bool) -> torch.nn.Module:
        """A module whose call returns a positive factor for the scores, fixed or learnt."""
        return _Scale(scale, learn_scale, self.layer.weight)

    def replaced_by(self, function: Callable[[Tensor], Tensor]) -> AbstractContextManager[object]:
        """In the algorithm's passes inside the block, ``function(features)`` is the output."""
        return intercepting({self.layer: lambda layer, call: function(call.args[0])})

    def features(self, model_pass: Callable[[], object]) -> Tensor:
        """The head's input during a pass by the algorithm, in float32 or better."""
        with recording_inputs({self.path: self.layer}) as inputs:
            model_pass()
        if len(seen := inputs[self.path]) != 1 or seen[0].ndim != 2:
            raise InputError(
                f"The head {self.path!r} must be called once, on features of shape (examples, "
                f"width), but got {[tuple(features.shape) for features in seen]}. Pool before it."
            )
        return at_least_float32(seen[0])


class _Scale(torch.nn.Module):
    def __init__(self, scale: float, learn_scale: bool, like: Tensor) -> None:
        super().__init__()
        require_number("scale", scale, positive=True)
        require_flag("learn_scale", learn_scale)
        self.start = scale
        self.log_factor = torch.nn.Parameter(like.new_zeros(())) if learn_scale else None

    def forward(self) -> float | Tensor:
        return self.start if self.log_factor is None else self.start * self.log_factor.exp()
