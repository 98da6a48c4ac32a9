"""Tasks from a function that makes Gymnasium environments."""

import importlib
import logging
import pkgutil
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, first_line, require_count
from metalearn.core.randomness import seeded_by
from metalearn.core.task import Task
from metalearn.core.wording import setting
from metalearn.rl.environments import Environments, Run
from metalearn.rl.rollouts import Episodes
from metalearn.rl.spaces import Box, Discrete, Spaces
from metalearn.tasks.source import keys_of, uniform

log = logging.getLogger(__name__)

_MOST_STEPS = 10_000
_TRIAL_TASKS, _TRIAL_EPISODES = 8, 2


class GymnasiumTasks(Environments):
    """Any family of Gymnasium environments with ``Box`` or ``Discrete`` spaces.

    Args:
        make_env: A function from a ``numpy.random.Generator`` to a ``gymnasium.Env``, which is one
            task, or that function's import path. It draws the task from that generator, and the
            environment draws whatever changes between episodes from its ``np_random``.
        horizon: Truncate episodes after this many steps, at most 10,000. Without it, the
            environment must have a ``TimeLimit``.
    """

    def __init__(
        self, make_env: Callable[[np.random.Generator], Any] | str, *, horizon: int | None = None
    ) -> None:
        _require("gymnasium", "gymnasium", "gymnasium")
        if horizon is not None:
            require_count("horizon", horizon)
        self._make_env, self._given_horizon = _function_at(make_env), horizon
        with self._made(int(keys_of("train", [0], 0))) as env:
            self.spaces, self.horizon = _spaces_of(env), _time_limit(env)

    @staticmethod
    def _of_one(env: Any, horizon: int | None) -> "GymnasiumTasks":
        """A source that plays in this environment, and leaves it open."""
        if not isinstance(env, _require("gymnasium", "gymnasium", "gymnasium").Env):
            raise InputError(f"env must be a gymnasium.Env, not a {type(env).__name__}.")
        from metalearn.rl.gymnasium_episodes import LeftOpen  # it imports gymnasium

        return GymnasiumTasks(lambda rng: LeftOpen(env), horizon=horizon)

    def build(self, split: str, keys: Tensor) -> Task:
        return Task(None, None, None, None, key=keys)

    @contextmanager
    def _opened(self, tasks: Task) -> Iterator[Run]:
        from metalearn.rl.gymnasium_episodes import play  # it imports gymnasium

        with ExitStack() as made:
            keys = torch.as_tensor(tasks.key).tolist()
            envs = [made.enter_context(self._made(key)) for key in keys]
            for env in envs:
                if (spaces := _spaces_of(env)) != self.spaces:
                    raise InputError(
                        f"All tasks must have the same spaces, but make_env gave {self.spaces} "
                        f"and then {spaces}."
                    )
            if len({id(env.unwrapped) for env in envs}) < len(envs):
                raise InputError(
                    "make_env returned the same environment for two tasks. Make a new one in "
                    "each call."
                )
            yield partial(play, envs, self.spaces, [_time_limit(env) for env in envs])

    def _observation_range(self) -> tuple[Tensor, Tensor] | None:
        """What random actions lead to, since declared bounds are often infinite or very loose."""
        episodes = self._play_at_random()
        if not all(map(torch.equal, episodes, self._play_at_random())):
            log.warning(
                "Warning: the same task and actions gave two different episodes, so this run "
                "cannot be repeated or resumed exactly. In the environment, call "
                "super().reset(seed=seed), and draw random numbers from self.np_random."
            )
        if isinstance(self.spaces.observations, Discrete):
            return None
        steps = episodes.observations[episodes.mask > 0]
        low, high = torch.cat([steps, episodes.final_observations.flatten(0, 1)]).aminmax(dim=0)
        return low, high

    def _play_at_random(self) -> Episodes:
        keys, size, calls = keys_of("train", range(_TRIAL_TASKS), 0), self.spaces.actions.size, 0

        def act(observations: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal calls
            calls += 1
            numbers = torch.from_numpy(uniform(keys, calls, 1, size))
            return numbers.argmax(-1) if self.spaces.is_discrete else 2 * numbers - 1, numbers

        with self._opened(self.build("train", keys)) as run:
            return run(act, _TRIAL_EPISODES, keys)

    @contextmanager
    def _made(self, key: int) -> Iterator[Any]:
        import gymnasium

        with _global_generators_seeded(key):
            env = self._make_env(np.random.default_rng(key))
        if not isinstance(env, gymnasium.Env):
            raise InputError(
                f"make_env returned a {type(env).__name__}. Return one gymnasium.Env, which is "
                "one task."
            )
        try:
            yield (
                env
                if self._given_horizon is None
                else gymnasium.wrappers.TimeLimit(env, self._given_horizon)
            )
        finally:
            env.close()


def cheetah_direction(rng: np.random.Generator) -> Any:
    """A half cheetah that is rewarded for its velocity forwards, or for that backwards.

    The reward is that velocity minus 0.05 times the squared action, as in the MAML paper's code.

    Args:
        rng: Chooses the direction.
    """
    gymnasium = _require("gymnasium", "gymnasium[mujoco]", "mujoco")
    mujoco = _require("mujoco", "gymnasium[mujoco]", "mujoco")
    rewards = {"forward_reward_weight": float(rng.choice([-1, 1])), "ctrl_cost_weight": 0.05}
    # MuJoCo would print, for every task, that Gymnasium's model file has a deprecated attribute.
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(log.debug)
    try:
        return gymnasium.make("HalfCheetah-v5", disable_env_checker=True, **rewards)
    finally:
        mujoco.set_mju_user_warning(handler)


def _require(module: str, package: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This environment needs {module}. Run: pip install '{package}', or install "
            f"metalearn's extra {extra!r}."
        ) from error


def _function_at(make_env: Any) -> Callable[[np.random.Generator], Any]:
    problem = f"not {make_env!r}"
    if isinstance(make_env, str):
        try:
            make_env = pkgutil.resolve_name(make_env)
        except (AttributeError, ImportError, ValueError) as error:
            problem = f"but {make_env!r} cannot be imported ({first_line(error)})"
    if not callable(make_env):
        raise InputError(
            "make_env must be a function from a numpy.random.Generator to a gymnasium.Env, or its "
            f"import path such as my_module.make_env, {problem}.",
            argument="make_env",
        )
    return make_env


@contextmanager
def _global_generators_seeded(key: int) -> Iterator[None]:
    """A function that forgets to use its generator still gives one task for each key."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    np.random.seed(key % 2**32)
    random.seed(key)
    try:
        with seeded_by(key):
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)


def _spaces_of(env: Any) -> Spaces:
    from gymnasium import spaces

    seen, taken = (getattr(env, f"{role}_space", None) for role in ("observation", "action"))
    if not isinstance(seen, spaces.Box | spaces.Discrete):
        raise InputError(
            f"The observation space {seen} is not supported: it must be a Box or a Discrete. For "
            "a Dict, a Tuple or a MultiDiscrete, wrap the environment in "
            "gymnasium.wrappers.FlattenObservation."
        )
    is_real = isinstance(taken, spaces.Box) and np.issubdtype(taken.dtype, np.floating)
    if not is_real and not isinstance(taken, spaces.Discrete):
        raise InputError(
            f"The action space {taken} is not supported: it must be a Discrete, or a Box of "
            "floating-point numbers. Convert it with gymnasium.wrappers.TransformAction."
        )

    def own(space: Any, *bounds: str) -> Box | Discrete:
        if isinstance(space, spaces.Discrete):
            return Discrete(int(space.n), int(space.start))
        return Box(space.shape, *(tuple(getattr(space, b).ravel().tolist()) for b in bounds))

    return Spaces(own(seen), own(taken, "low", "high"))


def _time_limit(env: Any) -> int:
    from gymnasium.wrappers import TimeLimit

    limits = []
    with suppress(AttributeError):  # the innermost environment wraps no other
        while True:
            if isinstance(env, TimeLimit):
                limits.append(env._max_episode_steps)  # spec has it only if env is registered
            env = env.env
    if not limits:
        raise InputError(
            "The environment has no time limit, so an episode might never end. Wrap it in "
            "gymnasium.wrappers.TimeLimit(env, max_episode_steps=N), or set "
            f"{setting('data.horizon')}."
        )
    if min(limits) > _MOST_STEPS:
        raise InputError(
            f"The time limit of {min(limits):,} steps is above the {_MOST_STEPS:,} that are "
            f"supported. Set {setting('data.horizon')}."
        )
    return min(limits)
