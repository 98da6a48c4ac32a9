"""Proto-MAML (Triantafillou and others, 2020; arXiv:1903.03096)."""

from typing import Any

import torch

from metalearn.core.weights import Weights
from metalearn.learner.gradient_based import Descent
from metalearn.learner.heads import Head, Scale, class_count, prototype_head


class ProtoMAML(Descent):
    """MAML whose head starts as ProtoNet's, with a row for each of the task's classes.

    The meta-gradient flows through the prototypes. With no inner steps it is ProtoNet.

    Args:
        scale, learn_scale: A factor on the distances. The paper has none.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        scale: float = 1.0,
        learn_scale: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self._head = Head.of(model, "ProtoMAML", with_bias=True)
        self.scale = Scale(scale, learn_scale, self._head.layer.weight)

    def adapt(
        self, x: Any, y: Any, *, steps: int | None = None, ways: int | None = None
    ) -> Weights:
        ways = class_count(y, ways, "ProtoMAML")
        zeros = self._head.zeros(ways)
        trunk, blank = self._trunk(zeros), dict(self.model.named_parameters()) | zeros
        with trunk.around(blank, is_first=True):
            features = self._head.features(lambda: self.loss(blank, x, y))
        head = self._head.weights(*prototype_head(features, y, ways, self.scale()))
        # Behind a frozen body the prototypes have no graph, and must adapt all the same.
        start = {
            name: value.requires_grad_() if value.is_leaf else value for name, value in head.items()
        }
        return self._descend(x, y, steps, start=start, trunk=trunk)
