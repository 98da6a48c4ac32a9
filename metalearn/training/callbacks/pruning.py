"""Pruning on a schedule."""

from collections.abc import Mapping

from torch import Tensor

from metalearn.control.pruning import Pruner
from metalearn.training.callback import Callback, RunningTrainer


class PruningSchedule(Callback):
    """Prunes to ``prune_at[step]`` after that many outer steps, and logs the sparsity."""

    def __init__(self, pruner: Pruner, prune_at: Mapping[int, float]) -> None:
        self._pruner, self._prune_at = pruner, prune_at

    def on_start(self, trainer: RunningTrainer) -> None:
        if trainer.step == 0 and 0 in self._prune_at:
            self._pruner.prune(self._prune_at[0])

    def on_step(self, trainer: RunningTrainer, step: int, metrics: Mapping[str, Tensor]) -> None:
        if step in self._prune_at:
            self._pruner.prune(self._prune_at[step])
            trainer.forget_best()  # a denser checkpoint must not be the one that is tested
        if step % trainer.log_every == 0 or step == trainer.steps:
            trainer.log("pruning/sparsity", self._pruner.sparsity)
