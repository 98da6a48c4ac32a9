"""ProMP (Rothfuss, Lee, Clavera, Asfour and Abbeel, 2019; arXiv:1810.06784)."""

from typing import Any

import torch
from torch import Tensor

from metalearn.core.task import Task, Tasks
from metalearn.core.trees import Weights
from metalearn.rl.policy_gradient import PolicyGradient


class ProMP(PolicyGradient):
    """Takes several optimizer steps on each batch, with PPO's clipped loss after adaptation.

    Its inner loss weighs likelihood ratios, so that the rollouts stay usable as the policy moves. A
    penalty keeps the policy before adaptation near the one that played them. The metric ``"kl"``
    is their divergence after the last step.

    Args:
        epochs: Optimizer steps on each batch of rollouts.
        clip_ratio: The loss stops rewarding a likelihood ratio that is further than this from 1.
        kl_penalty: The weight of the penalty.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        epochs: int = 5,
        clip_ratio: float = 0.3,
        kl_penalty: float = 5e-4,
        estimator: str = "ratio",
        **options: Any,
    ) -> None:
        super().__init__(model, estimator=estimator, **options)
        self.require_arguments("positive count", epochs=epochs)
        self.require_arguments("number", clip_ratio=clip_ratio, kl_penalty=kl_penalty)
        self.epochs, self.clip_ratio, self.kl_penalty = epochs, clip_ratio, kl_penalty

    def outer_loss(self, path: list[Weights], task: Task) -> Tensor:
        query = task.query_x
        ratios = query.log_ratios(self.policy_on(query, path[-1])).exp()
        clipped = ratios.clamp(1 - self.clip_ratio, 1 + self.clip_ratio)
        gain = torch.minimum(ratios * query.advantages, clipped * query.advantages).sum()
        return self.kl_penalty * self._kl_before_adaptation(task)["kl"] - gain

    def take_outer_step(
        self, tasks: Tasks, meta_gradient: Any, optimizer: torch.optim.Optimizer, **options: Any
    ) -> dict[str, Tensor]:
        for _ in range(self.epochs):
            metrics = super().take_outer_step(tasks, meta_gradient, optimizer, **options)
        return metrics | meta_gradient.mean_over_tasks(self._kl_before_adaptation, tasks)
