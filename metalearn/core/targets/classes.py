"""Classification: each example, token or pixel has one class."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self, TypeGuard

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError, require_count
from metalearn.core.names import label_names, numbered_labels
from metalearn.core.targets.base import Answers, Convert, Given, LossCall, Support, Target
from metalearn.core.targets.categories import Categories, average_precision, novelty_scores
from metalearn.core.targets.values import Values

_MOST_NEWTON_STEPS, _WIDEST, _USUAL_RIDGE_TEMPERATURE = 40, math.exp(10), 0.12
_CONFIDENCE_BINS, _MOST_CONFUSION_CELLS = 10, 2**22
#: How far below the mean of the other classes a class without examples scores.
_ABSENT_MARGIN = 20.0


@dataclass(frozen=True)
class Classes(Categories):
    """Integer labels counted from 0, or any targets of a task that has ``ways``.

    Attributes:
        temperature: A predictor's divisor of the scores.
    """

    comparison_metric, penalties = "accuracy", (1.0, 0.1, 0.01, 0.001)
    linear_baselines: ClassVar = {"features": "logistic_regression"}

    temperature: float = 1.0

    @staticmethod
    def has_one_label_each(y: object) -> TypeGuard[Tensor]:
        """Whether ``y`` is one class number for each example, unlike a sequence or a mask."""
        return are_integers(y) and y.ndim == 1

    def count_outputs(self, y: Tensor) -> int:
        ways = int(y.max()) + 1 if self.ways is None else self.ways
        require_count("ways", ways)
        return ways

    def as_matrix(self, y: Tensor) -> Tensor:
        rows = F.one_hot(y.long(), self.count_outputs(y)) if are_integers(y) else y
        return rows.reshape(len(y), -1)

    @staticmethod
    def loss(outputs: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(outputs, y)

    def residuals(self, outputs: Tensor, y: Tensor) -> Tensor:
        return F.one_hot(y.long(), outputs.shape[1]).to(outputs.dtype) - outputs.softmax(1)

    def require_known_size(self) -> None:
        if self.ways is None:
            raise InputError(
                "The tasks have integer targets but no number of classes. Give Task(..., ways=N), "
                "or floating-point targets for regression."
            )

    def count_scored_outputs(self, outputs: Tensor, y: object) -> int | None:
        is_wide = self.ways is not None and outputs.ndim == 2 and outputs.shape[1] > self.ways
        return self.ways if is_wide and self.has_one_label_each(y) else None

    def check_outputs(self, outputs: Tensor) -> None:
        if self.ways != 2:  # one output can stand for two classes, as in logistic regression
            super().check_outputs(outputs)

    def metrics(
        self, outputs: object, y: object, calls: Sequence[LossCall], is_real: Tensor | None
    ) -> dict[str, Tensor]:
        if not are_integers(y):
            return {}
        if is_real is not None:
            y = y.long().where(is_real.reshape(-1, *[1] * (y.ndim - 1)), -1)
        share = _accuracy(outputs, y, calls)
        return {} if share is None else {"accuracy": share}

    def ranking_metrics(self, outputs: Tensor, y: Tensor, positive: Tensor) -> dict[str, Tensor]:
        """The average precision minus the share of positive queries."""
        is_positive = (y == positive).to(outputs.dtype)
        is_own = torch.arange(outputs.shape[1], device=outputs.device) == positive
        odds = (outputs * is_own).sum(1) - outputs.masked_fill(is_own, -torch.inf).logsumexp(1)
        return {"delta_auprc": average_precision(odds, is_positive) - is_positive.mean()}

    def reported(self) -> Target:
        # Without ways, integers may be counts that the user's own loss regresses on.
        return Values() if self.ways is None else self

    def to_file(self) -> dict[str, object]:
        return super().to_file() | {"temperature": self.temperature}

    def read_support(self, y: Given, known: Sequence[str], encode: Convert) -> Support:
        names, labels = numbered_labels(label_names(y), known)
        return Classes(len(names), names), labels

    def are_given(self, y: np.ndarray) -> np.ndarray:
        return np.asarray(y != "")

    def has_rows(self, y: Tensor) -> bool:
        return self.has_one_label_each(y)

    def members(self, y: Tensor) -> Tensor:
        return y.unsqueeze(1) == torch.arange(self.count_outputs(y), device=y.device)

    def from_members(self, members: Tensor) -> tuple[Tensor, Tensor]:
        return members.any(1), members.nonzero()[:, 1]

    def strata(self, y: Tensor) -> Tensor:
        return y

    def can_be_held_out(self, y: Tensor) -> Tensor:
        return y.bincount()[y] > 1

    def nearest_mean(
        self, features: Tensor, y: Tensor, scale: float | Tensor
    ) -> tuple[Tensor, Tensor]:
        members = self.as_matrix(y).to(features.dtype).T
        counts = members.sum(1)
        means = members @ features / counts.clamp(min=1).unsqueeze(1)
        weight, bias = 2 * scale * means, -scale * (means * means).sum(1)
        is_absent, present = counts == 0, (counts > 0).sum()
        return (
            torch.where(is_absent.unsqueeze(1), weight.sum(0) / present, weight),
            torch.where(is_absent, bias.sum() / present - _ABSENT_MARGIN, bias),
        )

    def for_regression_scores(self) -> Self:
        return replace(self, temperature=_USUAL_RIDGE_TEMPERATURE)

    def calibrated(self, scores: Tensor, y: Tensor) -> Self:
        return replace(self, temperature=fit_temperature(scores, y, self.temperature)[0].item())

    def calibrated_losses(self, candidates: Tensor, y: Tensor) -> Tensor:
        return fit_temperature(candidates, y, self.temperature)[1]

    def scores_by_class(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Each class's accuracy, less the errors that it draws from the other classes.

        Two similar classes harm each other, so accuracies alone would give too narrow an interval.
        """
        every = Classes(ways := outputs.shape[1])
        members, chosen = every.members(y), every.members(outputs.argmax(1))
        accuracy = (members & chosen).sum(0) / members.sum(0).clamp(min=1)
        return accuracy - (chosen & ~members).sum(0) * ways / len(y)

    def decode(self, outputs: Tensor, to_units: Convert) -> Tensor:
        return (outputs / self.temperature).softmax(1)

    def chosen_labels(self, probabilities: Tensor) -> list[str]:
        return [(self.names or [])[place] for place in probabilities.argmax(1).tolist()]

    def score_answers(self, answers: Answers, y: Given) -> dict[str, object]:
        """The confusion matrix has a row for each label, but a column only for each class."""
        (names, truth), size = self.numbered(label_names(y)), answers.outputs.shape[1]
        (confidence, predicted), confusion = answers.outputs.double().max(1), None
        is_right = (predicted == truth).double()
        bins = (confidence * _CONFIDENCE_BINS).long().clamp(max=_CONFIDENCE_BINS - 1)
        counts, right = (truth.bincount(each, len(names)).tolist() for each in (None, is_right))
        rows = zip(names, counts, right, strict=True)
        if (cells := len(names) * size) <= _MOST_CONFUSION_CELLS:
            confusion = (truth * size + predicted).bincount(minlength=cells).view(-1, size).tolist()
        return {
            "count": len(truth),
            "accuracy": is_right.mean().item(),
            "ece": bins.bincount(is_right - confidence).abs().sum().item() / len(truth),
            "per_class": {c: {"count": n, "accuracy": r / n if n else None} for c, n, r in rows},
            "confusion": confusion,
            **novelty_scores(answers, truth < size),
        }

    def comparison_score(self, outputs: Tensor, y: Tensor) -> Tensor:
        return (outputs.argmax(1) == y).to(outputs.dtype).mean()

    def fit_baseline(self, x: Tensor, y: Tensor, penalty: float | None) -> Convert:
        from sklearn import dummy, ensemble, linear_model  # slow to import

        ways, counts = self.count_outputs(y), y.unique(return_counts=True)[1]
        if len(counts) == 1:
            model = dummy.DummyClassifier()
        elif penalty is not None:
            model = linear_model.LogisticRegression(C=1 / penalty, max_iter=1000)
        else:  # early stopping holds out a tenth, which needs examples of each class
            can_stop = bool(counts.min() > 1) and len(y) >= 20 * ways
            model = ensemble.HistGradientBoostingClassifier(early_stopping=can_stop, random_state=0)
        model.fit(x.numpy(), y.numpy())

        def log_probabilities(rows: Tensor) -> Tensor:
            shares = np.zeros((len(rows), ways))
            shares[:, model.classes_] = model.predict_proba(rows.numpy())
            return torch.from_numpy(shares).clamp(min=1e-9).log()

        return log_probabilities


