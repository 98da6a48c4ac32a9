"""The outer loop, and the state that it saves and resumes."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch

from metalearn.core.errors import InputError, NotFiniteError
from metalearn.core.files import write_tensors
from metalearn.core.task import Task
from metalearn.evaluation.divergence import diagnosis
from metalearn.evaluation.estimates import summarised
from metalearn.evaluation.evaluator import Evaluator, autocasting, evaluate, placed_for, placed_task
from metalearn.evaluation.gradient_check.checking import check_quickly
from metalearn.execution.meta_gradient import MetaGradient, Totals
from metalearn.execution.ranks import (
    from_every_rank,
    on_first_rank,
    own_share,
    rank,
    rank_count,
    summed_over_ranks,
)
from metalearn.storage.checkpoints import (
    checkpoint_of,
    differences,
    load_weights,
    read_last,
    surroundings,
    write_last,
)
from metalearn.storage.inputs import inputs_of
from metalearn.storage.run_folder import RunFolder
from metalearn.training.board import Board
from metalearn.training.controls import Controls
from metalearn.training.outer_update import OuterUpdate
from metalearn.training.progress import Progress
from metalearn.training.signals import Stopped, StopRequests

if TYPE_CHECKING:
    from metalearn.training.trainer import Trainer

log = logging.getLogger(__name__)

_PICTURES_IN_A_RUN = 8
_STOP = ("count", "stop")


@dataclass
class Record:
    """How far a run has come. Checkpoints store it by these names."""

    step: int = 0
    seconds: float = 0.0
    best_step: int | None = None
    best_score: float = -math.inf
    validation: dict[int, float] = field(default_factory=dict)
    unlogged: list[dict[str, float]] = field(default_factory=list)
    execution: str = "auto"
    reason: str = ""


class Run:
    """Every rank holds the same weights and takes the same course. Only the first writes."""

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.algorithm, self.record = trainer, trainer.algorithm, Record()
        self.folder = RunFolder(trainer.run_dir)
        self._controls = Controls(trainer.pruner, trainer.prune_at, trainer.balance, trainer.steps)
        self._outer = OuterUpdate(
            list(self.algorithm.parameters()),
            trainer.optimizer,
            trainer.scheduler,
            clip_norm=trainer.clip_norm,
            clip_value=trainer.clip_value,
        )
        self._meta_gradient = MetaGradient(
            self.algorithm,
            execution=trainer.execution,
            chunk_size=trainer.chunk_size,
            recompute=trainer.recompute,
            balance=trainer.balance,
            shared=trainer.shared,
            expected_calls=max(trainer.steps, 1),
        )
        validations = trainer.steps // trainer.validate_every
        self.evaluator = Evaluator(
            self.algorithm,
            steps=None,
            execution="loop" if trainer.execution == "loop" else "auto",
            expected_tasks=trainer.test_tasks + trainer.val_tasks * validations,
            autocast=trainer.autocast,
        )
        self._runners = self._meta_gradient._runner, self.evaluator.runner

    def try_out(self) -> None:
        trainer, task = self.trainer, self._task("train")
        with torch.random.fork_rng(devices=[]):
            self._controls.loss_names = list(self.algorithm.train().objective(task).losses)
            like = self._meta_gradient._every_total(task) if rank_count() > 1 else {}
            self._every_total: Totals = like | {_STOP: torch.tensor(0)}
            evaluate(self.algorithm, [self._task("val")], execution="loop")
            if trainer.steps and trainer.check != "skip":
                must_pass = trainer.check == "error"
                on_first_rank(lambda: check_quickly(self.algorithm, task, must_pass=must_pass))

    @contextmanager
    def opened(self) -> Iterator[None]:
        trainer, is_first = self.trainer, rank() == 0
        checkpoint = on_first_rank(lambda: read_last(self.folder))
        self.record = Record() if checkpoint is None else self._resume(checkpoint)
        if is_first:
            if trainer.config:
                self.folder.write_config(trainer.config)
            self.folder.write_json("split.json", trainer.tasks.describe())
            self.folder.write_json("inputs.json", inputs_of(self.algorithm, trainer.tasks))
        step, events = self.record.step, {} if checkpoint is None else checkpoint["events"]
        self.board = Board(
            self.folder.tensorboard if is_first else None, step + bool(events), events
        )
        visible = trainer.progress and is_first
        self.progress = Progress(step, trainer.steps, trainer.meta_batch, visible=visible)
        with closing(self.board):
            self.board.settings(
                trainer.config or {"steps": trainer.steps, "meta_batch": trainer.meta_batch}
            )
            yield

    def train(self) -> None:
        trainer, record = self.trainer, self.record
        with self.progress, StopRequests() as stop:
            if not record.validation:
                if trainer.compare and rank() == 0:
                    write_tensors(self.folder.start, checkpoint_of(self.algorithm, 0))
                self._controls.prune_after(0)
                self._save(is_best=self._validate())
            self.algorithm.train()
            first, started = record.step, time.perf_counter() - record.seconds
            while record.step < trainer.steps:
                must_stop = self._take_step(stop)
                step, record.seconds = record.step, time.perf_counter() - started
                is_last = step == trainer.steps
                if self._controls.prune_after(step):
                    record.best_score = -math.inf  # a denser checkpoint must not be the one tested
                if step == first + 1 and not is_last:
                    self.progress.restart_clock(step)
                if step % trainer.log_every == 0 or is_last:
                    self._log()
                if step % trainer.validate_every == 0 or is_last:
                    self.board.gradient_norms(step, self.algorithm)
                    self._save(is_best=self._validate())
                elif step % trainer.checkpoint_every == 0 or must_stop:
                    self._save(is_best=False)
                if must_stop:
                    break
            if number := max(from_every_rank(stop.number)):
                raise Stopped(self.folder.path, record.step, number)

    def _take_step(self, stop: StopRequests) -> bool:
        """Return whether any rank was told to stop."""
        trainer, record, source = self.trainer, self.record, self.trainer.tasks
        self.algorithm.set_progress(record.step, trainer.steps)
        numbers = range(record.step * trainer.meta_batch, (record.step + 1) * trainer.meta_batch)
        own, stops = own_share(numbers), []
        if own:
            tasks = placed_for(self.algorithm, source.sample("train", own, seed=trainer.seed))
            source.prefetch_tasks("train", [n + trainer.meta_batch for n in own], seed=trainer.seed)

        def meta_gradient() -> dict[str, torch.Tensor]:
            with autocasting(self.algorithm, trainer.autocast):
                totals = self._meta_gradient._totals(tasks) if own else {}
            totals = summed_over_ranks(
                totals | {_STOP: torch.tensor(stop.number)}, self._every_total
            )
            stops.append(bool(totals[_STOP]))
            return self._meta_gradient._apply(totals)

        try:
            record.unlogged.append(self._outer.step(meta_gradient, record.step + 1))
        except NotFiniteError:
            by_number = {number: self._task("train", number) for number in numbers}
            raise diagnosis(self.algorithm, by_number, record.step + 1) from None
        record.step += 1
        record.execution, record.reason = self._meta_gradient.execution, self._meta_gradient.reason
        return any(stops)

    def _log(self) -> None:
        step, recent = self.record.step, self.record.unlogged
        means = {name: fmean(m[name] for m in recent if name in m) for name in recent[-1]}
        if speed := self.progress.update(step, means):
            means["tasks_per_second"] = speed
        self.board.training(step, means, self.algorithm, self.trainer.optimizer)
        self.board.scalars(step, self._controls.scalars())
        recent.clear()

    def _validate(self) -> bool:
        """Return whether these weights are the best so far."""
        trainer, record, step = self.trainer, self.record, self.record.step
        rows = self.evaluator.scores_over_ranks(
            trainer.tasks, "val", trainer.val_tasks, trainer.eval_seed
        )
        scores = summarised(rows, transductive=self.algorithm.transductive)
        self.board.evaluation("val", step, scores)
        interval = max(trainer.steps // _PICTURES_IN_A_RUN, 1)
        if (
            step // interval != max(record.validation, default=-1) // interval
            or step == trainer.steps
        ):
            with torch.random.fork_rng(devices=[]):
                self.board.pictures(step, scores, self.algorithm, self._task("val"))
        record.validation[step] = scores.loss.mean
        if step and step % trainer.validate_every == 0:
            self._outer.after_validation(scores.loss.mean)
        score = scores.accuracy.mean if scores.accuracy else -scores.loss.mean
        # Untrained weights count only in a run of no steps.
        is_best = (step > 0 or trainer.steps == 0) and score >= record.best_score
        if is_best:
            record.best_score, record.best_step = score, step
        if step:
            self.progress.say(f"Validation at step {step}: {scores}{' *' * is_best}")
        return is_best

    def _task(self, split: str, number: int = 0) -> Task:
        seed = self.trainer.seed if split == "train" else self.trainer.eval_seed
        return placed_task(self.algorithm, self.trainer.tasks.task(split, number, seed=seed))

    def _save(self, *, is_best: bool) -> None:
        checkpoint = checkpoint_of(
            self.algorithm,
            self.record.step,
            optimizer=self._outer.state_dict(),
            controls=self._controls.state_dict(),
            trainer=vars(self.record),
            random_state=torch.get_rng_state(),
            identity=self._identity(),
            surroundings=surroundings(self.algorithm),
            executions=from_every_rank([runner.state_dict() for runner in self._runners]),
            events=self.board.flush(),
        )
        if rank() == 0:
            # The best one first: a run that goes on from last.pt counts on it.
            if is_best:
                write_tensors(self.folder.best, checkpoint)
            write_last(self.folder, checkpoint)

    def _identity(self) -> dict[str, Any]:
        """What must not change in a run, as far as it shows without a configuration."""
        return {
            "algorithm": type(self.algorithm).__name__,
            "inner steps": self.algorithm.steps,
            "norm": self.algorithm.norm,
            "optimizer": type(self.trainer.optimizer).__name__,
            "seed": self.trainer.seed,
            "meta_batch": self.trainer.meta_batch,
        }

    def _resume(self, checkpoint: dict[str, Any]) -> Record:
        trainer, record = self.trainer, Record(**checkpoint["trainer"])
        if changes := differences(checkpoint["identity"], self._identity()):
            raise InputError(
                f"{self.folder.path} cannot go on with other settings: {changes}. Repeat the "
                "run's own, or choose another run_dir."
            )
        if record.step > trainer.steps:
            raise InputError(
                f"{self.folder.path} has taken {record.step} steps already, more than the "
                f"{trainer.steps} asked for. Ask for {record.step} or more."
            )
        load_weights(self.algorithm, checkpoint, model_only=False)
        regular = {s: v for s, v in record.validation.items() if s % trainer.validate_every == 0}
        self._outer.resume(checkpoint["optimizer"], record.step, regular)
        self._controls.load_state_dict(checkpoint["controls"])
        if record.step:
            self.algorithm.set_progress(record.step - 1, trainer.steps)
        if changes := differences(checkpoint["surroundings"], surroundings(self.algorithm)):
            log.warning(
                "Warning: %s, so the run will round otherwise than an unbroken one.", changes
            )
        else:
            for runner, state in zip(self._runners, checkpoint["executions"][rank()], strict=True):
                runner.load_state_dict(state)
        torch.set_rng_state(checkpoint["random_state"])
        log.info("Resuming %s at step %d", self.folder.path, record.step)
        return record
