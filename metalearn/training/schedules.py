"""A schedule for the outer rate that torch lacks."""

import math

import torch
from torch.optim.lr_scheduler import LambdaLR

from metalearn.core.errors import require_count, require_share
from metalearn.core.introspection import repr_of


class WarmupCosine(LambdaLR):
    """Raises the outer rate linearly, and then lowers it to zero along a cosine.

    Unlike ``OneCycleLR``, it takes any number of steps and any optimizer.

    Args:
        optimizer: The optimizer, whose own rate is the peak.
        total_steps: The number of outer steps in the run.
        warmup: The share of those steps in which the rate rises.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, *, total_steps: int, warmup: float = 0.05
    ) -> None:
        require_count("total_steps", total_steps, minimum=0)
        require_share("warmup", warmup)
        rising = int(warmup * total_steps)

        def factor(step: int) -> float:
            if step < rising:
                return (step + 1) / (rising + 1)
            return (
                1 + math.cos(math.pi * min((step - rising) / max(total_steps - rising, 1), 1))
            ) / 2

        super().__init__(optimizer, factor)
        self._total_steps, self._warmup = total_steps, warmup

    def __repr__(self) -> str:
        return repr_of(self, total_steps=self._total_steps, warmup=self._warmup)
