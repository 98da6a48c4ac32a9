"""Sources whose tasks are environments: their base, and two that are computed with tensors."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from metalearn.core.errors import invalid, require_count
from metalearn.core.introspection import repr_of
from metalearn.core.task import Task
from metalearn.core.trees import map_tensors
from metalearn.rl.playing import OpenEnvironments, Transition
from metalearn.rl.spaces import ActionBox, Box, Discrete, Spaces
from metalearn.tasks.source import InteractiveSource, keys_of, uniform

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MEASURED_TASKS = 16


class Environments(InteractiveSource):
    """A family of environments. A task has only its key and its ``extras``, until it is played.

    Attributes:
        spaces: The observations and actions, which all tasks share.
        horizon: The usual limit on the steps of an episode.
        given_horizon: A limit that the user put on top of the environments' own, or 0.
        max_envs: The most tasks that may be open at once.
    """

    spaces: Spaces
    horizon: int
    _opens_as: type[OpenEnvironments]  # the class that steps them
    given_horizon = 0
    max_envs = sys.maxsize

    def build(self, split: str, keys: Tensor) -> Task:
        return Task(None, None, None, None, key=keys)

    def opened(self, tasks: Task) -> AbstractContextManager[OpenEnvironments]:
        """Make the environments of a batch of tasks, for the length of a block.

        Args:
            tasks: Their keys and extras say which environments to make.
        """
        like = next(iter(tasks.extras.values()))
        limits = like.new_full((len(like), 1), self.horizon)
        return nullcontext(self._opens_as(self.spaces, tasks, limits))

    def observation_range(self) -> tuple[Tensor, Tensor] | None:
        """The usual low and high values of an observation, if a policy should rescale it."""
        return None

    def random_steps(self) -> tuple[Tensor, Tensor]:
        """The observations and the rewards that random actions get in some training tasks."""
        seen, rewards = [], []
        for keys in keys_of("train", range(_MEASURED_TASKS), 0).split(self.max_envs):
            with self.opened(self.build("train", keys)) as envs:
                episodes = envs.play_at_random(1)
            seen += [episodes.observations[episodes.mask > 0], *episodes.final_observations]
            rewards.append(episodes.rewards[episodes.mask > 0])
        return torch.cat(seen), torch.cat(rewards)

    def __repr__(self) -> str:
        return repr_of(self, **self.model_arguments(), horizon=self.horizon)

    def model_arguments(self) -> dict[str, int]:
        sizes = {"in_shape": self.spaces.observations.size, "outputs": self.spaces.actions.size}
        return {**sizes, "discrete": self.spaces.is_discrete}


class _OpenNavigation(OpenEnvironments):
    def step(self, seen: Tensor, actions: Tensor, is_running: Tensor, seeds: Tensor) -> Transition:
        positions = seen + 0.1 * actions.clamp(-1, 1)
        away = positions - self.tasks.extras["goal"].unsqueeze(1)
        has_arrived = away.abs().amax(-1) < 0.01
        return positions, -torch.hypot(*away.unbind(-1)), has_arrived, has_arrived


class Navigation(Environments):
    """A point moves from (0, 0) to a goal that it cannot see, which is uniform in [-0.5, 0.5]^2.

    It observes its position, and moves by up to 0.1 along each axis. The reward is minus the
    distance to the goal. An episode ends when both coordinates are within 0.01 of the goal's.

    Args:
        horizon: The most steps in an episode.
        goal: One goal for all tasks, to adapt a policy to it.
    """

    spaces = Spaces(Box((2,)), ActionBox((2,), (-1.0, -1.0), (1.0, 1.0)))
    _opens_as = _OpenNavigation

    def __init__(self, *, horizon: int = 100, goal: Sequence[float] | None = None) -> None:
        require_count("horizon", horizon)
        self.horizon = horizon
        self._goal = None if goal is None else torch.tensor(goal, dtype=torch.float32)
        if self._goal is not None and (self._goal.shape != (2,) or not self._goal.isfinite().all()):
            raise invalid("goal", goal, "two finite numbers")

    def build(self, split: str, keys: Tensor) -> Task:
        goals = torch.from_numpy(uniform(keys, 0, 2) - 0.5).float()
        goals = goals if self._goal is None else self._goal.expand_as(goals)
        return Task(None, None, None, None, key=keys, extras={"goal": goals})

    def pictures_of(self, task: Task) -> dict[str, "Figure"]:
        from matplotlib.figure import Figure  # slow to import

        steps = [*(task.support_x or ()), task.query_x]
        figure = Figure(figsize=(3.2 * len(steps), 3.5), layout="constrained")
        for step, axes in enumerate(figure.subplots(1, len(steps), squeeze=False)[0]):
            episodes = map_tensors(Tensor.cpu, steps[step].episodes)
            for path, mask in zip(episodes.observations[:8], episodes.mask, strict=False):
                axes.plot(*path[mask > 0].T.numpy(), linewidth=0.7, alpha=0.7)
            axes.plot(*task.extras["goal"].tolist(), "*", color="crimson", markersize=14)
            when = f"after {step} step{'s' * (step > 1)}" if step else "before adaptation"
            title = f"{when}: return {steps[step].mean_return():.1f}"
            axes.set(xlim=(-0.7, 0.7), ylim=(-0.7, 0.7), aspect="equal")
            axes.set_title(title, fontsize="medium")
        return {"paths": figure}


class _OpenBandit(OpenEnvironments):
    def step(self, seen: Tensor, actions: Tensor, is_running: Tensor, seeds: Tensor) -> Transition:
        luck = torch.from_numpy(uniform(seeds, 0, actions.shape[1])).to(seen)
        rewards = (luck < self.tasks.extras["chances"].gather(1, actions)).to(seen)
        return seen, rewards, is_running, is_running


class Bandit(Environments):
    """Each arm pays 1 with a probability of its own, which is uniform in [0, 1], and otherwise 0.

    An episode is one pull, and the observation is always 0.

    Args:
        arms: The number of arms.
    """

    horizon = 1
    _opens_as = _OpenBandit

    def __init__(self, *, arms: int = 5) -> None:
        require_count("arms", arms, minimum=2)
        self.spaces = Spaces(Box((1,)), Discrete(arms))

    def build(self, split: str, keys: Tensor) -> Task:
        chances = torch.from_numpy(uniform(keys, 0, self.spaces.actions.size)).float()
        return Task(None, None, None, None, key=keys, extras={"chances": chances})
