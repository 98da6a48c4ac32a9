"""Several labels: an example has any number of them, or none."""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from typing import ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError, quoted
from metalearn.core.names import label_names, numbered_labels
from metalearn.core.targets.base import Answers, Convert, Given, Label, LossCall, Support
from metalearn.core.targets.categories import Categories, average_precision, novelty_scores
from metalearn.core.targets.classes import Classes
from metalearn.core.wording import setting

log = logging.getLogger(__name__)

_USUAL_SEPARATORS = ";|,"
#: The slope and the offset that turn a ridge head's score into log-odds, before calibration.
_RIDGE_SLOPE, _RIDGE_OFFSET = 8.0, -3.0
#: The precisions of the priors on calibration's factor and shift: of all labels, then of each.
_SHARED_PRIOR, _OWN_PRIOR = (1.0, 1.0), (25.0, 2.0)
#: A label's threshold also counts the average label's held-out results, this many times.
_POOLING = 3.0
_LEAST_FACTOR, _MOST_NEWTON_STEPS, _THRESHOLDS_TRIED = 0.02, 50, 100


@dataclass(frozen=True)
class Labels(Categories):
    """Boolean targets with a column for each label. An output is one label's log-odds.

    Attributes:
        separator: What joins an example's labels in a table's cell.
        slopes, offsets: A predictor's calibration of each label's output, or one for all.
        thresholds: The probability from which each label is predicted, or one for all.
    """

    needs_calibration, name_weights = True, (0.0, 0.4, 0.8)
    comparison_metric, penalties = "map", (10.0, 1.0, 0.1, 0.01, 0.001)
    linear_baselines: ClassVar = dict.fromkeys(("inputs", "features"), "logistic_regression")

    separator: str = ";"
    slopes: Sequence[float] = (1.0,)
    offsets: Sequence[float] = (0.0,)
    thresholds: Sequence[float] = (0.5,)

    @classmethod
    def asked_by(cls, y: Collection[object], separator: str | None) -> Self | None:
        """The target of a user's labels if they are lists or have a separator, else ``None``."""
        if separator is not None:
            return cls(separator=_checked(separator))
        if not _has_lists(y):
            _warn_if_joined(y)
            return None
        names = "".join(set(chain(*label_sets(y, None))))
        return cls(separator=next((s for s in _USUAL_SEPARATORS if s not in names), "\t"))

    def count_outputs(self, y: Tensor) -> int:
        return y.shape[-1]

    def as_matrix(self, y: Tensor) -> Tensor:
        return y.float() - 0.5

    @staticmethod
    def loss(outputs: Tensor, y: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs[:, : y.shape[1]], y.to(outputs.dtype))

    def residuals(self, outputs: Tensor, y: Tensor) -> Tensor:
        return y.to(outputs.dtype) - outputs.sigmoid()

    def in_shared_head(self, y: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        return ids, y  # the task does not say which other labels its examples have

    def metrics(
        self, outputs: object, y: object, calls: Sequence[LossCall], is_real: Tensor | None
    ) -> dict[str, Tensor]:
        if not (isinstance(outputs, Tensor) and isinstance(y, Tensor) and outputs.ndim == 2):
            return {}
        if (scores := outputs[:, : y.shape[1]]).shape != y.shape:
            return {}
        scores = scores.detach().to(torch.promote_types(scores.dtype, torch.float32))
        if is_real is not None:
            scores, y = scores.where(is_real[:, None], -torch.inf), y & is_real[:, None]
        micro_f1 = _f1((scores > 0).flatten().to(scores.dtype), y.flatten())
        return {"map": self.comparison_score(scores, y), "micro_f1": micro_f1}

    def describe(self) -> dict[str, object]:
        return {"has_classes": True, "label_separator": self.separator}

    def to_file(self) -> dict[str, object]:
        calibration = {name: self._for_each(name) for name in ("slopes", "offsets", "thresholds")}
        return super().to_file() | {"label_separator": self.separator, "calibration": calibration}

    def to_export(self) -> dict[str, object]:
        return super().to_export() | {"thresholds": self._for_each("thresholds")}

    def reading_options(self) -> dict[str, str]:
        return {"label_separator": self.separator}

    def read_support(self, y: Given, known: Sequence[str], encode: Convert) -> Support:
        sets = label_sets(y, self.separator)
        if sets and not (known or any(sets)):
            raise InputError("No example has a label. Give examples of two or more labels.")
        if known and not any(sets):
            return self.named(list(known)), _as_members(sets, [], len(known))
        names, numbers = numbered_labels(list(chain(*sets)), known)
        order = list(range(len(names)))
        if not known and all(map(str.isdecimal, names)):  # as a matrix has its columns
            order.sort(key=lambda place: len(names[place]))
        members = _as_members(sets, numbers.tolist(), len(names))
        return self.named([names[place] for place in order]), members[:, order]

    def are_given(self, y: np.ndarray) -> np.ndarray:
        return np.ones(len(y), bool)

    def has_rows(self, y: Tensor) -> bool:
        return y.ndim == 2

    def members(self, y: Tensor) -> Tensor:
        return y

    def from_members(self, members: Tensor) -> tuple[Tensor, Tensor]:
        return members.new_ones(len(members)), members

    def strata(self, y: Tensor) -> Tensor:
        return torch.zeros(len(y), dtype=torch.long)

    def can_be_held_out(self, y: Tensor) -> Tensor:
        return _can_be_calibrated(y).any().repeat(len(y))

    def nearest_mean(
        self, features: Tensor, y: Tensor, scale: float | Tensor
    ) -> tuple[Tensor, Tensor]:
        """The squared distance to the examples without the label, minus that to those with it."""
        sides = torch.stack([y, ~y]).to(features.dtype).mT
        counts = sides.sum(2, keepdim=True)
        means = sides @ features / counts.clamp(min=1)
        (weight, other), (square, other_square) = means, means.square().sum(2)
        # A label that every example has, or none, scores by its count alone.
        has_both, odds = (counts > 0).all(0), ((counts[0] + 0.5) / (counts[1] + 0.5)).log()
        bias = (scale * (other_square - square)).where(has_both[:, 0], odds[:, 0])
        return (2 * scale * (weight - other)).where(has_both, 0), bias

    def for_regression_scores(self) -> Self:
        return replace(self, slopes=[_RIDGE_SLOPE], offsets=[_RIDGE_OFFSET], thresholds=[0.5])

    def calibrated(self, scores: Tensor, y: Tensor) -> Self:
        """Platt's scaling for all labels together, and then for each, with that as its prior."""
        if not (is_usable := _can_be_calibrated(y)).any():
            return self
        logits, aims = self._calibration_data(scores.double(), y)
        shared = _platt_scaling(logits.reshape(1, -1), aims.flatten(), _SHARED_PRIOR)
        factors, shifts = torch.ones(y.shape[1]).double(), torch.zeros(y.shape[1]).double()
        own = _platt_scaling(shared[0] * logits.T + shared[1], aims.T, _OWN_PRIOR)
        factors[is_usable], shifts[is_usable] = own
        slopes = factors * shared[0] * torch.tensor(self.slopes)
        offsets = factors * (shared[0] * torch.tensor(self.offsets) + shared[1]) + shifts
        thresholds = _thresholds((slopes * scores + offsets).sigmoid(), y, is_usable)
        found = slopes.tolist(), offsets.tolist(), thresholds.tolist()
        return type(self)(self.ways, self.names, self.separator, *found)

    def calibrated_losses(self, candidates: Tensor, y: Tensor) -> Tensor:
        logits, aims = self._calibration_data(candidates, y)
        logits, aims = logits.flatten(1), aims.flatten()
        factors, shifts = _platt_scaling(logits, aims, _SHARED_PRIOR)
        logits = torch.addcmul(shifts.unsqueeze(1), factors.unsqueeze(1), logits)
        return F.softplus(logits).mean(1) - logits @ aims / len(aims)

    def scores_by_class(self, outputs: Tensor, y: Tensor) -> Tensor:
        return average_precision(outputs.T, y.T)

    def decode(self, outputs: Tensor, to_units: Convert) -> Tensor:
        return self._logits(outputs).sigmoid()

    def chosen_labels(self, probabilities: Tensor) -> list[list[str]]:
        rows = self._chosen(probabilities).tolist()
        return [list(compress(self.names or [], row)) for row in rows]

    def as_cell(self, label: Label) -> str:
        return self.separator.join(label)

    def score_answers(self, answers: Answers, y: Given) -> dict[str, object]:
        sets, classes = label_sets(y, self.separator), self.names or []
        names, numbers = self.numbered(list(chain(*sets)))
        # Labels that the predictor lacks score 0. They are only counted, so they share a column.
        truth = _as_members(sets, numbers.clamp(max=len(classes)).tolist(), len(classes) + 1).T
        truth, has_other, others = truth[:-1], truth[-1], len(names) - len(classes)
        chosen, missed = self._chosen(answers.outputs).T, int((numbers >= len(classes)).sum())
        f1, counts = _f1(chosen.double(), truth), truth.sum(1)
        precisions = average_precision(answers.outputs.T.double(), truth)
        keys = "count", "threshold", "f1", "average_precision"
        columns = counts.tolist(), self._for_each("thresholds"), f1.tolist(), precisions.tolist()
        rows = (dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True))
        return {
            "count": len(sets),
            "micro_f1": _f1(chosen.flatten().double(), truth.flatten(), missed).item(),
            "macro_f1": f1.sum().item() / max(int((truth | chosen).any(1).sum()) + others, 1),
            "map": precisions.sum().item() / max(int(counts.count_nonzero()) + others, 1),
            "per_class": dict(zip(classes, rows, strict=True)),
            **novelty_scores(answers, truth.any(0) | ~has_other),
        }

    def comparison_score(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The mean is over the labels that some query has."""
        return self.scores_by_class(outputs, y).sum() / y.any(0).sum().clamp(min=1)

    def fit_baseline(self, x: Tensor, y: Tensor, penalty: float | None) -> Convert:
        """One model for each label, against the rest."""
        models = [Classes(2).fit_baseline(x, column.long(), penalty) for column in y.T]
        return lambda rows: torch.cat([model(rows).diff() for model in models], 1)

    def _for_each(self, field: str) -> list[float]:
        return np.broadcast_to(vars(self)[field], self.ways or 1).tolist()

    def _logits(self, scores: Tensor) -> Tensor:
        return scores * scores.new_tensor(self.slopes) + scores.new_tensor(self.offsets)

    def _chosen(self, probabilities: Tensor) -> Tensor:
        return probabilities >= probabilities.new_tensor(self.thresholds)

    def _calibration_data(self, scores: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Log-odds and targets, smoothed as Platt (1999) does, of labels that can be calibrated."""
        logits, y = (each[..., _can_be_calibrated(y)] for each in (self._logits(scores), y))
        aims = torch.where(y, 1 - 1 / (y.sum() + 2), 1 / ((~y).sum() + 2))
        return logits, aims.to(logits)


def are_flags(y: object, ways: int | None) -> bool:
    """Whether ``y`` is boolean with a column for each label, of one task or of a batch of them."""
    if not (isinstance(y, Tensor) and y.dtype == torch.bool):
        return False
    return y.ndim == 2 if ways is None else y.ndim in (2, 3) and y.shape[-1] == ways


def read_labels(y: Given, separator: str | None) -> Sequence[Label]:
    """Each example's class, or a tuple of its labels if there are lists or a separator."""
    y = y if isinstance(y, Collection) else list(y)
    are_several = separator is not None or _has_lists(y)
    return label_sets(y, separator) if are_several else label_names(y)


def names_of(label: Label) -> Sequence[str]:
    return [label] if isinstance(label, str) else label


def label_sets(y: Given, separator: str | None) -> list[tuple[str, ...]]:
    """Each example's labels, sorted, from lists, from joined texts, or from rows of 0 and 1."""
    cells = y.tolist() if isinstance(y, Tensor) else list(y)
    rows = [_labels_in(cell, separator) for cell in cells]
    are_bits = all(map(_is_list, cells)) and len(set(map(len, rows))) == 1
    are_bits = are_bits and set(chain(*rows)) <= {"0", "1"}
    if (is_matrix := _is_matrix(y)) and not (are_bits and len(rows[0]) > 1):
        raise InputError(
            "A label must be one whole number or name. For several labels, give a list for each "
            "example, or a matrix of 0 and 1 with a column for each label."
        )
    # Lists may also name the labels 0 and 1, but then without repeats, and in one order.
    if is_matrix or (are_bits and _repeat_or_swap(rows)):
        rows = [[str(at) for at, flag in enumerate(row) if flag == "1"] for row in rows]
    return [tuple(sorted(set(row))) for row in rows]


def _repeat_or_swap(rows: list[list[str]]) -> bool:
    return any(len(set(row)) < len(row) or row == rows[0][::-1] != rows[0] for row in rows)


def _is_matrix(y: object) -> bool:
    return isinstance(y, Tensor | np.ndarray) and y.ndim > 1


def _has_lists(y: Collection[object]) -> bool:
    return _is_matrix(y) if isinstance(y, Tensor) else any(map(_is_list, y))


def _labels_in(cell: object, separator: str | None) -> list[str]:
    if isinstance(cell, str):
        cell = [cell] if separator is None else cell.split(_checked(separator))
    elif cell is None or (isinstance(cell, float) and np.isnan(cell)):
        return []
    names = label_names(cell if isinstance(cell, Iterable) and _is_list(cell) else [cell])
    return list(filter(None, map(str.strip, names)))


def _is_list(cell: object) -> bool:
    if isinstance(cell, Tensor | np.ndarray):
        return cell.ndim > 0
    return isinstance(cell, list | tuple | set | frozenset)


def _checked(separator: object) -> str:
    if not (isinstance(separator, str) and separator):
        fault = f"must be a text such as ';', not {quoted(separator)}"
        raise InputError(f"label_separator {fault}.", argument="label_separator")
    return separator


def _warn_if_joined(y: Iterable[object]) -> None:
    names = {label for label in y if isinstance(label, str)}
    for name in sorted(names):
        mark = re.search(f"[{_USUAL_SEPARATORS}]", name)
        if mark and not names.isdisjoint(map(str.strip, name.split(mark[0]))):
            fix = f"{setting('data.label_separator')} to {quoted(mark[0])}"
            log.warning(
                "Warning: %s counts as one class. If it is a list, set %s.", quoted(name), fix
            )
            return


def _as_members(sets: Sequence[Sequence[str]], numbers: list[int], ways: int) -> Tensor:
    """``numbers`` has the column of each label of each set in turn."""
    members = torch.zeros(len(sets), ways, dtype=torch.bool)
    rows = [row for row, own in enumerate(sets) for _ in own]
    members[rows, numbers] = True
    return members


def _can_be_calibrated(y: Tensor) -> Tensor:
    """While a label's only example is held out, nothing shows what the label means."""
    return y.sum(0) > 1


def _platt_scaling(logits: Tensor, aims: Tensor, prior: tuple[float, float]) -> Tensor:
    """For each row, the factor and the shift of the log-odds that fit best, by Newton's method."""
    factor, shift = logits.new_ones(len(logits)), logits.new_zeros(len(logits))
    ends = torch.stack(logits.aminmax(dim=1))
    for _ in range(_MOST_NEWTON_STEPS):
        shares = torch.addcmul(shift.unsqueeze(1), factor.unsqueeze(1), logits).sigmoid_()
        errors, spread = shares - aims, shares.addcmul_(shares, shares, value=-1)
        by_shift = errors.sum(1) + prior[1] * shift
        by_factor = errors.mul_(logits).sum(1) + prior[0] * (factor - 1)
        of_shift, mixed = spread.sum(1) + prior[1], spread.mul_(logits).sum(1)
        of_factor = spread.mul_(logits).sum(1) + prior[0]
        down = (by_factor - mixed * by_shift / of_shift) / (of_factor - mixed.square() / of_shift)
        # Held-out scores of labels that mean nothing are reversed, which a factor must not undo.
        down = down.clamp(max=factor - _LEAST_FACTOR)
        back = (by_shift - mixed * down) / of_shift
        # A full step may overshoot, so it changes the log-odds only a little or by a part of them.
        change = ((down * ends + back).abs() / (3 + (factor * ends + shift).abs() / 2)).amax(0)
        factor, shift = factor - down / change.clamp(min=1), shift - back / change.clamp(min=1)
        if change.max() < 3e-3:
            break
    return torch.stack([factor, shift])


def _thresholds(probabilities: Tensor, y: Tensor, is_usable: Tensor) -> Tensor:
    """Half of each label's best F1, which is the best threshold for calibrated probabilities.

    See Lipton, Elkan and Narayanaswamy (2014; arXiv:1402.1892).
    """
    bins = (probabilities * _THRESHOLDS_TRIED).long().clamp(max=_THRESHOLDS_TRIED - 1)
    counts = torch.zeros(_THRESHOLDS_TRIED, y.shape[1]).double()
    right, chosen = (
        counts.scatter_add(0, bins, each.double()).flip(0).cumsum(0) for each in (y, y | True)
    )
    both = torch.stack([2 * right, chosen + y.sum(0)]) * is_usable
    both = both + _POOLING * both[..., is_usable].mean(2, keepdim=True)
    return (both[0] / both[1]).amax(0) / 2


def _f1(chosen: Tensor, y: Tensor, missed: int = 0) -> Tensor:
    """Along the last axis. ``missed`` counts further positives, of which none was chosen."""
    return 2 * (chosen * y).sum(-1) / (chosen.sum(-1) + y.sum(-1) + missed).clamp(min=1)
