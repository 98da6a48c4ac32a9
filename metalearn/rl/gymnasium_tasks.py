"""Tasks from a function that makes Gymnasium environments."""

import copy
import logging
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, invalid, require_count
from metalearn.core.hubs import optional_library
from metalearn.core.randomness import seeded_by
from metalearn.core.task import Task
from metalearn.core.wording import setting
from metalearn.rl.environments import Environments
from metalearn.rl.gymnasium_episodes import OpenGymnasium
from metalearn.rl.spaces import ActionBox, Box, Discrete, Spaces
from metalearn.storage.specs import locate
from metalearn.tasks.source import keys_of

if TYPE_CHECKING:
    from gymnasium import Env

log = logging.getLogger(__name__)

_MOST_STEPS = 10_000
_WARM_UP_EPISODES = 10
#: Held while a setting of the process is changed to make an environment.
_PROCESS_STATE = threading.RLock()


class GymnasiumTasks(Environments):
    """Any family of Gymnasium environments with ``Box`` or ``Discrete`` spaces.

    Args:
        make_env: A function from a ``numpy.random.Generator`` to a ``gymnasium.Env``, which is one
            task, or that function's import path. It draws the task from that generator, and the
            environment draws whatever changes between episodes from its ``np_random``.
        horizon: Truncate episodes after this many steps, at most 10,000. Without it, the
            environment must have a ``TimeLimit``.
        max_envs: The most environments that are open at once. It changes no episode.
    """

    _is_prepared = _closes_envs = True

    def __init__(
        self,
        make_env: Callable[[np.random.Generator], "Env"] | str,
        *,
        horizon: int | None = None,
        max_envs: int = 32,
    ) -> None:
        optional_library("gymnasium", "gymnasium")
        require_count("max_envs", max_envs)
        require_count("horizon", horizon, optional=True)
        self._make_env = locate("make_env", make_env) if isinstance(make_env, str) else make_env
        if not callable(self._make_env):
            function = "a function from a numpy.random.Generator to a gymnasium.Env"
            raise invalid("make_env", make_env, f"{function}, or its path, as my_module.make_env")
        self.given_horizon, self.max_envs = horizon or 0, max_envs
        with self._made(int(keys_of("train", [0], 0))) as env:
            self.spaces, self.horizon = _spaces_of(env), self._time_limit(env)

    def unprepared(self) -> Self:
        """The source for an algorithm with ``prepare_environment=False``."""
        source = copy.copy(self)
        source._is_prepared = False
        if isinstance(box := self.spaces.actions, ActionBox):
            source.spaces = replace(self.spaces, actions=replace(box, follows_bound=False))
        return source

    @contextmanager
    def opened(self, tasks: Task) -> Iterator[OpenGymnasium]:
        with ExitStack() as made:
            envs = [made.enter_context(self._made(n)) for n in torch.as_tensor(tasks.key).tolist()]
            if other := next((s for s in map(_spaces_of, envs) if s != self.spaces), None):
                raise InputError(
                    f"All tasks must have the same spaces, but make_env gave {self.spaces} and "
                    f"then {other}."
                )
            if len({id(env.unwrapped) for env in envs}) < len(envs):
                raise InputError(
                    "make_env returned the same environment for two tasks. Make a new one in "
                    "each call."
                )
            envs = list(map(_with_own_rewards, envs)) if self._is_prepared else envs
            limits = torch.tensor([[self._time_limit(env)] for env in envs], dtype=torch.float64)
            ready = OpenGymnasium(self.spaces, tasks, limits, envs)
            # Running statistics that settled only during adaptation would look like learning.
            if self._is_prepared and _wrappers_of(envs[0], "NormalizeObservation"):
                ready.play_at_random(_WARM_UP_EPISODES)
            yield ready

    def observation_range(self) -> tuple[Tensor, Tensor] | None:
        # It is measured, since declared bounds are often infinite or very loose.
        seen, rewards = self.random_steps()
        if not all(map(torch.equal, (seen, rewards), self.random_steps())):
            log.warning(
                "Warning: the same task and actions gave two different episodes, so this run "
                "cannot be repeated or resumed exactly. In the environment, call "
                "super().reset(seed=seed), and draw random numbers from self.np_random."
            )
        return seen.aminmax(dim=0) if isinstance(self.spaces.observations, Box) else None

    def _made(self, key: int) -> AbstractContextManager["Env"]:
        # A function that forgets to use its generator still gives one task for each key.
        with _PROCESS_STATE, ExitStack() as restore, seeded_by(key):
            restore.callback(np.random.set_state, np.random.get_state())
            restore.callback(random.setstate, random.getstate())
            np.random.seed(key % 2**32)
            random.seed(key)
            env = self._make_env(np.random.default_rng(key))
        if not isinstance(env, optional_library("gymnasium", "gymnasium").Env):
            origin = "make_env returned" if self._closes_envs else "env is"
            raise InputError(f"{origin} a {type(env).__name__}, but a task is one gymnasium.Env.")
        return env if self._closes_envs else nullcontext(env)

    def _time_limit(self, env: "Env") -> int:
        # An environment's spec has its limit only if the environment is registered.
        limits = [vars(wrapper)["_max_episode_steps"] for wrapper in _wrappers_of(env, "TimeLimit")]
        limit = min(filter(None, (*limits, self.given_horizon)), default=0)
        if not 0 < limit <= _MOST_STEPS:
            found = f"a time limit of {limit:,} steps" if limit else "no time limit"
            raise InputError(
                f"The environment has {found}, but needs one of at most {_MOST_STEPS:,}. Wrap it "
                f"in gymnasium.wrappers.TimeLimit(env, N), or set {setting('data.horizon')}."
            )
        return limit


