"""Regression."""

import math

import torch.nn.functional as F
from torch import Tensor

from metalearn.core.targets.base import Target


class Values(Target):
    """Real numbers. It also stands for targets that only the user's own loss understands."""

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
