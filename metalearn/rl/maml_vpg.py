"""MAML with a vanilla policy gradient (Finn, Abbeel and Levine, 2017; arXiv:1703.03400)."""

from typing import Any

import torch
from torch import Tensor

from metalearn.core.task import Tasks
from metalearn.rl.policy_gradient import PolicyGradient


class MAMLVPG(PolicyGradient):
    """Takes one step of an ordinary optimizer along the gradient of the return after adaptation.

    The metric ``"kl"`` is how far that step moved the policy before adaptation.
    """

    def take_outer_step(
        self, tasks: Tasks, meta_gradient: Any, optimizer: torch.optim.Optimizer, **options: Any
    ) -> dict[str, Tensor]:
        metrics = super().take_outer_step(tasks, meta_gradient, optimizer, **options)
        return metrics | meta_gradient.mean_over_tasks(self._kl_before_adaptation, tasks)
