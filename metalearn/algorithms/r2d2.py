"""R2-D2 (Bertinetto, Henriques, Torr and Vedaldi, 2019; arXiv:1805.08136)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from metalearn import Algorithm, InputError


class R2D2(Algorithm):
    """Fits the head by ridge regression on the body's features, in closed form.

    It learns the body, the ridge, and a scale and a bias on the output. For classes, the head has
    a row for each of the task's.

    Args:
        ridge: The initial strength of the penalty. By default 10 for classes, and 1 in regression.
            The authors start at 50, on far wider features.
        scale: The initial factor on the output, with the same defaults.
        freeze: Patterns of the parameters that do not train.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        ridge: float | None = None,
        scale: float | None = None,
        freeze: Sequence[str] = (),
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        given = {n: value for n, value in (("ridge", ridge), ("scale", scale)) if value is not None}
        self.require_arguments("positive number", **given)
        self._starts = ridge, scale
        self.find_head().require_linear(with_bias=True)
        like = self.find_head().layer.weight
        self.log_factors = torch.nn.Parameter(like.new_zeros(2))  # on the ridge and the scale
        self.bias = torch.nn.Parameter(like.new_zeros(()))
        self.freeze_parameters(freeze)

    def adapt(
        self, x: Any, y: Any, *, steps: int | None = None, ways: int | None = None
    ) -> dict[str, Tensor]:
        if not isinstance(y, Tensor):
            raise InputError("R2D2 regresses on the targets, so they must be one tensor.")
        target = (head := self.find_head()).target(y, ways)
        targets = target.as_matrix(y)
        blank = dict(self.model.named_parameters()) | head.zeros(targets.shape[1])
        if steps == 0:
            return blank
        features = head.features(lambda: self.loss(blank, x, y))
        ridge, scale = (
            (start or (1 if target.is_continuous else 10)) * factor
            for start, factor in zip(self._starts, self.log_factors.exp(), strict=True)
        )
        with torch.autocast(features.device.type, enabled=False):
            with_ones = torch.cat([features, torch.ones_like(features[:, :1])], 1)
            fit = scale * _ridge_fit(with_ones, targets.to(features.dtype), ridge)
        return blank | head.weights(fit[:-1].T, fit[-1] + self.bias)


def _ridge_fit(x: Tensor, y: Tensor, ridge: Tensor) -> Tensor:
    """By the Woodbury identity, the system has the size of the smaller side of ``x``."""
    diagonal = ridge * torch.eye(min(x.shape), dtype=x.dtype, device=x.device)
    if len(x) <= x.shape[1]:
        return x.T @ (torch.linalg.inv_ex(x @ x.T + diagonal).inverse @ y)
    return torch.linalg.inv_ex(x.T @ x + diagonal).inverse @ (x.T @ y)
