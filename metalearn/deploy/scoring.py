"""How well a predictor's answers agree with known labels or targets."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing
from metalearn.deploy.support import matched_to_classes

log = logging.getLogger(__name__)

_CONFIDENCE_BINS = 10
_MOST_NAMED_CLASSES, _MOST_CLASSES_WITH_COUNTS = 200, 30


def class_scores(
    probabilities: Tensor, labels: list[str], classes: Sequence[str]
) -> tuple[dict[str, Any], Tensor]:
    """The scores, and for each input whether its label is one of the classes."""
    labels = matched_to_classes(labels, classes)
    if others := sorted(set(labels) - set(classes)):
        log.warning("Warning: the predictor has no class %s, so those are errors.", listing(others))
    numbers = {name: number for number, name in enumerate([*classes, *others])}
    truth, size = torch.tensor([numbers[label] for label in labels]), len(numbers)
    confidence, predicted = probabilities.double().max(1)
    confusion = (truth * size + predicted).bincount(minlength=size * size).view(size, size)
    is_right = (predicted == truth).double()
    bins = (confidence * _CONFIDENCE_BINS).long().clamp(max=_CONFIDENCE_BINS - 1)
    rows = zip(numbers, confusion.sum(1).tolist(), confusion.diagonal().tolist(), strict=True)
    scores = {
        "count": len(labels),
        "accuracy": is_right.mean().item(),
        "ece": bins.bincount(is_right - confidence).abs().sum().item() / len(labels),
        "per_class": {
            name: {"count": count, "accuracy": right / count if count else None}
            for name, count, right in rows
        },
        "confusion": confusion.tolist(),
    }
    return scores, truth < len(classes)


def novelty_scores(novelty: Tensor, unknown: Tensor, is_known: Tensor) -> dict[str, float | None]:
    """A figure is ``None`` if there are no inputs to measure it on."""
    known, novel = novelty[is_known].sort().values, novelty[~is_known]
    ranks = torch.searchsorted(known, novel) + torch.searchsorted(known, novel, right=True)
    figures = {
        "false_alarm_rate": unknown[is_known].double().mean(),
        "detection_rate": unknown[~is_known].double().mean(),
        "novelty_auroc": ranks.double().mean() / (2 * len(known)),
    }
    return {name: None if value.isnan() else value.item() for name, value in figures.items()}


def value_scores(
    values: Tensor, targets: Tensor, lower: Tensor | None, upper: Tensor | None
) -> dict[str, Any]:
    if values.numel() != targets.numel():
        raise InputError(
            f"Each input has {targets[0].numel()} targets, but {values[0].numel()} are predicted."
        )
    errors, coverage = values.double().flatten() - targets.flatten(), None
    if lower is not None and upper is not None:
        targets = targets.reshape(lower.shape)
        coverage = ((lower <= targets) & (targets <= upper)).double().mean().item()
    return {
        "count": len(values),
        "mse": errors.square().mean().item(),
        "mae": errors.abs().mean().item(),
        "coverage": coverage,
    }


def confusion_picture(scores: Mapping[str, Any]) -> Any:
    """Each row is shaded by its shares, so that small classes show as well as large ones."""
    from matplotlib.figure import Figure  # slow to import

    counts, size = torch.tensor(scores["confusion"]), len(scores["per_class"])
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    has_counts = size <= _MOST_CLASSES_WITH_COUNTS
    inches = 4 + min(size, _MOST_NAMED_CLASSES) * (0.3 if has_counts else 0.12)
    figure = Figure(figsize=(inches, inches), layout="constrained")
    title = f"{scores['accuracy']:.1%} of {scores['count']} are correct"
    axes = figure.add_subplot(title=title, xlabel="predicted class", ylabel="true class")
    axes.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1, interpolation="nearest")
    if size <= _MOST_NAMED_CLASSES:
        # With their numbers, since the font lacks some scripts.
        names = [f"{' '.join(n.split()):.28} ({at})" for at, n in enumerate(scores["per_class"], 1)]
        style: Any = {"fontsize": 8 if has_counts else 6, "parse_math": False}
        axes.set_xticks(range(size), names, rotation=90, **style)
        axes.set_yticks(range(size), names, **style)
    for row, column in counts.nonzero().tolist() if has_counts else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(int(counts[row, column])), c=colour, ha="center", va="center")
    return figure
