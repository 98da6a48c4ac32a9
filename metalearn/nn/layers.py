"""Torch's layers, whose calls also take ``weights``, and a straight-through quantiser."""

import math

import torch
from torch import Tensor

from metalearn.core.approximations import held_constant
from metalearn.core.errors import InputError, require_count
from metalearn.nn.module import Module


class Linear(Module, torch.nn.Linear):
    """``torch.nn.Linear``, with torch's arguments. Its call also takes ``weights=``."""


class Bilinear(Module, torch.nn.Bilinear):
    """``torch.nn.Bilinear``, with torch's arguments. Its call also takes ``weights=``."""


class Conv1d(Module, torch.nn.Conv1d):
    """``torch.nn.Conv1d``, with torch's arguments. Its call also takes ``weights=``."""


class Conv2d(Module, torch.nn.Conv2d):
    """``torch.nn.Conv2d``, with torch's arguments. Its call also takes ``weights=``."""


class Conv3d(Module, torch.nn.Conv3d):
    """``torch.nn.Conv3d``, with torch's arguments. Its call also takes ``weights=``."""


class ConvTranspose2d(Module, torch.nn.ConvTranspose2d):
    """``torch.nn.ConvTranspose2d``, with torch's arguments. Its call also takes ``weights=``."""


class BatchNorm1d(Module, torch.nn.BatchNorm1d):
    """``torch.nn.BatchNorm1d``, with torch's arguments. Its call also takes ``weights=``."""


class BatchNorm2d(Module, torch.nn.BatchNorm2d):
    """``torch.nn.BatchNorm2d``, with torch's arguments. Its call also takes ``weights=``."""


class BatchNorm3d(Module, torch.nn.BatchNorm3d):
    """``torch.nn.BatchNorm3d``, with torch's arguments. Its call also takes ``weights=``."""


class LayerNorm(Module, torch.nn.LayerNorm):
    """``torch.nn.LayerNorm``, with torch's arguments. Its call also takes ``weights=``."""


class GroupNorm(Module, torch.nn.GroupNorm):
    """``torch.nn.GroupNorm``, with torch's arguments. Its call also takes ``weights=``."""


class Embedding(Module, torch.nn.Embedding):
    """``torch.nn.Embedding``, with torch's arguments. Its call also takes ``weights=``."""


class MultiheadAttention(Module, torch.nn.MultiheadAttention):
    """``torch.nn.MultiheadAttention``, with torch's arguments. Its call also takes ``weights=``."""


class Sequential(Module, torch.nn.Sequential):
    """``torch.nn.Sequential`` that takes ``weights=``, for ordinary torch modules in it too.

    Examples:
        >>> model = Sequential(Linear(1, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
        >>> zeros = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
        >>> model(torch.ones(1, 1), weights=zeros)
        tensor([[0.]])
    """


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
