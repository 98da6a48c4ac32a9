"""Meta-Curvature (Park and Oliva, 2019; arXiv:1902.03356)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from metalearn import GradientBased
from metalearn.inner import UpdateRule

Weights: TypeAlias = dict[str, Tensor]


class MetaCurvature(GradientBased):
    """MAML whose gradients pass through learnt matrices, which start as the identity.

    A weight has one for its output axis, one for its input axis and one for its filter. A bias
    has a scale for each element.
    """

    def __init__(self, model: torch.nn.Module, **options: Any) -> None:
        super().__init__(model, **options)
        weights, table = self.adapting_parameters().items(), self.make_weight_table
        self.scales = table({n: torch.ones_like(w) for n, w in weights if w.ndim < 2})
        self.outputs = table({n: _identity(w, len(w)) for n, w in weights if w.ndim > 1})
        self.inputs = table({n: _identity(w, len(w[0])) for n, w in weights if w.ndim > 1})
        self.filters = table({n: _identity(w, w[0, 0].numel()) for n, w in weights if w.ndim > 2})

    def make_update_rule(self) -> UpdateRule:
        return _Preconditioned(super().make_update_rule(), self._precondition)

    def _precondition(self, gradients: Weights) -> Weights:
        scales, outputs, inputs, filters = (
            table.tensors() for table in (self.scales, self.outputs, self.inputs, self.filters)
        )

        def transformed(name: str, gradient: Tensor) -> Tensor:
            if name not in outputs:
                return scales.get(name, 1) * gradient
            if name in filters:
                along_input = inputs[name] @ (gradient.flatten(2) @ filters[name].T)
            else:
                along_input = gradient @ inputs[name].T
            return (outputs[name] @ along_input.flatten(1)).reshape(gradient.shape)

        return {name: transformed(name, gradient) for name, gradient in gradients.items()}


@dataclass(frozen=True)
class _Preconditioned:
    """Transforms the gradients, and hands them to another rule."""

    rule: UpdateRule
    transform: Callable[[Weights], Weights]

    def init(self, weights: Weights) -> object:
        return self.rule.init(weights)

    def update(self, weights: Weights, gradients: Weights, state: Any, step: int) -> dict[str, Any]:
        return self.rule.update(weights, self.transform(gradients), state, step)


def _identity(like: Tensor, size: int) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)
