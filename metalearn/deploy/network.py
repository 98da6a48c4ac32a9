"""The module that a predictor runs and exports."""

from typing import Any

import torch
from torch import Tensor

from metalearn.core.trees import map_tensors
from metalearn.deploy.ridge_head import RidgeHead
from metalearn.learner.losses import scores_in
from metalearn.nn.module import call_model
from metalearn.tasks import InputFormat


class Network(torch.nn.Module):
    """From raw inputs to probabilities, or to values in the user's units."""

    def __init__(self, inputs: InputFormat, model: torch.nn.Module, stored: dict[str, Any]) -> None:
        super().__init__()
        self.inputs, self.model = inputs, model
        self._has_classes = stored["classes"] is not None
        self._temperature = stored.get("temperature", 1.0)
        ridge = stored.get("ridge_head") or {}
        self.ridge_head = RidgeHead(**ridge.get("state", {}))
        self._head_layer, self._ridge_head_answers = ridge.get("layer"), ridge.get("answers", False)

    def forward(self, x: Any) -> Tensor:
        if self._ridge_head_answers:
            return self._probabilities(*self._run_with_features(x))
        outputs = self._run(x)
        if self._has_classes:
            return self._probabilities(outputs)
        is_float = isinstance(x, Tensor) and x.is_floating_point()
        return self.inputs.decode(outputs.to(x.dtype) if is_float else outputs)

    def with_novelty(self, x: Any) -> tuple[Tensor, Tensor]:
        outputs, features = self._run_with_features(x)
        return self._probabilities(outputs, features), self.ridge_head.novelty(features)

    def _probabilities(self, outputs: Tensor, features: Tensor | None = None) -> Tensor:
        scores = self.ridge_head(features) if self._ridge_head_answers else outputs
        return (scores / self._temperature).softmax(1)

    def _run(self, x: Any) -> Tensor:
        dtype = next(p.dtype for p in self.model.parameters() if p.is_floating_point())
        prepared = map_tensors(
            lambda t: t.to(dtype) if t.is_floating_point() else t, self.inputs.encode(x)
        )
        return scores_in(call_model(self.model, prepared))

    def _run_with_features(self, x: Any) -> tuple[Tensor, Tensor]:
        seen: list[Tensor] = []
        layer = self.model.get_submodule(str(self._head_layer))
        with layer.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0])):
            return self._run(x), seen[0]
