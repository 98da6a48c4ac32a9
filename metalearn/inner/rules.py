"""Differentiable update rules."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from metalearn.core.weights import Weights


class UpdateRule(Protocol):
    """Two pure functions. The state is tensors, nested in dicts and tuples at will."""

    def init(self, weights: Weights) -> Any:
        """The state before the first step."""

    def update(self, weights: Weights, gradients: Weights, state: Any, step: int) -> dict[str, Any]:
        """Return ``{"weights": ..., "state": ...}``, with a new weight for each gradient."""


@dataclass(frozen=True)
class SGD:
    """Plain gradient descent. A rate that is a tensor can be meta-learned."""

    lr: float | Tensor

    def init(self, weights: Weights) -> None:
        return None

    def update(self, weights: Weights, gradients: Weights, state: Any, step: int) -> dict[str, Any]:
        moved = {name: weights[name] - self.lr * gradient for name, gradient in gradients.items()}
        return {"weights": moved, "state": state}
