"""Torch's layers with one more argument, ``weights``."""

import torch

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

    >>> model = Sequential(Linear(1, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
    >>> zeros = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
    >>> model(torch.ones(1, 1), weights=zeros)
    tensor([[0.]])
    """
