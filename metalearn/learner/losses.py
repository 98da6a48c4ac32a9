"""Calling a user's loss or objective, and refusing the ways it can be wrong in silence."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from metalearn.core.errors import InputError
from metalearn.core.trees import tensors_in

Losses: TypeAlias = Tensor | Mapping[str, Tensor]
#: ``loss(prediction, y)``
Loss: TypeAlias = Callable[..., Losses]
#: ``objective(model, x, y, extras)``, where ``model`` is bound to the current weights
Objective: TypeAlias = Callable[[Callable[..., Any], Any, Any, Any], Losses]

_ELEMENTWISE_LOSSES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
_ARITHMETIC = frozenset({"sub", "subtract", "__sub__", "__rsub__", "add", "mul", "div"})


def named_losses(result: Losses) -> dict[str, Tensor]:
    losses = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if not losses:
        raise InputError("The objective returned no losses. Return a tensor or a dict of them.")
    for name, loss in losses.items():
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"has shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"is {loss!r}"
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
        raise InputError(
            f"The task has {ways} ways, but the model gives {prediction.shape[1]} outputs. Use "
            f"no more ways than it was trained with, or train a model with {ways} outputs."
        )


def accuracy(prediction: Any, y: Any) -> Tensor | None:
    """The share of right answers, where ``prediction`` scores the classes that ``y`` numbers."""
    if not (isinstance(prediction, Tensor) and isinstance(y, Tensor)) or y.is_floating_point():
        return None
    if prediction.ndim < 2 or prediction.shape[1] < 2 or prediction[:, 0].shape != y.shape:
        return None
    return (prediction.argmax(1) == y).to(torch.promote_types(prediction.dtype, torch.float)).mean()


class RefuseBroadcast(TorchFunctionMode):
    """Stops (n, 1) predictions from meeting (n,) targets, which compares every pair."""

    def __init__(self, targets: Any) -> None:
        super().__init__()
        self.target_shapes = {target.shape for target in tensors_in(targets)}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _ELEMENTWISE_LOSSES or name in _ARITHMETIC:
            operands = [arg for arg in args[:2] if isinstance(arg, Tensor) and arg.ndim]
            if len(operands) == 2 and operands[0].shape != operands[1].shape:
                self._check(name, *sorted(operands, key=lambda operand: not operand.requires_grad))
        return func(*args, **(kwargs or {}))

    def _check(self, name: str, prediction: Tensor, target: Tensor) -> None:
        is_outer_product = (
            prediction.requires_grad
            and not target.requires_grad
            and target.shape in self.target_shapes
            and target.numel() > 1
            and ((*prediction.shape, 1) == target.shape or prediction.shape == (*target.shape, 1))
        )
        if is_outer_product or name in _ELEMENTWISE_LOSSES:
            raise InputError(
                f"Predictions of shape {tuple(prediction.shape)} meet targets of shape "
                f"{tuple(target.shape)} in the loss, and would be broadcast. Give both the same "
                "shape, for example with unsqueeze(-1)."
            )
