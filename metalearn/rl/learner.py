"""What the policy-gradient methods and RL² have in common."""

from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor
from torch.optim import Optimizer

from metalearn.core.task import Task, Tasks
from metalearn.core.trees import Weights
from metalearn.execution.meta_gradient import MetaGradient
from metalearn.learner.algorithm import Algorithm
from metalearn.rl.advantages import AdvantageSettings
from metalearn.rl.collecting import rollouts_of
from metalearn.rl.distributions import Distribution
from metalearn.rl.rollouts import Rollouts

#: A policy network with its weights.
Network: TypeAlias = Callable[[Tensor], Any]

_LOSSES = "loss", "objective", "support_loss", "support_objective"
UNSUPPORTED = dict.fromkeys(_LOSSES, "it maximises the return")
UNSUPPORTED["norm"] = "a policy has no batch norm"


class RolloutLearner(Algorithm, AdvantageSettings):
    """Takes ``epochs`` optimizer steps on each batch of rollouts, and reports how far it moved."""

    epochs = 1
    policy_on: Callable[[Rollouts, Weights], Distribution]

    def take_outer_step(
        self, tasks: Tasks, meta_gradient: MetaGradient, optimizer: Optimizer, **options: object
    ) -> dict[str, Tensor]:
        for _ in range(self.epochs):
            metrics = super().take_outer_step(tasks, meta_gradient, optimizer, **options)
        return metrics | meta_gradient.mean_over_tasks(self._kl_before_adaptation, tasks)

    def _kl_before_adaptation(self, task: Task) -> dict[str, Tensor]:
        """How far the policy has moved from the one that played the task's first rollouts."""
        first = rollouts_of(task)[0]
        return {"kl": first.kl(self.policy_on(first, dict(self.model.named_parameters())))}
