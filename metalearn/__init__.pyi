# The public names. __init__.py reads this file, and imports each name when it is first used.

from . import inner, models, nn, rl, tasks
from .algorithms.alpaca import ALPaCA
from .algorithms.anil import ANIL
from .algorithms.boil import BOIL
from .algorithms.cavia import CAVIA
from .algorithms.finetune import FineTune
from .algorithms.imaml import IMAML
from .algorithms.maml import FOMAML, MAML
from .algorithms.mamlpp import MAMLPlusPlus
from .algorithms.metacurvature import MetaCurvature
from .algorithms.metasgd import MetaSGD
from .algorithms.protomaml import ProtoMAML
from .algorithms.protonet import ProtoNet
from .algorithms.r2d2 import R2D2
from .algorithms.reptile import Reptile
from .control.gradnorm import GradNorm
from .control.pruning import Pruner
from .core.approximations import approximate
from .core.errors import InputError, MetalearnError
from .core.gradients import backward, grad
from .core.task import Task
from .deploy.predictor import Predictor
from .evaluation.evaluate import evaluate
from .evaluation.gradient_check.checking import check
from .execution.meta_gradient import MetaGradient
from .learner.algorithm import Algorithm
from .learner.gradient_based import GradientBased
from .learner.losses import Outcome
from .learner.support_set import SupportSet
from .storage.loading import load
from .training.callback import Callback
from .training.optimizers import Muon, WarmupCosine
from .training.trainer import Trainer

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
