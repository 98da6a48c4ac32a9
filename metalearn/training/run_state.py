"""Everything that changes in a run, and saving and resuming it."""

import logging
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from metalearn.core.devices import random_state, set_random_state
from metalearn.core.errors import InputError
from metalearn.core.files import write_tensors
from metalearn.evaluation.evaluator import Evaluator
from metalearn.execution.meta_gradient import MetaGradient
from metalearn.execution.ranks import from_every_rank, rank
from metalearn.storage.checkpoints import (
    describe_changes,
    environment_of,
    load_weights,
    write_last,
)
from metalearn.storage.run_folder import RunFolder
from metalearn.training.callback import CallbackList
from metalearn.training.outer_update import OuterUpdate
from metalearn.training.settings import Settings

log = logging.getLogger(__name__)


@dataclass
class Record:
    """How far a run has come. Checkpoints store it by these names.

    Attributes:
        best_score: The monitored metric at ``best_step``, negated if lower is better.
        monitor: That metric's name and mode. Format 1 has none, which stands for the default.
        validation: The validation loss at each step that had a validation.
    """

    step: int = 0
    seconds: float = 0.0
    best_step: int | None = None
    best_score: float = -math.inf
    monitor: list[str] | None = None
    validation: dict[int, float] = field(default_factory=dict)
    execution: str = "auto"
    reason: str = ""


class RunState:
    """Every rank holds the same state. Only the first one writes it."""

    def __init__(self, settings: Settings) -> None:
        self._settings, algorithm = settings, settings.algorithm
        self.record, self.callbacks = Record(), CallbackList(())
        self.outer = OuterUpdate(
            list(algorithm.parameters()),
            settings.optimizer,
            settings.scheduler,
            clip_norm=settings.clip_norm,
            clip_value=settings.clip_value,
        )
        self.meta_gradient = MetaGradient(
            algorithm,
            execution=settings.execution,
            chunk_size=settings.chunk_size,
            recompute=settings.recompute,
            balance=settings.balance,
            shared=settings.shared,
            expected_calls=max(settings.steps, 1),
            distributed=True,
        )
        validations = settings.steps // settings.validate_every
        self.evaluator = Evaluator(
            algorithm,
            steps=None,
            execution="loop" if settings.execution == "loop" else "auto",
            chunk_size=settings.chunk_size,
            expected_tasks=settings.test_tasks + settings.val_tasks * validations,
            autocast=settings.autocast,
        )

    def save(self, folder: RunFolder, *, is_best: bool = False) -> None:
        algorithm = self._settings.algorithm
        runners = self.meta_gradient, self.evaluator.runner
        checkpoint = self._settings._checkpoint(
            self.record.step,
            optimizer=self.outer.state_dict(),
            controls={name: part.state_dict() for name, part in self._controls().items()},
            trainer=vars(self.record),
            random_state=torch.get_rng_state(),
            device_random_states=random_state()[1:],
            identity=self._identity(),
            surroundings=environment_of(algorithm),
            executions=from_every_rank([runner.state_dict() for runner in runners]),
            callbacks=self.callbacks.state_dict(),
        )
        if rank() == 0:
            # The best one first: a run that resumes from last.pt counts on it.
            if is_best:
                folder.final.unlink(missing_ok=True)  # it repeats the run up to the best step
                (folder.path / "intervals.json").unlink(missing_ok=True)
                write_tensors(folder.best, checkpoint)
            write_last(folder, checkpoint)

    def resume(
        self, folder: RunFolder, checkpoint: dict[str, Any], default_monitor: list[str]
    ) -> None:
        settings, record = self._settings, Record(**checkpoint["trainer"])
        record.monitor = record.monitor or default_monitor
        then = checkpoint["identity"] | {"monitor": record.monitor}
        if changes := describe_changes(then, self._identity() | {"monitor": self.record.monitor}):
            raise InputError(
                f"{folder.path} cannot resume with other settings: {changes}. Repeat the "
                "run's own, or choose another run_dir."
            )
        if record.step > settings.steps:
            raise InputError(
                f"{folder.path} has taken {record.step} steps already, more than the "
                f"{settings.steps} asked for. Ask for {record.step} or more."
            )
        self.record = record
        load_weights(settings.algorithm, checkpoint, model_only=False)
        regular = {s: v for s, v in record.validation.items() if s % settings.validate_every == 0}
        self.outer.resume(checkpoint["optimizer"], record.step, regular)
        self._resume_controls(checkpoint["controls"])
        self.callbacks.load_state_dict(checkpoint["callbacks"])
        if record.step:
            settings.algorithm.set_progress(record.step - 1, settings.steps)
        environment = environment_of(settings.algorithm)
        if changes := describe_changes(checkpoint["surroundings"], environment):
            log.warning(
                "Warning: %s, so the run will round differently from an unbroken one.", changes
            )
        else:
            of_training, of_evaluation = checkpoint["executions"][rank()]
            self.meta_gradient.load_state_dict(of_training)
            self.evaluator.runner.load_state_dict(of_evaluation)
        is_same_device = checkpoint["surroundings"]["hardware"] == environment["hardware"]
        of_devices = checkpoint.get("device_random_states", []) if is_same_device else []
        set_random_state([checkpoint["random_state"], *of_devices])
        log.info("Resuming %s at step %d", folder.path, record.step)

    def _identity(self) -> dict[str, Any]:
        """What must not change in a run, as far as it shows without a configuration."""
        settings = self._settings
        return {
            "algorithm": type(settings.algorithm).__name__,
            "inner steps": settings.algorithm.steps,
            "norm": settings.algorithm.norm,
            "optimizer": type(settings.optimizer).__name__,
            "seed": settings.seed,
            "meta_batch": settings.meta_batch,
        }

    def _controls(self) -> dict[str, Any]:
        parts = {"pruner": self._settings.pruner, "balance": self._settings.balance}
        return {name: part for name, part in parts.items() if part is not None}

    def _resume_controls(self, states: dict[str, Any]) -> None:
        if states.keys() != self._controls().keys():
            raise InputError(
                f"The run was started with {' and '.join(states) or 'no pruner and no balance'}. "
                "Resume with the same, or start a new run from its weights."
            )
        for name, part in self._controls().items():
            part.load_state_dict(states[name])
