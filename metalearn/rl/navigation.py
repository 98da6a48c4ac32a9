"""2D navigation, as in the MAML paper."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_count
from metalearn.core.task import Task
from metalearn.rl.environments import TensorEnvironments
from metalearn.rl.spaces import Box, Spaces
from metalearn.tasks.source import uniform


class Navigation(TensorEnvironments):
    """A point moves from (0, 0) to a goal that it cannot see, which is uniform in [-0.5, 0.5]^2.

    It observes its position, and moves by up to 0.1 along each axis. The reward is minus the
    distance to the goal. An episode ends when both coordinates are within 0.01 of the goal's.

    Args:
        horizon: The most steps in an episode.
        goal: One goal for all tasks, to adapt a policy to it.
    """

    spaces = Spaces(Box((2,)), Box((2,), (-1.0, -1.0), (1.0, 1.0)))

    def __init__(self, *, horizon: int = 100, goal: Sequence[float] | None = None) -> None:
        require_count("horizon", horizon)
        self.horizon = horizon
        self._goal = None if goal is None else torch.tensor(goal, dtype=torch.float32)
        if self._goal is not None and (self._goal.shape != (2,) or not self._goal.isfinite().all()):
            raise InputError(f"goal must be two finite numbers, not {goal!r}.", argument="goal")

    def build(self, split: str, keys: Tensor) -> Task:
        goals = torch.from_numpy(uniform(keys, 0, 2) - 0.5).float()
        goals = goals if self._goal is None else self._goal.expand_as(goals)
        return Task(None, None, None, None, key=keys, extras={"goal": goals})

    def _step(
        self, extras: Any, observations: Tensor, actions: Tensor, keys: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        positions = observations + 0.1 * actions
        away = positions - extras["goal"].unsqueeze(1)
        return positions, -torch.hypot(*away.unbind(-1)), away.abs().amax(-1) < 0.01

    def pictures_of(self, task: Task) -> dict[str, Any]:
        from matplotlib.figure import Figure  # slow to import

        steps = [*(task.support_x or ()), task.query_x]
        figure = Figure(figsize=(3.2 * len(steps), 3.5), layout="constrained")
        for step, (axes, rollouts) in enumerate(
            zip(figure.subplots(1, len(steps), squeeze=False)[0], steps, strict=True)
        ):
            episodes = rollouts.episodes
            for path, mask in zip(
                episodes.observations[:8].cpu(), episodes.mask.cpu(), strict=False
            ):
                axes.plot(*path[mask > 0].T.numpy(), linewidth=0.7, alpha=0.7)
            axes.plot(*task.extras["goal"].tolist(), "*", color="crimson", markersize=14)
            when = f"after {step} step{'s' * (step > 1)}" if step else "before adaptation"
            title = f"{when}: return {rollouts.mean_return():.1f}"
            axes.set(xlim=(-0.7, 0.7), ylim=(-0.7, 0.7), aspect="equal")
            axes.set_title(title, fontsize="medium")
        return {"paths": figure}
