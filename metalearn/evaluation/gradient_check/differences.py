"""The meta-gradient against central finite differences."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from metalearn.core.approximations import collecting
from metalearn.core.gradients import grad
from metalearn.core.task import Task
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import total

# A step that crosses a ReLU's kink spoils the difference, so any one that agrees is enough.
_STEP_SIZES = (1e-6, 1e-7, 1e-5, 1e-8)
_ROUNDING = 1e-14
TOLERANCE = 1e-4


def noise_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype).to(tensor.device)


class Differences:
    """Moves the algorithm's parameters, which must be float64 copies, and puts them back."""

    def __init__(self, algorithm: Algorithm, task: Task) -> None:
        self._algorithm, self._task = algorithm, task
        self._generator = torch.Generator().manual_seed(1)
        self.parameters = {n: p for n, p in algorithm.named_parameters() if p.requires_grad}
        with collecting() as self.approximations:
            objective = self._objective()
        self._magnitude = max(abs(objective.item()), 1.0)
        self.gradients: dict[str, Tensor | None] = grad(objective, self.parameters, unused="none")

    def error(self, names: Sequence[str]) -> float:
        """The relative error of the slope along one random direction in these parameters."""
        direction = {name: noise_like(self.parameters[name], self._generator) for name in names}
        length = torch.nn.utils.get_total_norm(list(direction.values()))
        direction = {name: part / length for name, part in direction.items()}
        claimed = sum(
            float((gradient.to_dense() * direction[name]).sum())
            for name in names
            if (gradient := self.gradients[name]) is not None
        )
        errors = []
        for size in _STEP_SIZES:
            found = (self._at(direction, size) - self._at(direction, -size)) / (2 * size)
            # Below this, a slope cannot be told from rounding.
            resolution = _ROUNDING * self._magnitude / size / TOLERANCE
            errors.append(abs(found - claimed) / max(abs(found), abs(claimed), resolution))
            if errors[-1] <= TOLERANCE:
                return errors[-1]
        return math.inf if any(map(math.isnan, errors)) else min(errors)

    def _objective(self) -> Tensor:
        with torch.random.fork_rng(devices=[]):
            return total(self._algorithm.objective(self._task).losses)

    def _at(self, direction: dict[str, Tensor], distance: float) -> float:
        centre = {name: self.parameters[name].data for name in direction}
        try:
            for name, part in direction.items():
                self.parameters[name].data = centre[name] + distance * part
            with collecting(replay=self.approximations):
                return self._objective().item()
        finally:
            for name, value in centre.items():
                self.parameters[name].data = value
