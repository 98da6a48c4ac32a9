"""A quick comparison of the meta-gradient with finite differences."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from metalearn.algorithms.base import Algorithm
from metalearn.algorithms.losses import total
from metalearn.core.approximations import collecting_approximations
from metalearn.core.errors import MetalearnError, first_line
from metalearn.core.gradients import grad
from metalearn.core.task import Task

log = logging.getLogger(__name__)

# A step that crosses a ReLU's kink spoils the difference, so any one that agrees is enough.
_STEP_SIZES = (1e-6, 1e-7, 1e-8, 1e-5)
_TOLERANCE = 1e-4


def warn_if_wrong(algorithm: Algorithm, task: Task) -> None:
    try:
        error = _relative_error(algorithm, task.to(dtype=torch.float64))
    except MetalearnError:
        raise
    except (RuntimeError, TypeError) as failure:
        log.warning("The meta-gradient could not be checked in float64: %s", first_line(failure))
        return
    if error > _TOLERANCE:
        log.warning(
            "The meta-gradient differs from finite differences by %.2g%%. Look for a detach(), or "
            "for a custom backward that is wrong or keeps a tensor on ctx.",
            100 * error,
        )


def _relative_error(algorithm: Algorithm, task: Task) -> float:
    generator = torch.Generator().manual_seed(0)
    parameters = [p for p in algorithm.parameters() if p.requires_grad]

    def noise(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=generator, dtype=like.dtype).to(like.device)

    def objective_at(point: list[Tensor]) -> Tensor:
        for parameter, value in zip(parameters, point, strict=True):
            parameter.data = value
        with torch.random.fork_rng(devices=[]):
            return total(algorithm.objective(task).losses)

    with _in_float64(algorithm):
        # Weights that start at exactly 0 can sit right on a kink.
        centre = [p.detach() + 1e-3 * noise(p) for p in parameters]
        with collecting_approximations() as declared:
            gradients = grad(objective_at(centre), parameters, unused="zeros")
        if declared:
            return 0.0
        direction = [noise(value) for value in centre]
        expected = sum(
            float((g.to_dense() * d).sum()) for g, d in zip(gradients, direction, strict=True)
        )
        length = float(torch.nn.utils.get_total_norm(direction))
        errors = []
        for size in _STEP_SIZES:
            ahead, behind = (
                objective_at(
                    [c + s / length * d for c, d in zip(centre, direction, strict=True)]
                ).item()
                for s in (size, -size)
            )
            found = (ahead - behind) * length / (2 * size)
            errors.append(abs(found - expected) / max(abs(found), abs(expected), 1e-12))
            if errors[-1] <= _TOLERANCE:
                break
    return min(errors)


@contextmanager
def _in_float64(algorithm: Algorithm) -> Iterator[None]:
    """In place and not on a copy, since a loss may close over the very parameters."""
    tensors = [t for t in (*algorithm.parameters(), *algorithm.buffers()) if t.is_floating_point()]
    originals = [tensor.data for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.data = tensor.data.double()
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original
