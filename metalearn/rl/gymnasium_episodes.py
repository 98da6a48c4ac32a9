"""Stepping Gymnasium environments, and checking what they return."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.keys import fold
from metalearn.rl.playing import OpenEnvironments, Transition
from metalearn.rl.spaces import read_reward

if TYPE_CHECKING:
    from gymnasium import Env


@dataclass
class OpenGymnasium(OpenEnvironments):
    """Each task has one environment, and so one lane."""

    envs: list["Env"]

    def count_lanes(self, episodes: int) -> int:
        return 1

    def reset(self, seen: Tensor, is_due: Tensor, seeds: Tensor, finished: Tensor) -> Tensor:
        observations = []
        for n in np.flatnonzero(is_due.numpy()):
            start = self.envs[n].reset(seed=fold(int(seeds[n]), int(finished[n]) + 1) % 2**32)
            if not (isinstance(start, tuple) and len(start) == 2 and isinstance(start[1], dict)):
                raise InputError("The environment's reset must return (observation, info).")
            observations.append(self.spaces.observations.read(start[0]))
        return self._updated(seen, is_due, observations)

    def step(self, seen: Tensor, actions: Tensor, is_running: Tensor, seeds: Tensor) -> Transition:
        taken = self.spaces.actions.from_policy(actions[:, 0].cpu()).numpy()
        observations, outcomes = [], np.zeros((3, len(self.envs), 1))
        for n in np.flatnonzero(is_running.numpy()):
            result = self.envs[n].step(taken[n].astype(self.envs[n].action_space.dtype))
            if len(result) != 5:
                raise InputError(
                    f"The environment's step returned {len(result)} values. Return (observation, "
                    "reward, terminated, truncated, info), as Gymnasium does."
                )
            observations.append(self.spaces.observations.read(result[0]))
            outcomes[:, n, 0] = read_reward(result[1]), bool(result[2]), any(result[2:4])
        rewards, terminated, is_over = torch.from_numpy(outcomes)
        return self._updated(seen, is_running, observations), rewards, terminated > 0, is_over > 0

    def _updated(self, seen: Tensor, lanes: Tensor, observations: list[np.ndarray]) -> Tensor:
        new = self.spaces.observations.to_policy(torch.from_numpy(np.array(observations)))
        return seen.masked_scatter(lanes.unsqueeze(2), new.double())
