"""Torch's layers with one more argument, ``weights``, and a straight-through quantiser."""

import inspect
import math

import torch
from torch import Tensor

from metalearn.core.approximations import held_constant
from metalearn.core.errors import InputError, require_count
from metalearn.nn.module import Module


class Linear(Module, torch.nn.Linear):
    """``torch.nn.Linear`` that takes ``weights=``."""


class Bilinear(Module, torch.nn.Bilinear):
    """``torch.nn.Bilinear`` that takes ``weights=``."""


class Conv1d(Module, torch.nn.Conv1d):
    """``torch.nn.Conv1d`` that takes ``weights=``."""


class Conv2d(Module, torch.nn.Conv2d):
    """``torch.nn.Conv2d`` that takes ``weights=``."""


class Conv3d(Module, torch.nn.Conv3d):
    """``torch.nn.Conv3d`` that takes ``weights=``."""


class ConvTranspose2d(Module, torch.nn.ConvTranspose2d):
    """``torch.nn.ConvTranspose2d`` that takes ``weights=``."""


class BatchNorm1d(Module, torch.nn.BatchNorm1d):
    """``torch.nn.BatchNorm1d`` that takes ``weights=``."""


class BatchNorm2d(Module, torch.nn.BatchNorm2d):
    """``torch.nn.BatchNorm2d`` that takes ``weights=``."""


class BatchNorm3d(Module, torch.nn.BatchNorm3d):
    """``torch.nn.BatchNorm3d`` that takes ``weights=``."""


class LayerNorm(Module, torch.nn.LayerNorm):
    """``torch.nn.LayerNorm`` that takes ``weights=``."""


class GroupNorm(Module, torch.nn.GroupNorm):
    """``torch.nn.GroupNorm`` that takes ``weights=``."""


class Embedding(Module, torch.nn.Embedding):
    """``torch.nn.Embedding`` that takes ``weights=``."""


class MultiheadAttention(Module, torch.nn.MultiheadAttention):
    """``torch.nn.MultiheadAttention`` that takes ``weights=``."""


class Sequential(Module, torch.nn.Sequential):
    """``torch.nn.Sequential`` that takes ``weights=``, for ordinary torch modules in it too.

    Examples:
        >>> model = Sequential(Linear(1, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
        >>> zeros = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
        >>> model(torch.ones(1, 1), weights=zeros)
        tensor([[0.]])
    """


_MEANINGS = {
    "add_bias_kv": "Append a learnt key and value to each sequence.",
    "add_zero_attn": "Append a key and a value of zeros to each sequence.",
    "affine": "Learn a scale and a shift for each channel.",
    "args": "The modules in order, or an ``OrderedDict`` of them.",
    "batch_first": "Inputs have the batch on their first axis, and not on the second.",
    "bias": "Learn an additive bias.",
    "device": "Where the parameters are made.",
    "dilation": "The spacing of the kernel's entries.",
    "dropout": "The share of the attention weights that are dropped in training.",
    "dtype": "The parameters' type.",
    "elementwise_affine": "Learn a scale and a shift for each element.",
    "embed_dim": "The width of the queries and of the output.",
    "embedding_dim": "The length of each row.",
    "eps": "Added to the variance.",
    "groups": "The number of separate blocks that the channels form.",
    "in1_features": "The width of the first input.",
    "in2_features": "The width of the second input.",
    "in_channels": "The input's channels.",
    "in_features": "The input's width.",
    "kdim": "The width of the keys, if it is not ``embed_dim``.",
    "kernel_size": "The kernel's size, for all axes or for each.",
    "max_norm": "Scale down each row that is looked up to at most this norm.",
    "momentum": "The weight of each batch in the running statistics.",
    "norm_type": "The p of the p-norm for ``max_norm``.",
    "normalized_shape": "The sizes of the last axes, which are normalised together.",
    "num_channels": "The input's channels.",
    "num_embeddings": "The number of rows.",
    "num_features": "The input's channels.",
    "num_groups": "The number of groups of channels that are normalised separately.",
    "num_heads": "The number of attention heads.",
    "out_channels": "The output's channels.",
    "out_features": "The output's width.",
    "output_padding": "Extra size on one side of each of the output's axes.",
    "padding": "The padding on both sides of each axis.",
    "padding_idx": "A row that gets no gradient.",
    "padding_mode": "What fills the padding.",
    "scale_grad_by_freq": "Divide a row's gradient by how often the batch holds it.",
    "sparse": "Give a sparse gradient.",
    "stride": "The step between the kernel's positions.",
    "track_running_stats": "Keep a running mean and variance.",
    "vdim": "The width of the values, if it is not ``embed_dim``.",
}


def _document_arguments(layer: type) -> None:
    """The layers share most of torch's argument names, so each is explained once, above."""
    names = inspect.signature(layer.__bases__[1].__init__).parameters  # type: ignore[misc]
    entries = [f"    {name}: {_MEANINGS[name]}" for name in names if name in _MEANINGS]
    summary, *rest = inspect.cleandoc(layer.__doc__ or "").split("\n\n", 1)
    layer.__doc__ = "\n\n".join([summary, "\n".join(["Args:", *entries]), *rest])


for _layer in Module.__subclasses__():
    if _layer.__module__ == __name__:
        _document_arguments(_layer)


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
