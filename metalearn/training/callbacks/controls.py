"""Early stopping, pruning on a schedule, and logging GradNorm's weights."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from metalearn.control.gradnorm import GradNorm
from metalearn.control.pruning import Pruner
from metalearn.evaluation.estimates import Evaluation
from metalearn.training.callback import Callback, RunningTrainer
from metalearn.training.monitor import Monitor

log = logging.getLogger(__name__)


class EarlyStopping(Callback):
    """Stops after ``patience`` validations in a row without a better score.

    Validations before ``first_step`` do not count.
    """

    def __init__(self, monitor: Monitor, patience: int, first_step: int) -> None:
        self._monitor, self._patience, self._first_step = monitor, patience, first_step
        self._best, self._waited = -math.inf, 0

    def on_start(self, trainer: RunningTrainer) -> None:
        self._stop_if_due(trainer)

    def on_validation(self, trainer: RunningTrainer, step: int, evaluation: Evaluation) -> None:
        if step < self._first_step:
            return
        score = self._monitor.score(evaluation)
        self._best, self._waited = (
            (score, 0) if score > self._best else (self._best, self._waited + 1)
        )
        self._stop_if_due(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best, self._waited = state["best"], state["waited"]

    def _stop_if_due(self, trainer: RunningTrainer) -> None:
        if self._waited >= self._patience and trainer.step < trainer.steps:
            log.info(
                "Stopping at step %d: the validation %s has not improved in %d validations.",
                *(trainer.step, self._monitor.name, self._waited),
            )
            trainer.stop()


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


class LossWeights(Callback):
    def __init__(self, balance: GradNorm, names: list[str]) -> None:
        self._balance, self._names = balance, names

    def on_step(self, trainer: RunningTrainer, step: int, metrics: Mapping[str, Tensor]) -> None:
        if step % trainer.log_every == 0 or step == trainer.steps:
            for name, weight in zip(self._names, self._balance.weights.tolist(), strict=True):
                trainer.log(f"loss_weight/{name}", weight)