class _OneEnvironment(GymnasiumTasks):
    """Every task is the user's own environment, which is left open."""

    _closes_envs = False


def source_for(env: "Env | Environments", horizon: int | None, usual: Tensor) -> Environments:
    """The source that ``adapt_to_environment`` plays in. ``usual`` is training's horizon, or 0."""
    if isinstance(env, Environments):
        return env
    horizon = (int(usual) or None) if horizon is None else horizon
    return _OneEnvironment(lambda _: env, horizon=horizon)


def cheetah_direction(rng: np.random.Generator) -> "Env":
    """A half cheetah that is rewarded for its velocity forwards, or for that backwards.

    The reward is that velocity minus 0.05 times the squared action, as in the MAML paper's code.

    Args:
        rng: Chooses the direction.
    """
    library = partial(optional_library, extra="mujoco", package="'gymnasium[mujoco]'")
    gymnasium, mujoco = library("gymnasium"), library("mujoco")
    rewards = {"forward_reward_weight": float(rng.choice([-1, 1])), "ctrl_cost_weight": 0.05}
    # MuJoCo would print, for every task, that Gymnasium's model file has a deprecated attribute.
    with _PROCESS_STATE, ExitStack() as restore:
        restore.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
        mujoco.set_mju_user_warning(log.debug)
        return gymnasium.make("HalfCheetah-v5", disable_env_checker=True, **rewards)


def _spaces_of(env: "Env") -> Spaces:
    from gymnasium import spaces

    def own(space: spaces.Discrete) -> Discrete:
        return Discrete(int(space.n), int(space.start))

    seen, taken = (getattr(env, f"{role}_space", None) for role in ("observation", "action"))
    if not isinstance(seen, spaces.Box | spaces.Discrete):
        raise _unsupported(f"observation space {seen}", "a Box", "FlattenObservation")
    observations = own(seen) if isinstance(seen, spaces.Discrete) else Box(seen.shape)
    if isinstance(taken, spaces.Discrete):
        return Spaces(observations, own(taken))
    if not isinstance(taken, spaces.Box) or not np.issubdtype(taken.low.dtype, np.floating):
        raise _unsupported(f"action space {taken}", "a floating-point Box", "TransformAction")
    low, high = (tuple(bound.ravel().tolist()) for bound in (taken.low, taken.high))
    dtype = torch.from_numpy(np.empty(0, taken.dtype)).dtype
    return Spaces(observations, ActionBox(taken.shape, low, high, dtype))


def _unsupported(space: str, box: str, wrapper: str) -> InputError:
    fix = f"Convert it with gymnasium.wrappers.{wrapper}."
    return InputError(f"The {space} is not supported: it must be a Discrete or {box}. {fix}")


def _wrappers_of(env: "Env", name: str) -> list["Env"]:
    """The wrappers around an environment that are of Gymnasium's class with this name."""
    from gymnasium import Wrapper, wrappers

    inner = _wrappers_of(env.env, name) if isinstance(env, Wrapper) else []
    return [env, *inner] if isinstance(env, getattr(wrappers, name)) else inner


def _with_own_rewards(env: "Env") -> "Env":
    """The environment without ``NormalizeReward``, which changes the units as it runs.

    Reward wrappers around that one expect its units, so they go too. ``env`` itself is unchanged.
    """
    from gymnasium import RewardWrapper, Wrapper, wrappers

    if not isinstance(env, Wrapper) or not _wrappers_of(env, "NormalizeReward"):
        return env
    if isinstance(env, wrappers.NormalizeReward | RewardWrapper):
        return _with_own_rewards(env.env)
    outer = copy.copy(env)
    outer.env = _with_own_rewards(env.env)
    return outer
