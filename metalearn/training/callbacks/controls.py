"""Early stopping, pruning on a schedule, and logging GradNorm's weights."""

import logging
import math
from collections.abc import Mapping

from torch import Tensor

import metalearn as ml
from metalearn.evaluation.estimates import Evaluation
from metalearn.training.callback import Callback
from metalearn.training.settings import Monitor

log = logging.getLogger(__name__)


class EarlyStopping(Callback):
    """Stops after ``patience`` validations in a row without a better score.

    Validations before ``first_step`` do not count.
    """

    def __init__(self, monitor: Monitor, patience: int, first_step: int) -> None:
        self._monitor, self._patience, self._first_step = monitor, patience, first_step
        self._best, self._waited = -math.inf, 0.0

    def on_start(self, trainer: "ml.Trainer") -> None:
        self._stop_if_due(trainer)

    def on_validation(self, trainer: "ml.Trainer", step: int, evaluation: Evaluation) -> None:
        if step < self._first_step:
            return
        score = self._monitor.score(evaluation)
        self._waited = 0 if score > self._best else self._waited + 1
        self._best = max(self._best, score)
        self._stop_if_due(trainer)

    def state_dict(self) -> dict[str, float]:
        return {"best": self._best, "waited": self._waited}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self._best, self._waited = state["best"], state["waited"]

    def _stop_if_due(self, trainer: "ml.Trainer") -> None:
        if self._waited >= self._patience and trainer.step < trainer.steps:
            stalled = f"the validation {self._monitor.name} has not improved in {self._waited:g}"
            log.info("Stopping at step %d: %s validations.", trainer.step, stalled)
            trainer.stop()


class Controls(Callback):
    """Prunes as ``prune_at`` says, and logs the sparsity and the weights of the losses."""

    def on_start(self, trainer: "ml.Trainer") -> None:
        if trainer.pruner and trainer.step == 0 and 0 in trainer.prune_at:
            trainer.pruner.prune(trainer.prune_at[0])

    def on_step(self, trainer: "ml.Trainer", step: int, metrics: Mapping[str, Tensor]) -> None:
        is_logged = step % trainer.log_every == 0 or step == trainer.steps
        if trainer.pruner and step in trainer.prune_at:
            trainer.pruner.prune(trainer.prune_at[step])
            trainer.forget_best()  # a denser checkpoint must not be the one that is tested
        if trainer.pruner and is_logged:
            trainer.log("pruning/sparsity", trainer.pruner.sparsity)
        if trainer.balance and is_logged:
            for place, name in enumerate(trainer._trial.loss_names):
                trainer.log(f"loss_weight/{name}", trainer.balance.weights[place].item())
