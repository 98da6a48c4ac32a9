"""The one loop in which a policy plays episodes, whatever the environments."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from metalearn.core.keys import fold, random_words
from metalearn.core.task import Task
from metalearn.rl.distributions import Distribution
from metalearn.rl.rollouts import Episodes
from metalearn.rl.spaces import Spaces

#: From observations of shape (tasks, lanes, size) to the policy's inputs and its distributions.
Act: TypeAlias = Callable[[Tensor], tuple[Tensor, Distribution]]
#: Gets each step's actions and rewards, and whether it ended an episode.
Observe: TypeAlias = Callable[[Tensor, Tensor, Tensor], None]
#: The next observations, the rewards, whether each episode has terminated, and whether it is over.
Transition: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor]

#: The noise for this many actions is drawn at once.
_STEPS_AHEAD = 128


@dataclass
class OpenEnvironments(ABC):
    """The environments of a batch of tasks, ready to be played.

    A *lane* is a copy of a task's environment, which plays episodes one after another. Tensors
    start with the axes (tasks, lanes). By default each episode has a lane, and starts at zeros.

    Attributes:
        limits: The most steps of each task's episodes, of shape (tasks, 1). It has the device and
            the type of the observations.
    """

    spaces: Spaces
    tasks: Task
    limits: Tensor

    def count_lanes(self, episodes: int) -> int:
        return episodes

    def reset(self, seen: Tensor, is_due: Tensor, seeds: Tensor, finished: Tensor) -> Tensor:
        """Start the next episode in the lanes that are due. Return all the observations."""
        return seen.masked_fill(is_due.unsqueeze(2), 0)

    @abstractmethod
    def step(self, seen: Tensor, actions: Tensor, is_running: Tensor, seeds: Tensor) -> Transition:
        """Take an action in each running lane. The results for the others are ignored."""

    def play(
        self, act: Act, count: int, number: int, joined: int = 1, observe: Observe = lambda *_: None
    ) -> Episodes:
        """Play ``count`` episodes of each task. Their rewards are NaN where the policy diverged.

        Args:
            number: With the tasks' keys, it decides the actions' noise and the environments' seeds.
            joined: Each of the episodes is a trial that consists of this many.
        """
        keys, lanes = torch.as_tensor(self.tasks.key).cpu(), self.count_lanes(count)
        for_noise, seeds = (fold(keys, 2**30 + 2 * number + n) for n in (0, 1))
        noise, rows = _noise(for_noise, lanes, self.spaces.noise_size), list[tuple[Tensor, ...]]()
        seen = self.limits.new_zeros(len(keys), lanes, self.spaces.observations.size)
        finished = age = torch.zeros_like(seen[..., 0], dtype=torch.long)
        while (is_running := finished < joined * count // lanes).any():
            if (is_due := is_running & (age == 0)).any():
                seen = self.reset(seen, is_due, seeds, finished)
            inputs, policy = act(seen)
            # A diverged policy acts with zeros, so that the environment is not blamed for a NaN.
            actions = policy.sample(next(noise).to(policy.parameters)).nan_to_num(0, 0, 0)
            step_seeds = seeds + len(rows)
            seen, rewards, is_terminal, is_over = self.step(seen, actions, is_running, step_seeds)
            has_ended = is_running & (is_over | (age + 1 == self.limits))
            finished, age = finished + has_ended, (age + 1).masked_fill(has_ended, 0)
            observe(actions, rewards, has_ended)
            by_step = inputs, actions, rewards, policy.parameters
            rows.append((is_running, has_ended, is_terminal, seen, *by_step))
        columns = [torch.stack(column, 2).to(seen.device) for column in zip(*rows, strict=True)]
        episodes = _as_episodes(columns, joined)
        episodes.rewards[~episodes.policy.isfinite().all(-1)] = torch.nan
        return episodes

    def play_at_random(self, count: int) -> Episodes:
        """Play with equally likely or standard normal actions, as an untrained policy does."""
        zeros = self.limits.new_zeros(len(self.limits), self.count_lanes(count), self.spaces.width)
        return self.play(lambda seen: (seen, self.spaces.kind(zeros)), count, -2)


def _as_episodes(columns: list[Tensor], joined: int) -> Episodes:
    """Cut the lanes' steps, of shape (tasks, lanes, time, ...), into a row for each episode."""
    is_taken, has_ended, is_terminal, after, *by_step = columns
    is_last = has_ended & (has_ended.cumsum(2) % joined == 0)
    ends = is_last[is_taken].nonzero().flatten()
    lengths = ends.diff(prepend=ends.new_tensor([-1])).view(len(is_taken), -1, 1)
    mask = torch.arange(int(lengths.max()), device=lengths.device) < lengths
    tables = [
        values.new_zeros(mask.shape + values.shape[3:]).index_put_((mask,), values[is_taken])
        for values in by_step
    ]
    finals = (values[is_last].unflatten(0, mask.shape[:2]) for values in (after, ~is_terminal))
    return Episodes._make([*tables, mask.to(after.dtype), *finals])


def _noise(keys: Tensor, lanes: int, size: int) -> Iterator[Tensor]:
    """Yield uniform numbers for each step's actions. A task's follow from its key alone."""
    block = _STEPS_AHEAD * lanes * size
    for start in itertools.count(0, block):
        words = random_words(keys.numpy()[:, None], np.arange(start, start + block))
        numbers = torch.from_numpy(((words >> 9) + 0.5) / 2**23)  # exact in float32
        yield from numbers.view(len(keys), _STEPS_AHEAD, lanes, size).unbind(1)
