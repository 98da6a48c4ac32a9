"""The result of an algorithm on one task."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from metalearn.core.trees import map_tensors
from metalearn.learner.losses import Losses, accuracy, named_losses, total


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What an algorithm makes of one task.

    Attributes:
        losses: Named scalars. Their sum is the objective that the outer loop minimises.
        metrics: Scalars to log. ``"loss"`` must be the query loss after adaptation.
        buffers: New values for the algorithm's buffers, by name. They are averaged over tasks.
    """

    losses: dict[str, Tensor]
    metrics: dict[str, Tensor]
    buffers: dict[str, Tensor] = field(default_factory=dict)


def outcome_of(result: Losses, prediction: Any, y: Any) -> Outcome:
    losses = named_losses(result)
    metrics = {f"loss/{name}": loss for name, loss in losses.items() if len(losses) > 1}
    metrics["loss"] = total(losses)
    if (share := accuracy(prediction, y)) is not None:
        metrics["accuracy"] = share
    return Outcome(losses=losses, metrics=map_tensors(Tensor.detach, metrics))
