"""The plain policy that adaptation gives."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from metalearn.deploy.exporting import export_network
from metalearn.deploy.predictor import EXPORT_FORMAT
from metalearn.learner.placement import real_parameter
from metalearn.rl.distributions import Distribution, distribution_from
from metalearn.rl.spaces import Box, Discrete, Spaces
from metalearn.tasks import InputFormat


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
        policy, is_discrete = self._distribution(seen[None]), self._spaces.is_discrete
        count = 1 if is_discrete else self._spaces.actions.size
        uniform = torch.rand(1, count, generator=self._generator).clamp(min=2**-24)
        drawn = policy.sample(uniform.to(policy.parameters)) if sample else policy.mode()
        (action,) = self._spaces.actions.from_policy(drawn).cpu()
        return int(action) if is_discrete else action.numpy()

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


class _Observations(InputFormat):
    def __init__(self, space: Box | Discrete) -> None:
        self._space = space

    def read(self, inputs: object, **options: object) -> Tensor:
        return torch.as_tensor(inputs)

    def example_inputs(self) -> Tensor:
        return self._space.examples()
