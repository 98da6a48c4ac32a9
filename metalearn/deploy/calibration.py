"""Holding out support examples, and a novelty threshold from their scores."""

import logging
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError

log = logging.getLogger(__name__)


def novelty_threshold(held_out: Tensor, false_alarm_rate: float) -> float:
    """The conformal threshold, which a new input like the held-out ones exceeds at that rate.

    With n held-out scores, the rate is a multiple of 1 / (n + 1), and cannot be less.
    """
    if not 0 < false_alarm_rate < 1:
        raise InputError(f"The false-alarm rate must be between 0 and 1, not {false_alarm_rate}.")
    if not (count := len(held_out)):
        raise InputError(
            "The novelty threshold comes from held-out examples, but every class had only one. "
            "Make the predictor again with two or more of each."
        )
    above = max(math.floor(false_alarm_rate * (count + 1)), 1)
    log.log(
        logging.WARNING if 1 / (count + 1) > false_alarm_rate else logging.INFO,
        "The threshold comes from %d held-out examples, and marks %.1f%% of inputs like them as "
        "unknown. It marks more of those that differ from the support set, and with few examples "
        "it can miss inputs of other classes.",
        *(count, 100 * above / (count + 1)),
    )
    return held_out.topk(above).values[-1].item()


def rank_in_class(labels: Tensor) -> Tensor:
    """For each example, how many earlier ones have its label."""
    ordered, order = labels.sort(stable=True)
    return (torch.arange(len(labels)) - torch.searchsorted(ordered, ordered))[order.argsort()]


def can_be_held_out(labels: Tensor) -> Tensor:
    """An example can be, if its class has another."""
    return labels.bincount()[labels] > 1


def report_held_out(scores: Tensor, labels: Tensor) -> None:
    if len(labels):
        right = int((scores.argmax(1) == labels).sum())
        log.info(
            "Held out in turn, %d of %d examples are classified correctly.", right, len(labels)
        )
    else:
        warn_uncalibrated("no class has a second example to hold out")


def warn_uncalibrated(reason: str) -> None:
    log.warning("Warning: the probabilities are not calibrated: %s.", reason.rstrip("."))


def originals(features: Tensor, labels: Tensor) -> Tensor:
    """For each example, the first that has its label and, up to rounding, its features."""
    direction = torch.randn(features.shape[1], generator=torch.Generator().manual_seed(0))
    order = (features.double() @ direction.double()).argsort()
    order = order[labels[order].argsort(stable=True)]
    x, y = features[order], labels[order]
    is_new = (x.diff(dim=0).norm(dim=1) > 1e-4 * x[1:].norm(dim=1)) | (y.diff() != 0)
    groups = F.pad(is_new.cumsum(0), (1, 0))
    first = torch.zeros_like(order).scatter_reduce(0, groups, order, "amin", include_self=False)
    return first[groups][order.argsort()]
