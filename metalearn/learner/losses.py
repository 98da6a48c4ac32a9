"""A user's loss: what it may return, and how torch's losses inside it treat a task."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from metalearn.core.errors import invalid
from metalearn.core.kernels import exact_kernels, kernels_suspended
from metalearn.core.modes import TorchFunction
from metalearn.core.stand_ins import StandIns, at_least_float32
from metalearn.core.targets import LossCall
from metalearn.core.trees import outline

# Torch hands these to a mode with two positional arguments, and the rest by name.
_CLASSIFICATION: tuple[TorchFunction, ...] = (F.cross_entropy, F.nll_loss)
_ELEMENTWISE: tuple[TorchFunction, ...] = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
)
_ELEMENTWISE_MODULES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
_REDUCTIONS: tuple[TorchFunction, ...] = (Tensor.mean, torch.mean, Tensor.sum, torch.sum)

Losses: TypeAlias = Tensor | Mapping[str, Tensor]
#: ``loss(prediction, y)``
Loss: TypeAlias = Callable[..., Losses]
#: ``objective(model, x, y, extras)``, where ``model`` is bound to the current weights
Objective: TypeAlias = Callable[[Any, Any, Any, Any], Losses]


def named_losses(result: Losses) -> dict[str, Tensor]:
    losses: Any = result if isinstance(result, Mapping) and result else {"loss": result}
    for name, loss in losses.items():
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise invalid(f"The loss {name!r}", outline(loss), "a scalar tensor, such as a mean")
    return {name: loss.reshape(()) if loss.ndim else loss for name, loss in losses.items()}


def total(losses: Mapping[str, Tensor]) -> Tensor:
    first, *rest = losses.values()
    return sum(rest, first)


def scores_in(output: object) -> Any:
    """The ``logits`` of a structured output; any other output as it is."""
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)


def as_metric(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor) and value.dtype is torch.float32 and not value.requires_grad:
        return value
    return at_least_float32(torch.as_tensor(value).detach())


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


class LossCalls:
    """Stands in for torch's classification losses during one call of a user's loss.

    Attributes:
        seen: Their arguments, which tell the accuracy which labels count.
        columns: For scores and labels of these shapes, only so many first columns count.
    """

    def __init__(self) -> None:
        self.seen: list[LossCall] = []
        self.columns: dict[tuple[torch.Size, torch.Size], int] = {}

    def stand_ins(self) -> StandIns:
        return {loss: partial(self._call, loss) for loss in _CLASSIFICATION}

    def around(self, loss: Loss, is_real: Tensor | None) -> AbstractContextManager[None]:
        """The context to call a loss in. ``is_real`` flags the rows that are not padding."""
        if is_real is None and (loss in _ELEMENTWISE or type(loss) in _ELEMENTWISE_MODULES):
            return kernels_suspended()  # it calls nothing that has a stand-in
        own = self.stand_ins()
        return exact_kernels(own if is_real is None else _without_padding(is_real, own))

    def _call(self, loss: TorchFunction, scores: Tensor, labels: Tensor, **options: Any) -> Tensor:
        if not labels.is_floating_point():
            if columns := self.columns.get((scores.shape, labels.shape)):
                scores = scores[:, :columns]
                scores = scores.log_softmax(1) if loss is F.nll_loss else scores
                if options["weight"] is not None:
                    options["weight"] = options["weight"][:columns]
            is_reduced = options["reduction"] != "none"
            self.seen.append(LossCall(scores, labels, options["ignore_index"], is_reduced))
        return loss(scores, labels, **options)


def _without_padding(is_real: Tensor, stand_ins: StandIns) -> StandIns:
    """Leave the rows where ``is_real`` is false out of torch's losses and of whole means and sums.

    The caller must check that a loss does nothing else with its rows.
    """

    def by_row(like: Tensor) -> Tensor:
        return is_real.reshape(-1, *[1] * (like.ndim - 1))

    def reduced(values: Tensor, reduction: str) -> Tensor:
        summed = (values * by_row(values)).sum()
        return summed if reduction == "sum" else summed / (is_real.sum() * values[0].numel())

    def reduce(function: TorchFunction, values: Tensor, *args: object, **kwargs: object) -> Tensor:
        if args or kwargs or values.shape[:1] != is_real.shape:
            return function(values, *args, **kwargs)
        return reduced(values, function.__name__)

    def score(loss: TorchFunction, outputs: Tensor, y: Tensor, **options: Any) -> Tensor:
        run = stand_ins.get(loss, loss)
        if outputs.shape[:1] != is_real.shape:
            return run(outputs, y, **options)
        if loss in _CLASSIFICATION and not y.is_floating_point():
            return run(outputs, y.where(by_row(y), options["ignore_index"]), **options)
        each = run(outputs, y, **options | {"reduction": "none"})
        return each if options["reduction"] == "none" else reduced(each, options["reduction"])

    losses: StandIns = {loss: partial(score, loss) for loss in (*_CLASSIFICATION, *_ELEMENTWISE)}
    return losses | {function: partial(reduce, function) for function in _REDUCTIONS}
