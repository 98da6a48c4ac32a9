"""A straight-through quantiser."""

import math

from torch import Tensor

from metalearn.core.approximations import held_constant
from metalearn.core.errors import InputError, require_count
from metalearn.nn.module import Module


class Quantizer(Module):
    """Rounds to ``2**bits`` even levels from ``low`` to ``high``, and clamps what lies outside.

    The gradient passes through the rounding unchanged, to every order, and is 0 outside the range.

    Args:
        bits: The number of bits that a level takes.
        low: The lowest level.
        high: The highest level.

    Examples:
        >>> import torch
        >>> Quantizer(bits=2, low=0.0, high=3.0)(torch.tensor([0.4, 1.7, 9.0]))
        tensor([0., 2., 3.])
    """

    def __init__(self, *, bits: int = 8, low: float = -1.0, high: float = 1.0) -> None:
        super().__init__()
        require_count("bits", bits)
        if not -math.inf < low < high < math.inf:
            raise InputError(f"low must be below high, and both finite, not {low} and {high}.")
        self.bits, self.low, self.high = bits, low, high

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        spacing = (self.high - self.low) / (2**self.bits - 1)
        x = x.clamp(self.low, self.high)
        levels = ((x.detach() - self.low) / spacing).round() * spacing + self.low
        # The difference is exactly 0, so the output is exactly a level.
        return held_constant("Quantizer", levels) + (x - held_constant("Quantizer", x))

    def extra_repr(self) -> str:
        return f"bits={self.bits}, low={self.low}, high={self.high}"
