"""Exact, fast meta-learning for PyTorch."""

from metalearn import inner, models, nn, tasks
from metalearn.algorithms.base import Algorithm, Outcome
from metalearn.algorithms.gradnorm import GradNorm
from metalearn.algorithms.maml import MAML
from metalearn.core.approximations import approximate
from metalearn.core.errors import MetalearnError
from metalearn.core.gradients import backward, grad
from metalearn.core.task import Task
from metalearn.execution.meta_gradient import MetaGradient
from metalearn.training.checks.checking import check
from metalearn.training.evaluation import evaluate
from metalearn.training.pruning import Pruner
from metalearn.training.trainer import Trainer

__all__ = [
    "MAML",
    "Algorithm",
    "GradNorm",
    "MetaGradient",
    "MetalearnError",
    "Outcome",
    "Pruner",
    "Task",
    "Trainer",
    "approximate",
    "backward",
    "check",
    "evaluate",
    "grad",
    "inner",
    "models",
    "nn",
    "tasks",
]
