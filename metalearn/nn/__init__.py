"""Layers that take ``weights=``, and the same for any other torch module."""

from metalearn.nn.layers import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    Bilinear,
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose2d,
    Embedding,
    GroupNorm,
    LayerNorm,
    Linear,
    MultiheadAttention,
    Sequential,
)
from metalearn.nn.module import Module, functional
from metalearn.nn.swapping import materialize, swapped

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Bilinear",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose2d",
    "Embedding",
    "GroupNorm",
    "LayerNorm",
    "Linear",
    "Module",
    "MultiheadAttention",
    "Sequential",
    "functional",
    "materialize",
    "swapped",
]
