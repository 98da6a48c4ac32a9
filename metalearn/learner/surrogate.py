"""An objective for methods that work out their meta-gradient without autograd's help."""

import torch
from torch import Tensor

from metalearn.core.approximations import held_constant
from metalearn.core.task import Task
from metalearn.core.weights import Weights
from metalearn.learner.algorithm import Algorithm


def adapted_without_graph(algorithm: Algorithm, task: Task) -> Weights:
    with torch.no_grad():
        return algorithm.adapt(task.support_x, task.support_y, ways=task.ways)


def with_gradient(weights: Weights, gradients: Weights, method: str) -> Tensor:
    """The inner product of the two, whose gradient by ``weights`` is ``gradients``."""
    return dot(weights, {name: held_constant(method, g) for name, g in gradients.items()})


def dot(first: Weights, second: Weights) -> Tensor:
    head, *rest = ((first[name] * second[name]).sum() for name in second)
    return sum(rest, head)
