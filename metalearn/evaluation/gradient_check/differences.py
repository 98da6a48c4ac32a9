"""The meta-gradient against central finite differences."""

import math
import random
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import gradcheck, gradgradcheck

from metalearn.core.approximations import collecting
from metalearn.core.devices import random_state_kept
from metalearn.core.gradients import grad
from metalearn.core.modes import Args, Kwargs, attributes_set
from metalearn.core.task import Task
from metalearn.core.trees import map_tensors
from metalearn.evaluation.gradient_check.cuts import HoldCuts
from metalearn.evaluation.gradient_check.float64 import noise_like, precise_objective
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import in_precision

# A step that crosses a ReLU's kink spoils the difference, so any one that agrees is enough. The
# long steps are for code that still rounds to float32, such as an extension.
_SHORT_STEPS, _LONG_STEPS = (1e-6, 1e-7, 1e-5, 1e-8), (1e-4, 1e-3)
_ROUNDING, _MOST_CUTS_TO_TRY = 1e-14, 16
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
    """Compares a gradient with finite differences, for an algorithm from ``in_float64``.

    Args:
        held: The cuts in the graph to treat as declared constants. ``None`` means all of them.
    """

    def __init__(self, algorithm: Algorithm, task: Task, held: Collection[str] | None = ()) -> None:
        self._algorithm, self._task, self._holding = algorithm, task, HoldCuts(held)
        self.parameters = {n: p for n, p in algorithm.named_parameters() if p.requires_grad}
        with collecting() as self.approximations:
            objective = self._objective()
        self.value = objective.item()
        # The graph is kept, since the loss may use a result that the user computed earlier.
        self.gradients = grad(objective, self.parameters, retain_graph=True, unused="none")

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

    def causes(self, names: Sequence[str]) -> list[str]:
        """The cuts and custom functions that are shown to make the gradient of ``names`` wrong."""

        def agrees_holding(cuts: list[str]) -> bool:
            return not Differences(self._algorithm, self._task, cuts).compare(names).is_wrong

        cuts = list(self._holding.places)
        needed = cuts if 0 < len(cuts) <= _MOST_CUTS_TO_TRY and agrees_holding(cuts) else []
        for cut in list(needed):
            if (others := [other for other in needed if other != cut]) and agrees_holding(others):
                needed = others
        functions = self._holding.functions.items()
        return needed + sorted(f"{f.__name__}.backward" for f, a in functions if _is_wrong(f, a))

    def _objective(self) -> Tensor:
        """Each call draws the same numbers from the generators of torch, NumPy and Python."""
        of_numpy, of_python = np.random.get_state(), random.getstate()
        try:
            with random_state_kept(), self._holding:
                return precise_objective(self._algorithm, self._task)
        finally:
            np.random.set_state(of_numpy)
            random.setstate(of_python)

    def _at(self, direction: dict[str, Tensor], distance: float) -> float:
        own = self.parameters
        moved = ((own[n], "data", own[n].data + distance * part) for n, part in direction.items())
        with attributes_set(*moved), collecting(replay=self.approximations):
            return self._objective().item()


def _is_wrong(function: type[torch.autograd.Function], args: Args) -> bool:
    """Test a custom function alone, on the arguments that it got in the task."""

    def as_leaf(tensor: Tensor) -> Tensor:
        values = in_precision(tensor.detach(), torch.float64).clone()
        return values.requires_grad_(tensor.requires_grad)

    run, inputs = function.apply, map_tensors(as_leaf, args)
    options: Kwargs = {"raise_exception": False, "fast_mode": True, "check_undefined_grad": False}
    with random_state_kept(), suppress(RuntimeError, ValueError):  # it cannot be tested alone
        return not (gradcheck(run, inputs, **options) and gradgradcheck(run, inputs, **options))
    return False
