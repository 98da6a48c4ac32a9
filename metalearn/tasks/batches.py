"""Inputs that a user gives as tensors or arrays, which every built-in format accepts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError


def scale_bytes(tensor: Tensor) -> Tensor:
    """Scale uint8 values to run from 0 to 1, and leave other types alone."""
    return tensor / 255 if tensor.dtype == torch.uint8 else tensor


def as_batch(inputs: Any, shape: Sequence[int]) -> Tensor:
    """A tensor or an array in floating point, if each of its rows has this shape."""
    found = tuple(getattr(inputs, "shape", ()))
    if not found or found[1:] != tuple(shape):
        raise InputError(
            f"The inputs must be a batch of shape ({', '.join(map(str, ['N', *shape]))}), not "
            f"{found or type(inputs).__name__}."
        )
    batch = torch.as_tensor(inputs)
    return scale_bytes(batch) if batch.dtype == torch.uint8 else batch.double()


def random_batch(shape: Sequence[int]) -> Tensor:
    """Three inputs with values from 0 to 1, the same on every call."""
    return torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
