"""What can go wrong as an algorithm adapts to a user's support set."""

import torch

from metalearn.core.errors import InputError, listing
from metalearn.core.task import Task
from metalearn.core.trees import Weights
from metalearn.core.wording import setting, worded
from metalearn.learner.algorithm import Algorithm


def wrong_head(algorithm: Algorithm, rows: int, classes: list[str]) -> InputError:
    others = worded(
        python="ProtoMAML, ProtoNet, R2D2 or ALPaCA",
        command="algorithm=protomaml, protonet, r2d2 or alpaca",
    )
    return InputError(
        f"{type(algorithm).__name__} learnt a head for {rows} classes, but there are "
        f"{len(classes)}: {listing(classes)}. Give it {rows}, or train with {others}, whose heads "
        "take any number."
    )


def support_loss(algorithm: Algorithm, task: Task, weights: Weights) -> float:
    with torch.enable_grad():  # an objective may differentiate the model by its input
        return algorithm.loss(weights, task.support_x, task.support_y).item()


def has_diverged(start: float, end: float) -> bool:
    """Adaptation minimises the support loss, so one that has doubled shows divergence."""
    return not end <= start + max(abs(start), 1)


def divergence_fix() -> str:
    return (
        "Look for mistyped or extreme values in the support set, take fewer steps, or train with "
        f"a lower value of {setting('algorithm.lr')}."
    )
