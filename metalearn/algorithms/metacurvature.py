"""Meta-Curvature (Park and Oliva, 2019; arXiv:1902.03356)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from metalearn.core.weights import Weights
from metalearn.inner import UpdateRule
from metalearn.inner.rules import Rate
from metalearn.inner.transforms import Transformed
from metalearn.learner.gradient_based import Descent
from metalearn.learner.weight_tables import ByName


class MetaCurvature(Descent):
    """MAML whose gradients pass through learnt matrices, which start as the identity.

    A weight has one for its output axis, one for its input axis and one for its filter. A bias
    has a scale for each element.
    """

    def __init__(self, model: torch.nn.Module, **options: Any) -> None:
        super().__init__(model, **options)
        weights = self._adapting()
        self.scales = ByName({n: torch.ones_like(w) for n, w in weights.items() if w.ndim < 2})
        self.outputs = ByName({n: _identity(w, len(w)) for n, w in weights.items() if w.ndim > 1})
        self.inputs = ByName({n: _identity(w, len(w[0])) for n, w in weights.items() if w.ndim > 1})
        self.filters = ByName(
            {n: _identity(w, w[0, 0].numel()) for n, w in weights.items() if w.ndim > 2}
        )

    def _rule(self, rates: Mapping[str, Rate]) -> UpdateRule:
        return Transformed(super()._rule(rates), self._curved)

    def _curved(self, gradients: Weights) -> Weights:
        scales, outputs, inputs, filters = (
            table.tensors() for table in (self.scales, self.outputs, self.inputs, self.filters)
        )

        def curved(name: str, gradient: Tensor) -> Tensor:
            if name not in outputs:
                return scales.get(name, 1) * gradient
            if name in filters:
                along_input = inputs[name] @ (gradient.flatten(2) @ filters[name].T)
            else:
                along_input = gradient @ inputs[name].T
            return (outputs[name] @ along_input.flatten(1)).reshape(gradient.shape)

        return {name: curved(name, gradient) for name, gradient in gradients.items()}


def _identity(like: Tensor, size: int) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)