def are_integers(y: object) -> TypeGuard[Tensor]:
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


def fit_temperature(scores: Tensor, labels: Tensor, start: float = 1.0) -> tuple[Tensor, Tensor]:
    """The divisor of the scores that minimises the cross-entropy, and that minimum.

    The labels are smoothed as Platt (1999) does, so that a few examples which are all classified
    correctly do not give certainty. A stack of score matrices gives a result for each.
    """
    doubt = 1 / (len(labels) + 2)
    scores = scores - scores.amax(-1, keepdim=True)
    own, ways = scores[..., torch.arange(len(labels)), labels], scores.shape[-1]
    aim = ((1 - doubt) * own + doubt * (scores.sum(-1) - own) / max(ways - 1, 1)).mean(-1)
    low, factor, high = (torch.full_like(aim, n) for n in (1 / _WIDEST, 1 / start, _WIDEST))
    # The loss is convex in the factor. A Newton step that leaves the bracket becomes a bisection.
    for _ in range(_MOST_NEWTON_STEPS):
        terms = (factor[..., None, None] * scores).exp_()
        totals = terms.sum(-1)
        means, squares = (terms.mul_(scores).sum(-1) / totals for _ in range(2))
        slope, curvature = means.mean(-1) - aim, (squares - means.square()).mean(-1)
        loss, step = totals.log().mean(-1) - factor * aim, slope / curvature.clamp(min=1e-30)
        low, high = low.where(slope > 0, factor), factor.where(slope > 0, high)
        tried, factor = factor, (factor - step).clamp(low, high)
        if (is_done := (factor - tried).abs() < 3e-3 * tried).all():
            break
        factor = factor.where(is_done | ((low < factor) & (factor < high)), (low * high).sqrt())
    return 1 / factor, loss + slope * (factor - tried) / 2
