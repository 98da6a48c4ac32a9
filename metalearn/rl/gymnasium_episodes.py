"""Playing episodes in a Gymnasium vector environment, which has one member for each task."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.keys import fold
from metalearn.rl.environments import Act
from metalearn.rl.rollouts import Episodes
from metalearn.rl.spaces import Spaces


class LeftOpen(gymnasium.Wrapper):
    def close(self) -> None:
        """Whoever made the environment closes it."""


class _Counted(LeftOpen):
    """Seeds each episode by its number, and stands still after the last one."""

    def __init__(self, env: gymnasium.Env, key: int, count: int) -> None:
        super().__init__(env)
        self._key, self._count, self._started = key, count, 0
        self._observation: Any = None
        self._space: Any = env.observation_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._started += 1
        if self._started <= self._count:
            result = self.env.reset(seed=fold(self._key, self._started) % 2**32)
            if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], dict):
                raise InputError("The environment's reset must return (observation, info).")
            self._observation = self._checked(result[0])
        return self._observation, {}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._started > self._count:
            return self._observation, 0.0, False, False, {}
        result = self.env.step(action)
        if len(result) != 5:
            raise InputError(
                f"The environment's step returned {len(result)} values. Return (observation, "
                "reward, terminated, truncated, info), as Gymnasium does."
            )
        observation, reward, has_terminated, is_truncated, _ = result
        if not isinstance(reward, float | int) and np.asarray(reward).size != 1:
            raise InputError(f"The environment's reward must be one number, not {reward!r:.60}.")
        reward = reward if isinstance(reward, float | int) else np.asarray(reward).item()
        # Merging the infos would take as long as a small step.
        return self._checked(observation), reward, has_terminated, is_truncated, {}

    def _checked(self, observation: Any) -> Any:
        """A box's bounds are not checked, since many environments pass their own."""
        space = self._space
        fits = np.shape(observation) == space.shape
        if not fits or not (
            space.shape or isinstance(space, Box) or 0 <= observation - space.start < space.n
        ):
            raise InputError(
                f"The environment returned the observation {observation!r:.60}, which does not fit "
                f"its observation space {space}."
            )
        return observation


def play(
    envs: Sequence[gymnasium.Env],
    spaces: Spaces,
    limits: Sequence[int],
    act: Act,
    count: int,
    keys: Tensor,
) -> Episodes:
    """Each environment plays its ``count`` episodes one after another."""
    members = [_Counted(env, key, count) for env, key in zip(envs, keys.tolist(), strict=True)]
    vector = SyncVectorEnv(
        [lambda member=member: member for member in members],
        observation_mode="different",
        autoreset_mode=AutoresetMode.DISABLED,
    )

    def for_policy(observations: np.ndarray) -> Tensor:
        return spaces.observations.to_policy(torch.from_numpy(observations)).double()

    tasks, rows = np.arange(len(envs)), []
    episode, time = np.zeros((2, len(envs)), np.int64)
    truncated = torch.zeros(len(envs), count, dtype=torch.bool)
    finals = torch.zeros(len(envs), count, spaces.observations.size, dtype=torch.float64)
    observations = vector.reset()[0]
    while episode.min() < count:
        _require_finite("an observation", observations, time)
        seen = for_policy(observations)
        actions, policy = (part[:, 0].cpu() for part in act(seen.unsqueeze(1)))
        taken = spaces.actions.from_policy(actions).numpy().astype(vector.action_space.dtype)
        observations, rewards, has_terminated, is_cut, _ = vector.step(taken)
        _require_finite("a reward", rewards, time + 1)
        rows.append((seen, actions, torch.from_numpy(rewards), policy, episode.copy(), time.copy()))
        time += episode < count
        has_ended = has_terminated | is_cut | (time >= limits)  # a wrapper may hide the time limit
        if has_ended.any():
            _require_finite("an observation", observations, time)
            ended = tasks[has_ended], episode[has_ended]
            finals[ended] = for_policy(observations[has_ended])
            truncated[ended] = torch.from_numpy(~has_terminated[has_ended])
            episode, time = episode + has_ended, time * ~has_ended
            observations = vector.reset(options={"reset_mask": has_ended})[0]
    return Episodes._make([*_by_episode(rows, count), finals, truncated])


def _by_episode(rows: list[tuple[Any, ...]], count: int) -> list[Tensor]:
    """Sort the steps of all tasks by task, episode and time, and add the mask."""
    *columns, episodes, times = zip(*rows, strict=True)
    episode, time = (torch.from_numpy(np.stack(each)) for each in (episodes, times))
    is_taken = episode < count
    places = is_taken.nonzero()[:, 1], episode[is_taken], time[is_taken]
    shape, tables = (episode.shape[1], count, int(time.max()) + 1), []
    for values in (*map(torch.stack, columns), is_taken.double()):
        tables.append(values.new_zeros(*shape, *values.shape[2:]))
        tables[-1][places] = values[is_taken]
    return tables


def _require_finite(what: str, values: np.ndarray, time: np.ndarray) -> None:
    if not np.isfinite(values).all():
        place = tuple(np.argwhere(~np.isfinite(values))[0])
        raise InputError(
            f"The environment returned {what} that is not finite ({values[place]}) at step "
            f"{time[place[0]]} of an episode. Return finite numbers only; for a failure, give a "
            "large penalty and terminate the episode."
        )
