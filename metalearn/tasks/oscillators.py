"""Damped oscillators, with the objective of a physics-informed network."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from metalearn.core.gradients import grad
from metalearn.tasks.generated import Curves, PointTasks
from metalearn.tasks.source import uniform

_DURATION, _GRID_POINTS = 3.0, 16


class Oscillators(PointTasks):
    """Solutions of ``u'' + 2 damping u' + frequency**2 u = 0`` for times from 0 to 3.

    ``extras`` holds ``frequency`` (1 to 3), ``damping`` (0.1 to 0.5), and the initial ``position``
    and ``velocity`` (-1 to 1). Times and positions have shape (points, 1).

    Args:
        shots: The points in a support set.
        queries: The points in a query set.
        train_shots: The shots of a training task, if they differ from the test's.
        train_queries: The queries of a training task, if they differ from the test's.
    """

    def _curves(self, keys: Tensor, points: np.ndarray) -> Curves:
        numbers, times = uniform(keys, 0, 4, 1, 1).swapaxes(0, 1), _DURATION * points
        frequency, damping = 1 + 2 * numbers[0], 0.1 + 0.4 * numbers[1]
        position, velocity = 2 * numbers[2:] - 1
        damped = np.sqrt(frequency**2 - damping**2)
        swing = position * np.cos(damped * times)
        swing += (velocity + damping * position) / damped * np.sin(damped * times)
        start = {"position": position, "velocity": velocity}
        positions = np.exp(-damping * times) * swing
        return times, positions, {"frequency": frequency, "damping": damping, **start}

    @staticmethod
    def objective(
        model: Callable[[Tensor], Tensor], x: Tensor, y: Tensor, extras: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        """Squared errors of the ``data``, the ``equation`` on a grid, and the ``initial`` state.

        Args:
            model: The network from times to positions.
            x: The observed times.
            y: The observed positions.
            extras: The task's coefficients and initial state.
        """
        grid = torch.linspace(0, _DURATION, _GRID_POINTS, dtype=x.dtype, device=x.device)
        times = grid.unsqueeze(1).requires_grad_()
        position = model(times)
        velocity = grad(position, times, create_graph=True)
        acceleration = grad(velocity, times, create_graph=True)
        # In units of position. Otherwise it outweighs the data, and the network settles on u = 0.
        forces = (acceleration + 2 * extras["damping"] * velocity) / extras["frequency"] ** 2
        start = torch.cat([position[0] - extras["position"], velocity[0] - extras["velocity"]])
        return {
            "data": (model(x) - y).square().mean(),
            "equation": (forces + position).square().mean(),
            "initial": start.square().mean(),
        }
