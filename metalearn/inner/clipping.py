"""Clipping the inner gradients."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch

from metalearn.core.errors import require_number
from metalearn.core.weights import Weights
from metalearn.inner.rules import UpdateRule, by_component, safe_sqrt


@dataclass(frozen=True)
class Clipped:
    """Clips one task's inner gradients before a rule uses them.

    The meta-gradient goes through the clipping.

    Args:
        rule: The rule that takes the clipped gradients.
        norm: Scale all the gradients together down to at most this norm.
        value: Then clamp each entry to at most this size.
    """

    rule: UpdateRule
    _: KW_ONLY
    norm: float | None = None
    value: float | None = None

    def __post_init__(self) -> None:
        for name, bound in (("clip_norm", self.norm), ("clip_value", self.value)):
            if bound is not None:
                require_number(name, bound, positive=True)

    def init(self, weights: Weights) -> Any:
        return self.rule.init(weights)

    def update(self, weights: Weights, gradients: Weights, state: Any, step: int) -> dict[str, Any]:
        if self.norm is not None:
            first, *rest = ((g.conj() * g).sum().real for g in gradients.values())
            share = (self.norm / (safe_sqrt(sum(rest, first)) + 1e-6)).clamp(max=1)
            gradients = {name: share * gradient for name, gradient in gradients.items()}
        if self.value is not None:
            clamp = partial(torch.clamp, min=-self.value, max=self.value)
            gradients = {name: by_component(clamp, g) for name, g in gradients.items()}
        return self.rule.update(weights, gradients, state, step)
