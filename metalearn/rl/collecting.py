"""The source of tasks that a method learns from: environments together with their rollouts."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.task import Task
from metalearn.core.trees import concatenated
from metalearn.core.wording import worded
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import evaluating, placed_task, real_parameter
from metalearn.models.policy import BasePolicy
from metalearn.rl.environments import Environments
from metalearn.rl.playing import OpenEnvironments
from metalearn.rl.rollouts import Rollouts
from metalearn.tasks.source import InteractiveSource, TaskSource

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: ``play(algorithm, environments, tasks, split)`` returns the rollouts after 0, 1, ... inner steps.
Play: TypeAlias = Callable[[Any, OpenEnvironments, Task, str], list[Rollouts]]
ByStep = TypeVar("ByStep", Tensor, Sequence[Rollouts])


class CollectedTasks(InteractiveSource):
    """A task's ``support_x`` lists the rollouts for each inner step, and ``query_x`` has the last.

    Args:
        play: It gets the algorithm in eval mode, and runs without a graph.
        joined: How many of the environment's episodes are joined in each rollout.
    """

    def __init__(
        self, algorithm: Algorithm, source: TaskSource, play: Play, joined: int = 1
    ) -> None:
        if not isinstance(source, Environments):
            choices = worded(
                python="Navigation, Bandit or GymnasiumTasks from ml.rl",
                command="experiment=navigation, bandit or gymnasium",
            )
            raise InputError(
                f"{type(algorithm).__name__} learns from environments, but the tasks are "
                f"{type(source).__name__}. Use {choices}."
            )
        self.algorithm, self.source, self._play = algorithm, source, play
        self._horizon, self._has_begun = joined * source.horizon, False

    def build(self, split: str, keys: Tensor) -> Task:
        if split == "train" and not self._has_begun:
            self.begin_training()
        played = [self._played(split, part) for part in keys.split(self.source.max_envs)]
        longest = max(rollouts.advantages.shape[2] for _, sets in played for rollouts in sets)
        # Pad to a power of two or to the horizon, so that few shapes need to be traced.
        length = min(1 << (longest - 1).bit_length(), max(self._horizon, longest))
        *support, query = concatenated([[r.padded_to(length) for r in sets] for _, sets in played])
        key, extras = concatenated([(tasks.key, tasks.extras) for tasks, _ in played])
        return Task(support or None, None, query, None, key=key, extras=extras)

    def begin_training(self) -> None:
        """A new learner takes its horizon and its observations' range from its training tasks."""
        policy, measure = self.algorithm.model, self.source.observation_range
        if not (horizon := self.algorithm.get_buffer("horizon")):
            horizon.fill_(self.source.given_horizon)
        if isinstance(policy, BasePolicy) and not policy.is_scaled and (bounds := measure()):
            policy.scale_observations(*bounds)
        self._has_begun = True

    def pictures_of(self, task: Task) -> dict[str, "Figure"]:
        return self.source.pictures_of(task)

    def _played(self, split: str, keys: Tensor) -> tuple[Task, list[Rollouts]]:
        tasks = placed_task(self.algorithm, self.source.build(split, keys))
        with (
            evaluating(self.algorithm) as view,
            torch.autocast(real_parameter(view).device.type, enabled=False),
            self.source.opened(tasks) as envs,
        ):
            return tasks, self._play(view, envs, tasks, split)


def rollouts_of(task: Task) -> list[Rollouts]:
    if not isinstance(task.query_x, Rollouts):
        raise InputError(
            "This task has no rollouts. Draw it from algorithm.bind_tasks(environments), which "
            "plays the episodes."
        )
    return [*(task.support_x or ()), task.query_x]


def up_to(steps: int | None, by_step: ByStep) -> ByStep:
    """The entries for 0, 1, ... ``steps`` inner steps, or all of them for ``None``."""
    if steps is not None and steps >= len(by_step):
        raise InputError(
            f"This task was played for {len(by_step) - 1} inner steps, not {steps}. Collect its "
            f"episodes with bind_tasks(source, steps={steps})."
        )
    return by_step if steps is None else by_step[: steps + 1]
