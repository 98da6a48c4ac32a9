"""What the targets with named categories share: one class for each example, or several labels."""

import logging
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing
from metalearn.core.names import matched_to_classes
from metalearn.core.targets.base import Answers, Target
from metalearn.core.wording import worded

log = logging.getLogger(__name__)

_OFFSET_ITERATIONS = 10


@dataclass(frozen=True)
class Categories(Target):
    """A model gives a score for each category, which a predictor turns into a probability."""

    has_probabilities = True
    #: Whether a predictor needs ``calibrated`` to decide well, and not only to be well calibrated.
    needs_calibration: ClassVar[bool] = False
    #: The multiples of the cosine to a category's name that a ridge head tries adding to its score.
    name_weights: ClassVar[tuple[float, ...]] = (0.0,)

    @abstractmethod
    def has_rows(self, y: Tensor) -> bool:
        """Whether ``y`` labels whole examples, as the methods below need, and not their parts."""

    @abstractmethod
    def members(self, y: Tensor) -> Tensor:
        """Whether each example (a row) is in each category (a column)."""

    @abstractmethod
    def from_members(self, members: Tensor) -> tuple[Tensor, Tensor]:
        """The reverse of ``members``: which rows are valid examples, and the targets of those."""

    @abstractmethod
    def strata(self, y: Tensor) -> Tensor:
        """A number for each example. Folds take a share of each. Only copies within one merge."""

    @abstractmethod
    def can_be_held_out(self, y: Tensor) -> Tensor:
        """For each example, whether the others are enough to predict it."""

    @abstractmethod
    def nearest_mean(
        self, features: Tensor, y: Tensor, scale: float | Tensor
    ) -> tuple[Tensor, Tensor]:
        """The weight and bias of a head that scores by squared distances to mean features."""

    @abstractmethod
    def for_regression_scores(self) -> Self:
        """With the usual calibration of scores that were fitted to ``members`` by least squares."""

    @abstractmethod
    def calibrated(self, scores: Tensor, y: Tensor) -> Self:
        """With the calibration that fits the scores which examples got while they were held out."""

    @abstractmethod
    def calibrated_losses(self, candidates: Tensor, y: Tensor) -> Tensor:
        """For a stack of such scores from different heads, each one's calibrated cross-entropy."""

    @abstractmethod
    def scores_by_class(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each category's part in the ``comparison_metric``. Their spread gives its interval."""

    @abstractmethod
    def chosen_labels(self, probabilities: Tensor) -> list[str] | list[list[str]]:
        """For each row, the name of its predicted class or of each predicted label."""

    def numbered(self, labels: list[str]) -> tuple[list[str], Tensor]:
        """For a score: the categories followed by any other labels, and each label's number."""
        labels = matched_to_classes(labels, own := self.names or [])
        if others := sorted(set(labels) - set(own)):
            log.warning("Warning: the predictor lacks %s, so those are errors.", listing(others))
        numbers = {name: number for number, name in enumerate([*own, *others])}
        return list(numbers), torch.tensor([numbers[name] for name in labels], dtype=torch.long)

    def named(self, names: list[str]) -> Self:
        """The same kind of target with other categories. It must then be calibrated again."""
        return replace(self, ways=len(names), names=names)

    def check_outputs(self, outputs: Tensor) -> None:
        if self.ways is not None and outputs.ndim == 2 and outputs.shape[1] < self.ways:
            raise wrong_head(outputs.shape[1], self.ways)

    def fit_offset(self, outputs: Tensor, y: Tensor, shrinkage: float) -> Tensor:
        offset = torch.zeros_like(outputs[0])
        for _ in range(_OFFSET_ITERATIONS):
            slope = self.residuals(outputs + offset, y).sum(0) - shrinkage * offset
            offset = offset + slope / (len(outputs) / 2 + shrinkage)
        return offset


def wrong_head(outputs: int, ways: int) -> InputError:
    others = worded(python="ProtoMAML or ProtoNet", command="algorithm=protomaml or protonet")
    return InputError(
        f"The model has a head for {outputs} classes, but there are {ways}. Use {outputs} classes, "
        f"give it {ways} outputs, or train with {others}, whose heads take any number."
    )


def average_precision(scores: Tensor, is_positive: Tensor) -> Tensor:
    """Along the last axis. Tied scores count together, and without a positive it is 0."""
    ordered, order = scores.sort(descending=True)
    is_positive = is_positive.to(scores.dtype).gather(-1, order)
    ties = (ordered != ordered.roll(1, -1)).cumsum(-1)
    ties = ties - ties[..., :1]
    positives, counts = (
        torch.zeros_like(ordered).scatter_add(-1, ties, each)
        for each in (is_positive, torch.ones_like(ordered))
    )
    precisions = positives.cumsum(-1) / counts.cumsum(-1)
    return (precisions * positives).sum(-1) / positives.sum(-1).clamp(min=1)


def novelty_scores(answers: Answers, is_known: Tensor) -> dict[str, float | None]:
    """A figure is ``None`` if there are no inputs to measure it on."""
    if (novelty := answers.novelty) is None or (unknown := answers.unknown) is None:
        return {}
    known, novel = novelty[is_known].sort().values, novelty[~is_known]
    ranks = torch.searchsorted(known, novel) + torch.searchsorted(known, novel, right=True)
    figures = {
        "false_alarm_rate": unknown[is_known].double().mean(),
        "detection_rate": unknown[~is_known].double().mean(),
        "novelty_auroc": ranks.double().mean() / (2 * len(known)),
    }
    return {name: None if value.isnan() else value.item() for name, value in figures.items()}
