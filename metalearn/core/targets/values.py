"""Regression."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.targets.base import (
    Answers,
    Baseline,
    BaselineInputs,
    Convert,
    Examples,
    PooledKind,
    PooledModel,
    PredictionFields,
    Target,
)

_RIDGES = (1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
_BACKFITTING_ROUNDS = 3


class Values(Target):
    """Real numbers. It also stands for targets that only the user's own loss understands."""

    is_continuous = True
    comparison_metric, is_higher_better = "squared_error", False

    @staticmethod
    def accepts(y: object, ways: int | None) -> bool:
        return True

    def count_outputs(self, y: Tensor) -> int:
        return math.prod(y.shape[1:])

    def as_matrix(self, y: Tensor) -> Tensor:
        return y.reshape(len(y), -1)

    @staticmethod
    def loss(outputs: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(outputs, y)

    @staticmethod
    def describe() -> dict[str, object]:
        return {"has_classes": False}

    def read_support(
        self, y: object, known: Sequence[str], encode: Convert
    ) -> tuple[Target, Tensor]:
        return self, encode(torch.as_tensor(y, dtype=torch.float64))

    def are_given(self, y: np.ndarray) -> np.ndarray:
        return np.logical_not(np.isnan(y).any(1))

    def decode(self, outputs: Tensor, temperature: float, to_units: Convert) -> Tensor:
        return to_units(outputs)

    def prediction_fields(self, answers: Answers) -> PredictionFields:
        values, margin = answers.outputs, answers.margin
        if margin is None:
            return {"values": values}
        return {"values": values, "lower": values - margin, "upper": values + margin}

    def score_answers(self, answers: Answers, y: object) -> dict[str, object]:
        values, margin = answers.outputs, answers.margin
        targets = torch.as_tensor(y, dtype=torch.float64)
        if values.numel() != targets.numel():
            raise InputError(
                f"Each input has {targets[0].numel()} targets, but {values[0].numel()} are "
                "predicted."
            )
        errors = (values.double() - targets.reshape(values.shape)).abs()
        return {
            "count": len(values),
            "mse": errors.square().mean().item(),
            "mae": errors.mean().item(),
            "coverage": None if margin is None else (errors <= margin).double().mean().item(),
        }

    def comparison_score(self, outputs: Tensor, y: Tensor) -> Tensor:
        return F.mse_loss(outputs, y)

    def baselines(self, inputs: BaselineInputs, y: Tensor) -> dict[str, Baseline]:
        if inputs == "order":
            return {"straight_line": Baseline(_ridge)}
        return {"ridge": Baseline(_ridge, _RIDGES)} if inputs == "inputs" else {}

    def pooled_models(
        self, kind: PooledKind, x: Tensor, y: Tensor, groups: Tensor
    ) -> list[PooledModel]:
        plain = mixed = _regressor(kind, x, y)
        # The second fits the model and the training tasks' offsets in turn, as a mixed model does.
        for _ in range(_BACKFITTING_ROUNDS):
            offsets = groups.bincount((y - mixed(x)).flatten()) / (groups.bincount() + 1)
            mixed = _regressor(kind, x, y - offsets[groups].unsqueeze(1))
        return [plain, mixed]

    def fit_offset(self, outputs: Tensor, y: Tensor, shrinkage: float) -> Tensor:
        return (y - outputs).sum(0) / (len(outputs) + shrinkage)


def _ridge(task: Examples, strength: float) -> Tensor:
    """The squared error of ridge regression. The intercept is not penalised."""
    y, query_y = (each.reshape(len(each), -1).double() for each in (task.support_y, task.query_y))
    centre = task.support_x.mean(0)
    left, singular, right = torch.linalg.svd(task.support_x - centre, full_matrices=False)
    gain = torch.where(singular > 1e-9, singular / (singular**2 + strength), 0)
    slopes = right.T @ (gain[:, None] * (left.T @ (y - y.mean(0))))
    return F.mse_loss((task.query_x - centre) @ slopes + y.mean(0), query_y)


def _regressor(kind: PooledKind, x: Tensor, y: Tensor) -> PooledModel:
    from sklearn import ensemble, linear_model  # slow to import

    boosting = ensemble.HistGradientBoostingRegressor(early_stopping=True, random_state=0)
    model = linear_model.RidgeCV() if kind == "linear" else boosting
    model.fit(x.numpy(), y.flatten().numpy())
    return lambda rows: torch.from_numpy(model.predict(rows.numpy())).double().unsqueeze(1)
