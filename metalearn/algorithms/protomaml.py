"""Proto-MAML (Triantafillou and others, 2020; arXiv:1903.03096)."""

from typing import Any

import torch
from torch import Tensor

from metalearn import GradientBased, InputError, SupportSet, Task


class ProtoMAML(GradientBased):
    """MAML whose head starts as ProtoNet's, with a row for each of the task's classes.

    The meta-gradient flows through the prototypes. With no inner steps it is ProtoNet, so its
    score at inner step 0 is that of prototypes which have seen the support set.

    Args:
        scale: A factor on the distances. The paper has none.
        learn_scale: Meta-learn that factor.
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
        self.find_head().require_linear(with_bias=True)
        self.scale = self.find_head().make_scale(scale, learn_scale)

    def starting_weights(self, support: SupportSet) -> dict[str, Tensor]:
        head = self.find_head()
        ways = head.count_classes(support.y, support.ways)
        blank = super().starting_weights(support) | head.zeros(ways)
        with support.first_pass(blank):
            features = head.features(lambda: self.loss(blank, support.x, support.y))
        prototypes = head.nearest_mean(features, support.y, ways, self.scale())
        # Behind a frozen body the prototypes have no graph, and must adapt all the same.
        return blank | {n: w.requires_grad_() if w.is_leaf else w for n, w in prototypes.items()}

    def loss_at_step(self, support: SupportSet, weights: dict[str, Tensor], step: int) -> Tensor:
        head = self.find_head()
        if head.count_classes(support.y, support.ways) > (known := len(weights[head.names()[0]])):
            raise InputError(
                f"This state's head has prototypes for only {known} classes, and advance cannot "
                "add one. In its first call, give examples of all the classes, or pass ways=."
            )
        return super().loss_at_step(support, weights, step)

    def ablation_weights(self, task: Task) -> dict[str, dict[str, Tensor]]:
        """The prototypes have seen the support set, so only a head of zeros is unadapted."""
        start = self.adapt_to(task, steps=0)
        blank = start | self.find_head().zeros(task.ways or 1)
        return {"no_adaptation": blank, "no_inner_steps": start}
