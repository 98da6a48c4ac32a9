"""Calling a user's loss or objective on a model with given weights."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import listing
from metalearn.core.scope import current_scope
from metalearn.core.targets import target_of
from metalearn.core.task import Task, are_labels
from metalearn.core.trees import map_tensors
from metalearn.learner.bound_model import BoundModel
from metalearn.learner.losses import (
    Loss,
    Objective,
    Outcome,
    named_losses,
    scores_in,
    total,
)
from metalearn.learner.padded_losses import WithoutPadding
from metalearn.learner.watching import LossWatcher
from metalearn.nn.head import Head

log = logging.getLogger(__name__)


class Scorer:
    """Scores one algorithm's model.

    Attributes:
        head: The model's head, once the algorithm has asked for it.
    """

    # Without a __dict__, so that a change here does not look like one that needs a new trace.
    __slots__ = ("_has_warned", "head")

    def __init__(self) -> None:
        self.head: Head | None = None
        self._has_warned = False

    def score(
        self,
        model: torch.nn.Module,
        norm: str,
        functions: tuple[Loss | None, Objective | None],
        weights: Mapping[str, Tensor],
        x: Any,
        y: Any,
        *,
        with_accuracy: bool = True,
    ) -> Outcome:
        """``functions`` holds a loss or an objective, and ``None`` for the other."""
        (loss, objective), scope = functions, current_scope()
        is_real = (scope.real_rows or {}).get(id(y))
        watcher = LossWatcher(y)
        with BoundModel(model, norm, weights, x, self.head) as bound:
            if scope.ways is not None and are_labels(y):
                watcher.own_classes = partial(_own_classes, model, bound, y, scope.ways)
            if loss is not None:
                prediction = bound(x)
                ways = None if scope.task is None else scope.task.ways
                if isinstance(outputs := scores_in(prediction), Tensor):
                    target_of(y, ways).check_outputs(outputs)
                with watcher, nullcontext() if is_real is None else WithoutPadding(is_real):
                    result = loss(prediction, y)
            elif objective is not None:
                with watcher:
                    result = objective(bound, x, y, scope.extras)
        if watcher.read and not self._has_warned:
            self._warn_of_start_weights(_replaced(model, weights, watcher.read))
        losses = named_losses(result)
        metrics = {f"loss/{name}": value for name, value in losses.items() if len(losses) > 1}
        metrics["loss"] = total(losses)
        if not with_accuracy:
            return Outcome(losses=losses, metrics={})
        scores = scores_in(bound.prediction)
        if watcher.own_classes and watcher.classifications and getattr(scores, "ndim", 0) == 2:
            scores = scores[:, : watcher.own_classes(scores, y)]
        metrics |= target_of(y).metrics(scores, y, watcher.classifications, is_real)
        return Outcome(losses=losses, metrics=map_tensors(Tensor.detach, metrics))

    def _warn_of_start_weights(self, names: list[str]) -> None:
        if not names:
            return
        self._has_warned = True
        log.warning(
            "Warning: the loss reads %s from the original model, so it sees the start weights and "
            "not the adapted ones. For the adapted ones, write objective=fn(model, x, y, extras) "
            "and use that model, or model.weights. If you mean the start weights, as in a "
            "proximal term, use model.start_weights there.",
            listing(names),
        )


def _own_classes(
    model: torch.nn.Module, bound: BoundModel, y: Tensor, ways: int, scores: Tensor, labels: Tensor
) -> int:
    """The columns that count: the task's own, if these are the scores of a wider fixed head."""
    prediction, width = scores_in(bound.prediction), scores.shape[1]
    if width <= ways or (getattr(prediction, "shape", None), y.shape) != (
        scores.shape,
        labels.shape,
    ):
        return width
    if any(bound.weights[name].shape != own.shape for name, own in model.named_parameters()):
        return width  # the algorithm has made a head for a purpose of its own
    scope = current_scope()
    known = torch.cat([y, *(t for t in _targets(scope.task) if are_labels(t))])
    # Labels beyond the ways number the classes of a whole data set. A trace fails on those.
    return ways if scope.is_traced or known.max() < ways else width


def _targets(task: Task | None) -> tuple[Any, ...]:
    return () if task is None else (task.support_y, task.query_y)


def _replaced(model: torch.nn.Module, weights: Mapping[str, Tensor], read: set[int]) -> list[str]:
    """Of the parameters with these ids, the names of those that have fast weights."""
    return [
        name
        for name, own in model.named_parameters()
        if id(own) in read and (fast := weights.get(name, own)) is not own and fast.requires_grad
    ]
