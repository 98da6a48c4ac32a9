"""A loss over examples, some of which are only padding."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ELEMENTWISE = (
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss),
    *(F.binary_cross_entropy, F.binary_cross_entropy_with_logits),
)
_REDUCTIONS = {Tensor.mean: "mean", torch.mean: "mean", Tensor.sum: "sum", torch.sum: "sum"}


class WithoutPadding(TorchFunctionMode):
    """Leaves the rows where ``is_real`` is false out of torch's losses and of whole means and sums.

    Whether that is all that a loss does with its rows is for the caller to check.
    """

    def __init__(self, is_real: Tensor) -> None:
        super().__init__()
        self._is_real = is_real

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, is_classes = kwargs or {}, func in (F.cross_entropy, F.nll_loss)
        if func in _REDUCTIONS and len(args) == 1 and not kwargs and self._has_rows(args[0]):
            return self._reduced(args[0], _REDUCTIONS[func])
        if not (is_classes or func in _ELEMENTWISE) or not self._has_rows(args[0]):
            return func(*args, **kwargs)
        if is_classes and not args[1].is_floating_point():
            labels = args[1].where(by_row(self._is_real, args[1]), kwargs["ignore_index"])
            return func(args[0], labels, **kwargs)
        if kwargs["reduction"] == "none":
            return func(*args, **kwargs)
        return self._reduced(func(*args, **kwargs | {"reduction": "none"}), kwargs["reduction"])

    def _has_rows(self, values: Tensor) -> bool:
        return values.shape[:1] == self._is_real.shape

    def _reduced(self, values: Tensor, reduction: str) -> Tensor:
        total = (values * by_row(self._is_real, values)).sum()
        return total if reduction == "sum" else total / (self._is_real.sum() * values[0].numel())


def by_row(flags: Tensor, like: Tensor) -> Tensor:
    return flags.reshape(-1, *[1] * (like.ndim - 1))
