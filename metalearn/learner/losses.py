"""What a loss and an objective may return, and the ``Outcome`` of one task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from metalearn.core.errors import InputError

Losses: TypeAlias = Tensor | Mapping[str, Tensor]
#: ``loss(prediction, y)``
Loss: TypeAlias = Callable[..., Losses]
#: ``objective(model, x, y, extras)``, where ``model`` is bound to the current weights
Objective: TypeAlias = Callable[[Any, Any, Any, Any], Losses]


def named_losses(result: Losses) -> dict[str, Tensor]:
    losses = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if not losses:
        raise InputError("The objective returned no losses. Return a tensor or a dict of them.")
    for name, loss in losses.items():
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = (
                f"has shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"is {loss!r:.60}"
            )
            raise InputError(
                f"The loss {name!r} {got}, but must be a scalar tensor. Reduce it with .mean()."
            )
    return {name: loss.reshape(()) if loss.ndim else loss for name, loss in losses.items()}


def total(losses: Mapping[str, Tensor]) -> Tensor:
    first, *rest = losses.values()
    return sum(rest, first)


def scores_in(output: Any) -> Any:
    """The ``logits`` of a structured output; any other output as it is."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)


def as_metric(value: Tensor | float) -> Tensor:
    metric = torch.as_tensor(value).detach()
    return metric.to(torch.promote_types(metric.dtype, torch.float32))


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
