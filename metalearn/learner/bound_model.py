"""The model as an objective sees it."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor

from metalearn.core.errors import GradientError
from metalearn.core.trees import tensors_in
from metalearn.learner.normalization import run_model, uses_batch_statistics


class BoundModel(ExitStack):
    """A model tied to one set of weights, for the length of one call of an objective.

    Attributes:
        weights: The current weights, for a penalty on them.
        prediction: What the model last gave for the input ``x``.
    """

    def __init__(
        self, model: torch.nn.Module, norm: str, weights: Mapping[str, Tensor], x: Any
    ) -> None:
        super().__init__()
        self.weights = weights
        self.prediction: Any = None
        self._model, self._norm, self._x = model, norm, x

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tracked = [tensor for tensor in tensors_in((args, kwargs)) if tensor.requires_grad]
        if tracked and uses_batch_statistics(self._model, self._norm, self.weights):
            for tensor in tracked:
                self.enter_context(tensor.register_hook(_refuse_input_gradient))
        output = run_model(self._model, self._norm, self.weights, *args, **kwargs)
        if args and args[0] is self._x:
            self.prediction = output
        return output


def _refuse_input_gradient(gradient: Tensor) -> NoReturn:
    raise GradientError(
        "The objective differentiates the model by its input, but batch statistics couple the "
        "points, so that derivative is not the one of each point. Use a layer norm, no norm, or "
        "norm='frozen'."
    )
