"""The source of tasks that a method learns from: environments together with their rollouts."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.task import Task
from metalearn.core.trees import concatenated
from metalearn.core.wording import worded
from metalearn.learner.placement import evaluating, placed_task, real_parameter
from metalearn.models.policy import BasePolicy
from metalearn.rl.environments import Environments
from metalearn.rl.playing import OpenEnvironments
from metalearn.rl.rollouts import Rollouts
from metalearn.tasks.source import InteractiveSource, TaskSource

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ByStep = TypeVar("ByStep", Tensor, Sequence[Rollouts])


class CollectedTasks(InteractiveSource):
    """A task's ``support_x`` lists the rollouts for each inner step, and ``query_x`` has the last.

    Args:
        steps: The inner steps to play for, in place of the algorithm's own.
        joined: How many of the environment's episodes are joined in each rollout.
    """

    def __init__(self, algorithm: Any, source: TaskSource, steps: int | None, joined: int) -> None:
        if not isinstance(source, Environments):
            choices = worded(
                python="Navigation, Bandit or GymnasiumTasks from ml.rl",
                command="experiment=navigation, bandit or gymnasium",
            )
            raise InputError(
                f"{type(algorithm).__name__} learns from environments, but the tasks are "
                f"{type(source).__name__}. Use {choices}."
            )
        self.algorithm, self.source, self.steps, self.joined = algorithm, source, steps, joined
        self._has_begun = False

    @abstractmethod
    def play(self, view: Any, envs: OpenEnvironments, split: str, count: int) -> list[Rollouts]:
        """Return ``count`` rollouts of each task after 0, 1, ... inner steps.

        ``view`` is the algorithm in eval mode. No graph is kept.
        """

    def build(self, split: str, keys: Tensor) -> Task:
        if split == "train" and not self._has_begun:
            self.begin_training()
        played = [self._played(split, part) for part in keys.split(self.source.max_envs)]
        longest = max(rollouts.advantages.shape[2] for _, sets in played for rollouts in sets)
        # Pad to a power of two or to the horizon, so that few shapes need to be traced.
        horizon = max(self.joined * self.source.horizon, longest)
        length = min(1 << (longest - 1).bit_length(), horizon)
        *support, query = concatenated([[r.padded_to(length) for r in sets] for _, sets in played])
        key, extras = concatenated([(tasks.key, tasks.extras) for tasks, _ in played])
        return Task(support or None, None, query, None, key=key, extras=extras)

    def begin_training(self) -> None:
        """A new learner takes its horizon and its observations' range from its training tasks."""
        policy, measure = self.algorithm.model, self.source.observation_range
        if not self.algorithm.horizon:
            self.algorithm.horizon.fill_(self.source.given_horizon)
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
            count = view.rollouts if split == "train" else view.eval_rollouts or view.rollouts
            return tasks, self.play(view, envs, split, count)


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
