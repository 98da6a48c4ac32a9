"""Classification: each example, token or pixel has one class."""

from collections.abc import Sequence
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError, require_count
from metalearn.core.targets.base import LossCall, Target


class TooFewOutputs(InputError):
    """The model scores fewer classes than the task has."""

    outputs = 0


class Classes(Target):
    """Integer labels counted from 0, or any targets of a task that has ``ways``."""

    @staticmethod
    def accepts(y: object, ways: int | None) -> bool:
        return ways is not None or _are_integers(y)

    @staticmethod
    def has_one_label_each(y: object) -> TypeGuard[Tensor]:
        """Whether ``y`` is one class number for each example, unlike a sequence or a mask."""
        return _are_integers(y) and y.ndim == 1

    def count_outputs(self, y: Tensor) -> int:
        ways = int(y.max()) + 1 if self.ways is None else self.ways
        require_count("ways", ways)
        return ways

    def as_matrix(self, y: Tensor) -> Tensor:
        rows = F.one_hot(y.long(), self.count_outputs(y)) if _are_integers(y) else y
        return rows.reshape(len(y), -1)

    @staticmethod
    def loss(outputs: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(outputs, y)

    def count_scored_outputs(self, outputs: Tensor, y: object) -> int | None:
        is_wide = self.ways is not None and outputs.ndim == 2 and outputs.shape[1] > self.ways
        return self.ways if is_wide and self.has_one_label_each(y) else None

    def check_outputs(self, outputs: Tensor) -> None:
        # One output can stand for two classes, as in logistic regression.
        if self.ways is not None and outputs.ndim == 2 and max(outputs.shape[1], 2) < self.ways:
            error = TooFewOutputs(
                f"The task has {self.ways} ways, but the model gives {outputs.shape[1]} outputs. "
                f"Use no more ways than it was trained with, or train a model with {self.ways} "
                "outputs."
            )
            error.outputs = outputs.shape[1]
            raise error

    def metrics(
        self,
        outputs: object,
        y: object,
        loss_calls: Sequence[LossCall] = (),
        is_real: Tensor | None = None,
    ) -> dict[str, Tensor]:
        if not _are_integers(y):
            return {}
        if is_real is not None:
            y = y.long().where(is_real.reshape(-1, *[1] * (y.ndim - 1)), -1)
        share = _accuracy(outputs, y, loss_calls)
        return {} if share is None else {"accuracy": share}


def _are_integers(y: object) -> TypeGuard[Tensor]:
    return isinstance(y, Tensor) and not (y.dtype.is_floating_point or y.dtype.is_complex)


def _accuracy(outputs: object, y: Tensor, calls: Sequence[LossCall]) -> Tensor | None:
    """``None`` unless it is clear which axis of the outputs holds the classes."""
    axes = set()
    on_all_labels = [call for call in calls if call.labels.numel() == y.numel()]
    if isinstance(outputs, Tensor) and outputs.ndim > 1:
        shape, last = outputs.shape, outputs.ndim - 1
        axes = {a for a in (1, last) if shape[a] > 1 and shape[:a] + shape[a + 1 :] == y.shape}
        if axes == {1}:
            return _share_right(outputs, y, {call.ignore_index for call in on_all_labels})
    # A language model's loss shifts the labels, so only the loss's own arguments line up.
    is_per_token = y.ndim > 1 and len(calls) == 1 and calls[0].labels.numel() > len(y)
    if is_per_token or (axes and len(on_all_labels) == 1):
        scores, labels, ignore_index, is_reduced = (calls if is_per_token else on_all_labels)[0]
        # An unreduced loss may be masked afterwards, which would leave out unknown labels.
        return _share_right(scores, labels, {ignore_index}) if is_reduced else None
    return None


def _share_right(scores: Tensor, labels: Tensor, ignored: set[int]) -> Tensor:
    dtype, labels = torch.promote_types(scores.dtype, torch.float32), labels.long()
    counts = (labels >= 0) & (labels < scores.shape[1])
    for label in sorted(ignored):
        if 0 <= label < scores.shape[1]:
            counts = counts & (labels != label)
    return ((scores.argmax(1) == labels) & counts).to(dtype).sum() / counts.to(dtype).sum()
