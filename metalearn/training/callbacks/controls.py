"""Early stopping, pruning on a schedule, and logging GradNorm's weights."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

import metalearn as ml
from metalearn.evaluation.estimates import Evaluation
from metalearn.training.callback import Callback
from metalearn.training.settings import Monitor

log = logging.getLogger(__name__)


@dataclass
class EarlyStopping(Callback):
    """Stops after ``patience`` validations in a row without a better score, once pruning ends."""

    monitor: Monitor
    patience: int
    best: float = -math.inf
    waited: float = 0

    def on_start(self, trainer: "ml.Trainer") -> None:
        if self.waited >= self.patience and trainer.step < trainer.steps:
            stalled = f"the validation {self.monitor.name} has not improved in {self.waited:g}"
            log.info("Stopping at step %d: %s validations.", trainer.step, stalled)
            trainer.stop()

    def on_validation(self, trainer: "ml.Trainer", step: int, evaluation: Evaluation) -> None:
        if step >= max([1, *trainer.prune_at]):
            score = self.monitor.score(evaluation)
            self.waited = 0 if score > self.best else self.waited + 1
            self.best = max(self.best, score)
            self.on_start(trainer)

    def state_dict(self) -> dict[str, float]:
        return {"best": self.best, "waited": self.waited}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self.best, self.waited = state["best"], state["waited"]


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
            for place, name in enumerate(trainer._state.trial.loss_names):
                trainer.log(f"loss_weight/{name}", trainer.balance.weights[place].item())
