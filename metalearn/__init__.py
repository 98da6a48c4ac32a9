"""Exact, fast meta-learning for PyTorch."""

from metalearn import inner, models, nn, tasks
from metalearn.control.gradnorm import GradNorm
from metalearn.control.pruning import Pruner
from metalearn.core.approximations import approximate
from metalearn.core.errors import InputError, MetalearnError
from metalearn.core.gradients import backward, grad
from metalearn.core.task import Task
from metalearn.deploy.predictor import Predictor
from metalearn.evaluation.evaluator import evaluate
from metalearn.evaluation.gradient_check.checking import check
from metalearn.execution.meta_gradient import MetaGradient
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.gradient_based import GradientBased
from metalearn.learner.outcome import Outcome
from metalearn.learner.support_set import SupportSet
from metalearn.storage.loading import load
from metalearn.training.callback import Callback
from metalearn.training.muon import Muon
from metalearn.training.schedules import WarmupCosine
from metalearn.training.trainer import Trainer

# isort: split
# Last, since the methods are written with the public names above.
from metalearn import rl
from metalearn.algorithms.alpaca import ALPaCA
from metalearn.algorithms.anil import ANIL
from metalearn.algorithms.boil import BOIL
from metalearn.algorithms.cavia import CAVIA
from metalearn.algorithms.finetune import FineTune
from metalearn.algorithms.imaml import IMAML
from metalearn.algorithms.maml import FOMAML, MAML
from metalearn.algorithms.mamlpp import MAMLPlusPlus
from metalearn.algorithms.metacurvature import MetaCurvature
from metalearn.algorithms.metasgd import MetaSGD
from metalearn.algorithms.protomaml import ProtoMAML
from metalearn.algorithms.protonet import ProtoNet
from metalearn.algorithms.r2d2 import R2D2
from metalearn.algorithms.reptile import Reptile

__all__ = [
    "ANIL",
    "BOIL",
    "CAVIA",
    "FOMAML",
    "IMAML",
    "MAML",
    "R2D2",
    "ALPaCA",
    "Algorithm",
    "Callback",
    "FineTune",
    "GradNorm",
    "GradientBased",
    "InputError",
    "MAMLPlusPlus",
    "MetaCurvature",
    "MetaGradient",
    "MetaSGD",
    "MetalearnError",
    "Muon",
    "Outcome",
    "Predictor",
    "ProtoMAML",
    "ProtoNet",
    "Pruner",
    "Reptile",
    "SupportSet",
    "Task",
    "Trainer",
    "WarmupCosine",
    "approximate",
    "backward",
    "check",
    "evaluate",
    "grad",
    "inner",
    "load",
    "models",
    "nn",
    "rl",
    "tasks",
]
