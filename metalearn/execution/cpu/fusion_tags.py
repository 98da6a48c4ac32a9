"""Notes on how a layer's output was made, so that the next layer can take a shorter way.

What the shorter way leaves unused is dropped from the graph afterwards.
"""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor


@dataclass(frozen=True)
class Biased:
    """``rows + bias``, where ``rows`` is (N * positions, C)."""

    rows: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Scaled:
    """``rows * scale + shift``, and then perhaps a ReLU."""

    rows: Tensor
    scale: Tensor
    shift: Tensor
    is_rectified: bool = False


Tag = TypeVar("Tag", Biased, Scaled)


def channels_second(channels_last: Tensor) -> Tensor:
    """A result as torch's own layer would give it: no view, and contiguous.

    Code that follows may rely on both. The copy itself is dropped from the graph.
    """
    return channels_last.movedim(-1, 1).clone(memory_format=torch.contiguous_format)


def tag_for_fusion(output: Tensor, tag: Biased | Scaled) -> Tensor:
    vars(output)["_fusion_tag"] = tag, (output._version, output.grad_fn)
    return output


def fusion_tag_of(tensor: Tensor, kind: type[Tag]) -> Tag | None:
    """``None`` also if it was since changed in place, or given a custom function's backward."""
    tag, then = vars(tensor).get("_fusion_tag", (None, None))
    is_current = then == (tensor._version, tensor.grad_fn) and tensor.grad_fn is not None
    return tag if isinstance(tag, kind) and is_current else None


def may_be_bypassed(tensor: Tensor) -> bool:
    return "_fusion_tag" in vars(tensor)
