"""The base of the sources whose tasks are environments."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from metalearn.core.introspection import repr_of
from metalearn.core.task import Task
from metalearn.rl.rollouts import Episodes
from metalearn.rl.spaces import Spaces
from metalearn.tasks.source import InteractiveSource

#: From observations of shape (tasks, n, size) to actions and their distributions' parameters.
Act: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]
#: ``run(act, count, keys)`` plays ``count`` episodes of each task. The keys seed the environments.
Run: TypeAlias = Callable[[Act, int, Tensor], Episodes]


class Environments(InteractiveSource):
    """A family of environments. A task has only its key and its ``extras``, until it is played.

    Attributes:
        spaces: The observations and actions, which all tasks share.
        horizon: The usual limit on the steps of an episode.
    """

    spaces: Spaces
    horizon: int

    @abstractmethod
    def _opened(self, tasks: Task) -> AbstractContextManager[Run]:
        """Make the environments of a batch of tasks, for the length of a block."""

    def _observation_range(self) -> tuple[Tensor, Tensor] | None:
        """The usual low and high values of an observation, if a policy should rescale it."""
        return None

    def __repr__(self) -> str:
        return repr_of(self, **self.model_arguments(), horizon=self.horizon)

    def model_arguments(self) -> dict[str, Any]:
        sizes = {"in_shape": self.spaces.observations.size, "outputs": self.spaces.actions.size}
        return sizes | {"discrete": self.spaces.is_discrete}


class TensorEnvironments(Environments):
    """Steps all the episodes of all the tasks at once. Every episode starts at zeros."""

    @abstractmethod
    def _step(
        self, extras: Any, observations: Tensor, actions: Tensor, keys: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the next observations, the rewards, and whether each episode has terminated."""

    @contextmanager
    def _opened(self, tasks: Task) -> Iterator[Run]:
        yield partial(self._run, tasks)

    def _run(self, tasks: Task, act: Act, count: int, keys: Tensor) -> Episodes:
        like = next(iter(tasks.extras.values()))
        observations = like.new_zeros(len(keys), count, self.spaces.observations.size)
        is_running, rows = torch.ones_like(observations[..., 0], dtype=torch.bool), list[Any]()
        while len(rows) < self.horizon and is_running.any():
            actions, policy = act(observations)
            taken = self.spaces.actions.from_policy(actions)
            after, rewards, has_ended = self._step(
                tasks.extras, observations, taken, keys + len(rows)
            )
            rows.append((observations, actions, rewards, policy, is_running))
            observations = after.where(is_running.unsqueeze(-1), observations)
            is_running = is_running & ~has_ended
        *columns, mask = (torch.stack(column, 2) for column in zip(*rows, strict=True))
        kept = [c * mask.reshape(*mask.shape, *[1] * (c.ndim - 3)) for c in columns]
        return Episodes._make([*kept, mask.to(like.dtype), observations, is_running])
