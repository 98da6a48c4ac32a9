"""Ending a run when validation stops improving."""

import logging
import math
from collections.abc import Mapping
from typing import Any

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
