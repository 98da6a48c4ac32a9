"""The meta-gradient against central finite differences."""

import math
import random
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from metalearn.core.approximations import collecting
from metalearn.core.devices import random_state_kept
from metalearn.core.gradients import grad
from metalearn.core.task import Task
from metalearn.evaluation.gradient_check.cuts import HoldCuts
from metalearn.evaluation.gradient_check.float64 import noise_like
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import total

# A step that crosses a ReLU's kink spoils the difference, so any one that agrees is enough. The
# long steps are for code that still rounds to float32, such as an extension.
_SHORT_STEPS, _LONG_STEPS = (1e-6, 1e-7, 1e-5, 1e-8), (1e-4, 1e-3)
_ROUNDING = 1e-14
TOLERANCE = 1e-4


class Slope(NamedTuple):
    """How the gradient compares with differences along one direction.

    Attributes:
        error: The relative error.
        is_wrong: The error is too large, and rounding or a kink cannot explain it.
    """

    error: float
    is_wrong: bool


class Differences:
    """Moves the algorithm's parameters, which must be float64 copies, and puts them back.

    Args:
        held: The cuts in the graph to treat as declared constants. ``None`` means all of them.

    Attributes:
        cuts: The places where the user's code cuts the graph.
        root: The last node of the objective's graph.
    """

    def __init__(self, algorithm: Algorithm, task: Task, held: Collection[str] | None = ()) -> None:
        self._algorithm, self._task, self._holding = algorithm, task, HoldCuts(held)
        self.parameters = {n: p for n, p in algorithm.named_parameters() if p.requires_grad}
        with collecting() as self.approximations:
            objective = self._objective()
        self.value, self.root, self.cuts = objective.item(), objective.grad_fn, self._holding.places
        self.gradients: dict[str, Tensor | None] = grad(objective, self.parameters, unused="none")

    def is_repeatable(self) -> bool:
        """Whether the same weights give the same objective again."""
        return math.isclose(self._at({}, 0), self.value, rel_tol=1e-11, abs_tol=1e-13)

    def compare(self, names: Sequence[str]) -> Slope:
        """Compare along a random direction in these parameters, the same one at every call."""
        generator = torch.Generator().manual_seed(1)
        direction = {name: noise_like(self.parameters[name], generator) for name in names}
        length = torch.nn.utils.get_total_norm(list(direction.values()))
        direction = {name: part / length for name, part in direction.items()}
        claimed = sum(
            float((gradient.to_dense().conj() * direction[name]).sum().real)
            for name in names
            if (gradient := self.gradients[name]) is not None
        )
        errors, gaps, bends = {}, {}, {}
        for size in (*_SHORT_STEPS, *_LONG_STEPS):
            ahead, behind = self._at(direction, size), self._at(direction, -size)
            found = (ahead - behind) / (2 * size)
            # Below this, a slope cannot be told from rounding.
            resolution = _ROUNDING * max(abs(self.value), 1.0) / size / TOLERANCE
            gaps[size], bends[size] = abs(found - claimed), abs(ahead + behind - 2 * self.value)
            errors[size] = gaps[size] / max(abs(found), abs(claimed), resolution)
            if errors[size] <= TOLERANCE:
                return Slope(errors[size], is_wrong=False)
        if any(map(math.isnan, errors.values())):
            return Slope(math.inf, is_wrong=not math.isfinite(claimed))
        # Over a short step a smooth function is straight, so what bends it is noise or a kink.
        noise = max(bends[size] for size in _SHORT_STEPS)
        clear = [size for size in errors if gaps[size] > 10 * max(noise, bends[size]) / size]
        return Slope(min(errors[size] for size in clear or errors), is_wrong=bool(clear))

    def _objective(self) -> Tensor:
        with _same_random_numbers(), self._holding:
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


@contextmanager
def _same_random_numbers() -> Iterator[None]:
    """Rewind the global generators of torch, NumPy and Python after the block."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        with random_state_kept():
            yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)
