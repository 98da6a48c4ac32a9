"""Regression."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.targets.base import Answers, Convert, Given, Support, Target


class Values(Target):
    """Real numbers. It also stands for targets that only the user's own loss understands."""

    is_continuous = True
    comparison_metric, penalties = "squared_error", (1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
    linear_baselines: ClassVar = {"inputs": "ridge", "order": "straight_line"}

    def count_outputs(self, y: Tensor) -> int:
        return math.prod(y.shape[1:])

    def as_matrix(self, y: Tensor) -> Tensor:
        return y.reshape(len(y), -1)

    @staticmethod
    def loss(outputs: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(outputs, y)

    def residuals(self, outputs: Tensor, y: Tensor) -> Tensor:
        return y.reshape(outputs.shape).to(outputs) - outputs

    def read_support(self, y: Given, known: Sequence[str], encode: Convert) -> Support:
        return self, encode(torch.as_tensor(y, dtype=torch.float64))

    def are_given(self, y: np.ndarray) -> np.ndarray:
        return np.logical_not(np.isnan(y).any(1))

    def decode(self, outputs: Tensor, to_units: Convert) -> Tensor:
        return to_units(outputs)

    def score_answers(self, answers: Answers, y: Given) -> dict[str, object]:
        values, targets = answers.outputs, torch.as_tensor(y, dtype=torch.float64)
        if values.numel() != targets.numel():
            given, predicted = targets[0].numel(), values[0].numel()
            raise InputError(f"Each input has {given} targets, but {predicted} are predicted.")
        errors = (values.double() - (targets := targets.reshape(values.shape))).abs()
        return {
            "count": len(values),
            "mse": errors.square().mean().item(),
            "mae": errors.mean().item(),
            "coverage": None if answers.lower is None else covered(targets, answers).mean().item(),
        }

    def comparison_score(self, outputs: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(outputs.reshape(y.shape), y.to(outputs))

    def fit_baseline(self, x: Tensor, y: Tensor, penalty: float | None) -> Convert:
        if penalty is None:
            from sklearn.ensemble import HistGradientBoostingRegressor  # slow to import

            model = HistGradientBoostingRegressor(early_stopping=True, random_state=0)
            model.fit(x.numpy(), y.flatten().numpy())
            return lambda rows: torch.from_numpy(model.predict(rows.numpy())).unsqueeze(1)
        # For a support set, scikit-learn's Ridge spends many times longer on checking its input.
        centre, y = x.double().mean(0), self.as_matrix(y).double()
        left, singular, right = torch.linalg.svd(x - centre, full_matrices=False)
        gain = torch.where(singular > 1e-9, singular / (singular**2 + penalty), 0)
        slopes = right.T @ (gain[:, None] * (left.T @ (y - y.mean(0))))
        return lambda rows: (rows - centre) @ slopes + y.mean(0)

    def fit_offset(self, outputs: Tensor, y: Tensor, shrinkage: float) -> Tensor:
        return self.residuals(outputs, y).sum(0) / (len(outputs) + shrinkage)


def covered(truth: Tensor, answers: Answers) -> Tensor:
    """1 for a value inside its interval and 0 for one outside, or NaN if either is missing."""
    if answers.lower is None or answers.upper is None:
        return truth * math.nan
    is_inside = (answers.lower <= truth) & (truth <= answers.upper)
    return is_inside.double().masked_fill(truth.isnan() | answers.upper.isnan(), math.nan)
