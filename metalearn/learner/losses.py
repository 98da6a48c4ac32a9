"""What a loss, an objective and a model's output may be."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from metalearn.core.errors import InputError

Losses: TypeAlias = Tensor | Mapping[str, Tensor]
#: ``loss(prediction, y)``
Loss: TypeAlias = Callable[..., Losses]
#: ``objective(model, x, y, extras)``, where ``model`` is bound to the current weights
Objective: TypeAlias = Callable[[Any, Any, Any, Any], Losses]


class TooFewOutputs(InputError):
    """The model scores fewer classes than the task has."""

    outputs = 0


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


def require_score_for_each_class(prediction: Any, ways: int | None) -> None:
    # One output can stand for two classes, as in logistic regression.
    is_scores = isinstance(prediction, Tensor) and prediction.ndim == 2
    if ways is not None and is_scores and max(prediction.shape[1], 2) < ways:
        error = TooFewOutputs(
            f"The task has {ways} ways, but the model gives {prediction.shape[1]} outputs. Use "
            f"no more ways than it was trained with, or train a model with {ways} outputs."
        )
        error.outputs = prediction.shape[1]
        raise error


def as_metric(value: Tensor | float) -> Tensor:
    metric = torch.as_tensor(value).detach()
    return metric.to(torch.promote_types(metric.dtype, torch.float32))
