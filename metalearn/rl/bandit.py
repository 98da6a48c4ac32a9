"""A multi-armed bandit."""

from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import require_count
from metalearn.core.task import Task
from metalearn.rl.environments import TensorEnvironments
from metalearn.rl.spaces import Box, Discrete, Spaces
from metalearn.tasks.source import uniform


class Bandit(TensorEnvironments):
    """Each arm pays 1 with a probability of its own, which is uniform in [0, 1], and otherwise 0.

    An episode is one pull, and the observation is always 0.

    Args:
        arms: The number of arms.
    """

    horizon = 1

    def __init__(self, *, arms: int = 5) -> None:
        require_count("arms", arms, minimum=2)
        self.spaces = Spaces(Box((1,)), Discrete(arms))

    def build(self, split: str, keys: Tensor) -> Task:
        chances = torch.from_numpy(uniform(keys, 0, self.spaces.actions.size)).float()
        return Task(None, None, None, None, key=keys, extras={"chances": chances})

    def _step(
        self, extras: Any, observations: Tensor, actions: Tensor, keys: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        luck = torch.from_numpy(uniform(keys, 0, actions.shape[1])).to(observations)
        rewards = (luck < extras["chances"].gather(1, actions)).to(observations.dtype)
        return observations, rewards, torch.ones_like(actions, dtype=torch.bool)
