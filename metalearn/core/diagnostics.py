"""Warnings that depend on a tensor's value, which a traced graph cannot read.

Inside an execution the value becomes one of the task's results, and the warning follows the run.
"""

import math
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Diagnostic:
    """A value that should be zero. ``message`` has a ``{}`` for it."""

    message: str
    number: int = 0

    def warn_of(self, values: Tensor) -> None:
        if (worst := values.max().item()) > 0:
            # To the nearest power of ten, so that Python does not repeat it for every task.
            size = (
                "infinite"
                if worst >= 1
                else f"about {10 ** round(math.log10(worst / (1 - worst))):g}"
            )
            warnings.warn(self.message.format(size), stacklevel=2)


def report_excess(
    collected: dict[Diagnostic, Tensor] | None, message: str, value: Tensor, limit: float
) -> None:
    """Warn if ``value`` is above ``limit`` or is NaN: now, or else through ``collected``."""
    value = value.detach().float()
    # Mapped to below 1, since a graph is compared with its code on the scale of all its results.
    excess = torch.where(value <= limit, 0, (value / (1 + value)).nan_to_num(1))
    if collected is None:
        Diagnostic(message).warn_of(excess)
    else:
        collected[Diagnostic(message, len(collected))] = excess
