"""Everything that changes in a run: taking a step, saving, and resuming."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

import metalearn as ml
from metalearn.core.devices import random_state, set_random_state
from metalearn.core.errors import InputError, NotFiniteError
from metalearn.core.files import write_tensors
from metalearn.evaluation.divergence import diagnose_step
from metalearn.evaluation.evaluator import Evaluator, HeldOutTasks
from metalearn.execution.ranks import (
    Interrupted,
    Report,
    from_every_rank,
    on_first_rank,
    own_share,
    rank,
)
from metalearn.learner.placement import placed_task, placed_tasks
from metalearn.storage.checkpoints import (
    checkpoint_of,
    describe_changes,
    environment_of,
    frozen_digests,
    load_weights,
    read_checkpoint,
    write_last,
)
from metalearn.storage.run_folder import RunFolder
from metalearn.storage.specs import Stored
from metalearn.tasks import TaskSource
from metalearn.tasks.source import PrefetchingSource
from metalearn.training.callback import Callback, load_states, states_of
from metalearn.training.callbacks.progress import say
from metalearn.training.outer_update import OuterUpdate
from metalearn.training.preparing import Trial
from metalearn.training.settings import Monitor
from metalearn.training.signals import StopRequests

log = logging.getLogger(__name__)


@dataclass
class Record:
    """How far a run has come. Checkpoints store it by these names.

    Attributes:
        best_score: The monitored metric at ``best_step``, negated if lower is better.
        monitor: That metric's name and mode. ``None`` stands for the default.
        validation: The validation loss at each step that had a validation.
        rates: For a final fit, each step's ``OuterUpdate.rates``, which a callback may have set.
    """

    step: int = 0
    seconds: float = 0.0
    best_step: int | None = None
    best_score: float = -math.inf
    monitor: list[str] | None = None
    validation: dict[int, float] = field(default_factory=dict)
    rates: dict[int, list[float]] = field(default_factory=dict)
    execution: str = "auto"
    reason: str = ""


class RunState:
    """Every rank holds the same state. Only the first one writes it."""

    monitor: Monitor
    trial: Trial

    def __init__(self, trainer: "ml.Trainer") -> None:
        self.trainer, self.folder, self.record = trainer, RunFolder(trainer.run_dir), Record()
        self.callbacks, self.requests = list[Callback](), StopRequests()
        self.outer = OuterUpdate(trainer, self.requests)
        self._as_built = {} if trainer.store_frozen else frozen_digests(trainer.algorithm.model)
        parts = {"pruner": trainer.pruner, "balance": trainer.balance}
        self._controls = {name: part for name, part in parts.items() if part is not None}
        execution = "loop" if trainer.execution == "loop" else "auto"
        self.make_evaluator = partial(
            Evaluator, execution=execution, chunk_size=trainer.chunk_size, autocast=trainer.autocast
        )
        count = trainer.test_tasks + trainer.val_tasks * (trainer.steps // trainer.validate_every)
        self.evaluator = self.make_evaluator(trainer.algorithm, expected_tasks=count)

    def take_step(self, source: TaskSource, step: int, is_repeated: bool) -> dict[str, Tensor]:
        """Take the outer step that follows ``step`` finished ones, and return its metrics."""
        trainer, record, size = self.trainer, self.record, self.trainer.meta_batch
        trainer.algorithm.set_progress(step, trainer.steps)
        if is_repeated:
            self.outer.set_rates(record.rates.get(step, []))
        elif trainer.final_fit:
            record.rates[step] = self.outer.rates()
        own = own_share(range(step * size, (step + 1) * size))
        tasks = source.sample("train", own, seed=trainer.seed) if own else []
        if own and isinstance(source, PrefetchingSource):
            source.prefetch("train", [number + size for number in own], seed=trainer.seed)
        try:
            metrics = self.outer.step(placed_tasks(trainer.algorithm, tasks), step + 1)
        except NotFiniteError:
            raise self._diagnosis(source, step + 1) from None
        gradient = self.outer.meta_gradient
        record.execution, record.reason = gradient.execution, gradient.reason
        return metrics

    def require_finite_steps(self, source: TaskSource) -> None:
        """On an accelerator, steps are checked only here, since that waits for the device."""
        if number := int(self.outer.first_bad_step):
            raise self._diagnosis(source, number)

    def held_out(self, source: TaskSource, split: str, phase: str = "") -> HeldOutTasks:
        own = self.trainer
        count, name = (own.val_tasks, "validation") if split == "val" else (own.test_tasks, split)
        return HeldOutTasks(source, split, count, own.eval_seed, self.reporter(phase or name))

    def reporter(self, phase: str) -> Report:
        """A function that tells the callbacks of progress, and ends the phase after a signal."""

        def report(done: int, total: int) -> None:
            for callback in self.callbacks:
                callback.on_progress(self.trainer, phase, done, total)
            if self.requests.signal and done < total:
                raise Interrupted

        return report

    def say(self, line: str) -> None:
        if self.trainer.progress and rank() == 0:
            say(line)

    def checkpoint(self, step: int) -> Stored:
        """The weights, with the tensors that only the optimizer holds."""
        outside = [tensor.detach() for tensor in self.outer.outside]
        return checkpoint_of(self.trainer.algorithm, step, self._as_built) | {"outside": outside}

    def load(self, name: str) -> Stored:
        """Take the weights of a checkpoint, and return it. Only the first rank reads the folder."""
        self.load_weights(checkpoint := on_first_rank(lambda: read_checkpoint(self.folder, name)))
        return checkpoint

    def load_weights(self, checkpoint: Stored) -> None:
        load_weights(self.trainer.algorithm, checkpoint, model_only=False)
        for tensor, value in zip(self.outer.outside, checkpoint.get("outside", ()), strict=False):
            tensor.detach().copy_(value)

    def save(self, *, is_best: bool = False) -> None:
        runners, folder = (self.outer.meta_gradient, self.evaluator.runner), self.folder
        checkpoint = self.checkpoint(self.record.step) | {
            "optimizer": self.outer.state_dict(),
            "controls": {name: part.state_dict() for name, part in self._controls.items()},
            "trainer": vars(self.record),
            "random_state": torch.get_rng_state(),
            "device_random_states": random_state()[1:],
            "identity": self._identity(),
            "surroundings": environment_of(self.trainer.algorithm),
            "executions": from_every_rank([runner.state_dict() for runner in runners]),
            "callbacks": states_of(self.callbacks),
        }
        if rank() == 0:
            if is_best:  # before last.pt, whose record says that best.pt has this step
                folder.final.unlink(missing_ok=True)  # these two belong to the earlier best
                (folder.path / "intervals.json").unlink(missing_ok=True)
                write_tensors(folder.best, checkpoint)
            write_last(folder, checkpoint)

    def resume(self, checkpoint: Stored) -> None:
        trainer, path, record = self.trainer, self.folder.path, Record(**checkpoint["trainer"])
        record.monitor = record.monitor or list(Monitor.choose(None, None, self.trial.evaluation))
        outside = checkpoint.get("outside", self.outer.outside)
        then = checkpoint["identity"] | _parts(record.monitor, checkpoint["controls"], outside)
        now = self._identity() | _parts(self.monitor, self._controls, self.outer.outside)
        if changes := describe_changes(then, now):
            raise InputError(
                f"{path} cannot resume with other settings: {changes}. Repeat the run's own, or "
                "choose another run_dir."
            )
        if record.step > trainer.steps:
            raise InputError(f"{path} is past step {trainer.steps}. Ask for {record.step} or more.")
        self.record = record
        self.load_weights(checkpoint)
        self.outer.resume(checkpoint["optimizer"], record.step, record.validation)
        for name, part in self._controls.items():
            part.load_state_dict(checkpoint["controls"][name])
        load_states(self.callbacks, checkpoint["callbacks"])
        if record.step:
            trainer.algorithm.set_progress(record.step - 1, trainer.steps)
        then, now = checkpoint["surroundings"], environment_of(trainer.algorithm)
        if changes := describe_changes(then, now):
            log.warning("Warning: %s, so the run will round unlike an unbroken one.", changes)
        else:
            of_training, of_evaluation = checkpoint["executions"][rank()]
            self.outer.meta_gradient.load_state_dict(of_training)
            self.evaluator.runner.load_state_dict(of_evaluation)
        on_devices = checkpoint["device_random_states"] * (then["hardware"] == now["hardware"])
        set_random_state([checkpoint["random_state"], *on_devices])
        log.info("Resuming %s at step %d", path, record.step)

    def _identity(self) -> dict[str, object]:
        """The settings that a resumed run must share with the original, in Python too."""
        own, algorithm = self.trainer, self.trainer.algorithm
        kinds = {"algorithm": type(algorithm).__name__, "optimizer": type(own.optimizer).__name__}
        inner = {"inner steps": algorithm.steps, "norm": algorithm.norm}
        return {**kinds, **inner, "seed": own.seed, "meta_batch": own.meta_batch}

    def _diagnosis(self, source: TaskSource, step: int) -> NotFiniteError:
        own, algorithm = self.trainer, self.trainer.algorithm
        numbers = range((step - 1) * own.meta_batch, step * own.meta_batch)
        tasks = {n: placed_task(algorithm, source.task("train", n, seed=own.seed)) for n in numbers}
        return diagnose_step(algorithm, tasks, step)


def _parts(monitor: Iterable[str], controls: Iterable[str], outside: list[Tensor]) -> Stored:
    """What a resumed run must also share, and a checkpoint shows in its other entries."""
    shapes = [list(tensor.shape) for tensor in outside]
    return {"monitor": list(monitor), "controls": list(controls), "what else is optimized": shapes}
