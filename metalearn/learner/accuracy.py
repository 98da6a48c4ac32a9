"""The share of right answers, counted over the labels that the loss counts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Classification(NamedTuple):
    """The arguments of one call of ``cross_entropy`` or ``nll_loss``."""

    scores: Tensor
    labels: Tensor
    ignore_index: int
    is_reduced: bool


def accuracy(prediction: Any, y: Any, seen: Sequence[Classification] = ()) -> Tensor | None:
    """Return ``None`` unless it is clear that ``prediction`` scores the classes that ``y`` numbers.

    Args:
        seen: The classification losses that were computed from them. They tell which labels are
            ignored and, for sequences and images, which axis holds the classes.
    """
    if not isinstance(y, Tensor) or y.is_floating_point():
        return None
    axes = set()
    if isinstance(prediction, Tensor) and prediction.ndim > 1:
        shape, last = prediction.shape, prediction.ndim - 1
        axes = {a for a in (1, last) if shape[a] > 1 and shape[:a] + shape[a + 1 :] == y.shape}
    on_all_labels = [call for call in seen if call.labels.numel() == y.numel()]
    if axes == {1}:
        return _share_right(prediction, y, {call.ignore_index for call in on_all_labels})
    # A language model's loss shifts the labels, so only its own arguments line up.
    is_per_token = y.ndim > 1 and len(seen) == 1 and seen[0].labels.numel() > len(y)
    if is_per_token or (axes and len(on_all_labels) == 1):
        scores, labels, ignore_index, is_reduced = (seen if is_per_token else on_all_labels)[0]
        # Without a reduction, a mask that is not seen here may leave some of the labels out.
        return _share_right(scores, labels, {ignore_index}) if is_reduced else None
    return None


def _share_right(scores: Tensor, labels: Tensor, ignored: set[int]) -> Tensor:
    dtype, labels = torch.promote_types(scores.dtype, torch.float32), labels.long()
    counts = (labels >= 0) & (labels < scores.shape[1])
    for label in sorted(ignored):
        if 0 <= label < scores.shape[1]:
            counts = counts & (labels != label)
    return ((scores.argmax(1) == labels) & counts).to(dtype).sum() / counts.to(dtype).sum()
