"""The result of an algorithm on one task."""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What an algorithm makes of one task.

    Args:
        losses: Named scalars. Their sum is the objective that the outer loop minimises.
        metrics: Scalars that training, validation and the test report. ``"loss"`` must be the
            query loss after adaptation.
        buffers: New values for the algorithm's buffers, by name. They are averaged over tasks.
    """

    losses: dict[str, Tensor]
    metrics: dict[str, Tensor]
    buffers: dict[str, Tensor] = field(default_factory=dict)
