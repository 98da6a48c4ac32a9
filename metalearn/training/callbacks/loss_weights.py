"""Logging the weights that GradNorm gives the losses."""

from collections.abc import Mapping

from torch import Tensor

from metalearn.control.gradnorm import GradNorm
from metalearn.training.callback import Callback, RunningTrainer


class LossWeights(Callback):
    def __init__(self, balance: GradNorm, names: list[str]) -> None:
        self._balance, self._names = balance, names

    def on_step(self, trainer: RunningTrainer, step: int, metrics: Mapping[str, Tensor]) -> None:
        if step % trainer.log_every == 0 or step == trainer.steps:
            for name, weight in zip(self._names, self._balance.weights.tolist(), strict=True):
                trainer.log(f"loss_weight/{name}", weight)
