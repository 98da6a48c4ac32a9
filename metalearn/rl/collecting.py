"""A source whose tasks hold the rollouts of an algorithm's present policy."""

from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from metalearn.core.keys import fold
from metalearn.core.task import Task
from metalearn.core.trees import map_tensors
from metalearn.learner.placement import evaluating, in_precision, placed_task, real_parameter
from metalearn.rl.acting import TaskPolicies
from metalearn.rl.environments import Environments
from metalearn.rl.rollouts import Episodes, Rollouts
from metalearn.tasks.source import InteractiveSource


class CollectedTasks(InteractiveSource):
    """A task's ``support_x`` lists the rollouts for each inner step, and ``query_x`` has the last.

    ``algorithm`` is a ``PolicyGradient``. That class imports this module, so it is not named.
    """

    def __init__(
        self,
        algorithm: Any,
        environments: Environments,
        steps: int | None = None,
        rollouts: int | None = None,
    ) -> None:
        self._algorithm, self._environments = algorithm, environments
        self._steps, self._rollouts = steps, rollouts

    def build(self, split: str, keys: Tensor) -> Task:
        algorithm, environments = self._algorithm, self._environments
        steps, count = algorithm._protocol(is_training=split == "train")
        steps = steps if self._steps is None else self._steps
        tasks: Any = environments.build(split, keys)
        tasks, like = placed_task(algorithm, tasks), real_parameter(algorithm)
        # Each inner loop takes its next step when asked, on the rollouts that were just added.
        supports: list[list[Rollouts]] = [[] for _ in keys]
        with (
            evaluating(algorithm) as algorithm,
            torch.autocast(like.device.type, enabled=False),
            environments._opened(tasks) as run,
        ):
            loops = [
                algorithm.weights_by_step(_reading(support, task), steps=steps)
                for support, task in zip(supports, tasks.unbind(), strict=True)
            ]
            collected = []
            for step, weights in enumerate(zip(*loops, strict=True)):
                for_actions, for_environments = (fold(keys, 2**30 + 2 * step + n) for n in (0, 1))
                act = TaskPolicies(algorithm.model, weights, environments.spaces, for_actions)
                episodes = run(act, self._rollouts or count, for_environments)
                episodes = map_tensors(
                    lambda t: in_precision(t, like.dtype).to(like.device), episodes
                )
                episodes.rewards[act.has_diverged()] = torch.nan
                collected.append(algorithm._with_advantages(episodes))
                for place, support in enumerate(supports):
                    support.append(map_tensors(itemgetter(place), collected[-1]))
        *support, query = _of_one_length(collected, environments.horizon)
        extras = {
            name: value.expand(len(keys)) for name, value in self._algorithm._task_extras().items()
        }
        return replace(
            tasks, support_x=support or None, query_x=query, extras=tasks.extras | extras
        )

    def pictures_of(self, task: Task) -> dict[str, Any]:
        return self._environments.pictures_of(task)


def _reading(support: list[Rollouts], task: Task) -> Task:
    task.support_x = support  # not through the constructor, which refuses an empty list
    return task


def _of_one_length(collected: list[Rollouts], horizon: int) -> list[Rollouts]:
    """Pad to a power of two or to the horizon, so that few shapes need to be traced."""
    longest = max(rollouts.advantages.shape[2] for rollouts in collected)
    length = min(1 << (longest - 1).bit_length(), max(horizon, longest))

    def padded(episodes: Episodes, advantages: Tensor, scale: Tensor) -> Rollouts:
        advantages = torch.nn.functional.pad(advantages, (0, length - advantages.shape[2]))
        return Rollouts(episodes.padded_to(length), advantages, scale)

    return [padded(*rollouts) for rollouts in collected]
