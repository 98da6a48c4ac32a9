"""Learners that see only a task's support set. Each returns its score on the queries."""

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.task import Task


def nearest_centroid(task: Task) -> Tensor:
    support, query = _flat(task.support_x), _flat(task.query_x)
    classes = task.support_y.unique()
    centres = torch.stack([support[task.support_y == label].mean(0) for label in classes])
    return (classes[torch.cdist(query, centres).argmin(1)] == task.query_y).double().mean()


def logistic_regression(task: Task, inverse_penalty: float) -> Tensor:
    from sklearn.linear_model import LogisticRegression  # slow to import

    model = LogisticRegression(C=inverse_penalty, max_iter=1000)
    model.fit(_flat(task.support_x).numpy(), task.support_y.numpy())
    return torch.tensor(model.score(_flat(task.query_x).numpy(), task.query_y.numpy())).double()


def ridge(task: Task, strength: float) -> Tensor:
    return _fit(_flat(task.support_x), _flat(task.query_x), task, strength)


def straight_line(task: Task) -> Tensor:
    """Least squares on the order column alone."""
    support, query = _flat(task.extras["order"]).split([len(task.support_y), len(task.query_y)])
    return _fit(support, query, task, 0.0)


def _flat(x: Tensor) -> Tensor:
    return x.reshape(len(x), -1).double()


def _fit(support: Tensor, query: Tensor, task: Task, strength: float) -> Tensor:
    """The intercept is not penalised."""
    x, y = support - support.mean(0), _flat(task.support_y)
    left, singular, right = torch.linalg.svd(x, full_matrices=False)
    gain = torch.where(singular > 1e-9, singular / (singular**2 + strength), 0)
    slopes = right.T @ (gain[:, None] * (left.T @ (y - y.mean(0))))
    return F.mse_loss((query - support.mean(0)) @ slopes + y.mean(0), _flat(task.query_y))
