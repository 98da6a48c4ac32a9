"""The policies that adaptation gives, to act in an environment."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.deploy.exporting import EXPORT_FORMAT, export_network
from metalearn.learner.placement import real_parameter
from metalearn.rl.acting import Memory
from metalearn.rl.distributions import Distribution, distribution_from
from metalearn.rl.spaces import Box, Discrete, Spaces, read_reward
from metalearn.tasks.input_format import InputFormat, random_batch


class AdaptedPolicy(torch.nn.Module):
    """Maps a batch of an environment's observations to its most likely actions.

    Attributes:
        network: A copy of the policy network, with the adapted weights.
        returns: The mean return of the episodes that were played after 0, 1, ... inner steps.
    """

    def __init__(
        self, network: torch.nn.Module, spaces: Spaces, returns: list[float], seed: int
    ) -> None:
        super().__init__()
        self.network, self.returns, self._spaces = network, returns, spaces
        self._generator = torch.Generator().manual_seed(seed)
        self.cpu().eval().requires_grad_(False)

    def forward(self, observations: Tensor) -> Tensor:
        return self._spaces.actions.from_policy(self._distribution(observations).mode())

    def act(self, observation: object, *, sample: bool = True) -> int | np.ndarray:
        """Return the action for one observation, as the environment's ``step`` takes it.

        Args:
            observation: What the environment's ``reset`` or ``step`` returned.
            sample: Draw the action, as in training and the test. Otherwise take the most likely.
        """
        seen = torch.from_numpy(self._spaces.observations.read(observation))
        drawn = _drawn(self._distribution(seen[None]), self._spaces, self._generator, sample)
        return _for_environment(drawn, self._spaces)

    def export(self, path: str | Path) -> None:
        """Write ``forward`` as a ``.pt2`` or an ``.onnx`` file that runs without this package.

        Args:
            path: The file to write. Its ending chooses the format.
        """
        space = self._spaces.observations
        metadata = {"format": EXPORT_FORMAT, "inputs": {"kind": "observations", **asdict(space)}}
        export_network(self, _Observations(space), metadata, Path(path))

    def _distribution(self, observations: Tensor) -> Distribution:
        inputs = self._spaces.observations.to_policy(observations)
        return distribution_from(self.network(inputs.to(real_parameter(self.network))))


class RecurrentAgent:
    """A recurrent policy with its memory of one environment. It goes on adapting as it acts.

    Attributes:
        returns: The return of each episode that ``adapt_to_environment`` played.
    """

    def __init__(self, memory: Memory, returns: list[float], seed: int) -> None:
        self.returns, self._memory, self._spaces = returns, memory, memory.spaces
        self._generator = torch.Generator().manual_seed(seed)
        self._action: Tensor | None = None  # the one whose reward is awaited

    def act(self, observation: object, *, sample: bool = True) -> int | np.ndarray:
        """Return the action for one observation. Then pass its result to ``observe``.

        Args:
            observation: What the environment's ``reset`` or ``step`` returned.
            sample: Draw the action, as in training and the test. Otherwise take the most likely.
        """
        if self._action is not None:
            raise InputError("Call observe(reward, done) after each action, before the next one.")
        space = self._spaces.observations
        seen = space.to_policy(torch.from_numpy(space.read(observation))[None])
        _, policy = self._memory.act(seen[None])
        self._action = _drawn(policy, self._spaces, self._generator, sample)
        return _for_environment(self._action[0], self._spaces)

    def observe(self, reward: float, done: bool) -> None:
        """Tell the policy the result of its last action.

        Args:
            reward: What the environment's ``step`` returned for it.
            done: Whether it ended the episode, by termination or by truncation.
        """
        if self._action is None:
            raise InputError("There is no action to reward. Call observe once after each act.")
        rewards = torch.tensor([[read_reward(reward)]], dtype=torch.float64)
        self._memory.observe(self._action, rewards, torch.tensor([[bool(done)]]))
        self._action = None


def _drawn(
    policy: Distribution, spaces: Spaces, generator: torch.Generator, sample: bool
) -> Tensor:
    uniform = torch.rand(spaces.noise_size, generator=generator).clamp(min=2**-24)
    return policy.sample(uniform.to(policy.parameters)) if sample else policy.mode()


def _for_environment(drawn: Tensor, spaces: Spaces) -> int | np.ndarray:
    (action,) = spaces.actions.from_policy(drawn).cpu()
    return int(action) if spaces.is_discrete else action.numpy()


class _Observations(InputFormat):
    def __init__(self, space: Box | Discrete) -> None:
        self._space = space

    def read(self, inputs: object, **options: object) -> Tensor:
        return torch.as_tensor(inputs)

    def example_inputs(self) -> Tensor:
        if isinstance(self._space, Discrete):
            return torch.arange(3) % self._space.size + self._space.start
        return random_batch(self._space.shape)
