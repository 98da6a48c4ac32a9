"""``Trainer``: the outer loop."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

from torch import Tensor

from metalearn.core.devices import deterministic_kernels
from metalearn.core.errors import NotFiniteError, Stopped
from metalearn.core.introspection import repr_of
from metalearn.core.task import Task
from metalearn.embedding.source import compute_ahead
from metalearn.evaluation.comparison import as_text
from metalearn.evaluation.divergence import diagnose_step
from metalearn.evaluation.estimates import Evaluation, Scores
from metalearn.execution import ranks
from metalearn.execution.ranks import Interrupted
from metalearn.learner.placement import autocasting, placed_task, placed_tasks
from metalearn.storage.checkpoints import load_weights, read_checkpoint, read_last
from metalearn.tasks import TaskSource
from metalearn.tasks.source import PrefetchingSource
from metalearn.training.callback import Callback, CallbackList
from metalearn.training.callbacks.controls import EarlyStopping, LossWeights, PruningSchedule
from metalearn.training.callbacks.progress import Progress, say
from metalearn.training.callbacks.tensorboard import TensorBoard
from metalearn.training.comparing import compare_with_baselines
from metalearn.training.final_fit import FinalFit
from metalearn.training.intervals import keep_held_out_errors
from metalearn.training.monitor import Monitor
from metalearn.training.outer_update import CheckedGradient
from metalearn.training.preparing import (
    announce_duration,
    other_test_sources,
    prepared_tasks,
    try_out,
)
from metalearn.training.run_files import RunFiles
from metalearn.training.run_state import Record, RunState
from metalearn.training.settings import Settings
from metalearn.training.signals import StopRequests


@dataclass(eq=False, repr=False)
class Trainer(Settings):
    """Meta-trains an algorithm, keeps the run in ``run_dir``, and tests the best checkpoint.

    Tasks are moved to the algorithm's device and precision. Under ``torchrun``, the ranks share
    the tasks of each step and each evaluation.

    Args:
        algorithm: The algorithm to train.
        optimizer: The outer optimizer, on ``algorithm.parameters()``.
        tasks: A ``TaskSource``; or what ``tasks.Fixed`` takes, such as a list or a ``DataLoader``,
            or a dict of those by split.
        test_on: Further sources by name, whose test splits are scored after the run's own.
        run_dir: The folder for checkpoints, TensorBoard's files and the results.
        steps: Outer steps in all, those before a resume included.
        scheduler: Stepped after each outer step; ``ReduceLROnPlateau`` after each validation.
        meta_batch: Tasks in an outer step.
        execution: ``"loop"``, ``"batched"``, ``"compiled"`` or ``"auto"``. They give the same
            answer.
        chunk_size: The most tasks that run together. By default it follows from a task's size.
        recompute: Keep no inner step's activations, and compute them again on the way back.
        balance: A ``GradNorm`` that weighs the objective's named losses.
        shared: The parameter at which it takes their gradients' norms. By default, the last matrix
            before the head.
        autocast: ``torch.bfloat16`` for mixed precision. The weights keep their own dtype.
        deterministic: Use only kernels that give the same result each time, which a GPU needs to
            resume bit for bit. They may be slower.
        seed: Chooses the training tasks.
        eval_seed: Chooses the validation and test tasks.
        clip_norm: Scale the meta-gradient down to at most this norm.
        clip_value: Clamp each entry of the meta-gradient to at most this size.
        log_every: Outer steps between the points in TensorBoard.
        validate_every: Outer steps between validations. Each also saves a checkpoint.
        checkpoint_every: Outer steps between checkpoints.
        val_tasks: Tasks in each validation.
        test_tasks: Tasks in the test.
        callbacks: Instances of ``Callback``, which are called in this order.
        monitor: The validation metric that chooses the best checkpoint. By default accuracy, or the
            loss if there is no accuracy.
        monitor_mode: ``"min"`` or ``"max"``, if the metric's name does not say which is better.
        patience: Stop after this many validations in a row without a better ``monitor``.
        pruner: A ``Pruner`` of the algorithm.
        prune_at: The sparsity to prune to, by the number of outer steps finished.
        check: ``"warn"``, ``"error"`` or ``"skip"``: what to do, before the first step, about a
            meta-gradient that differs from finite differences.
        embed: Run the model's frozen layers once for each example, and cache what they return.
        store_frozen: With ``False``, checkpoints hold only a checksum of each frozen weight.
            Loading them then needs the same pretrained weights.
        final_fit: After the test, repeat the run up to its best step on all the data. Predictors
            are made from those weights.
        compare: End with a comparison against no adaptation, the untrained start and simple
            learners.
        rivals: Other trainers by name, which that comparison fits and includes.
        config: Plain nested values to store as ``config.yaml`` and to compare in TensorBoard.
        progress: Show progress on standard error.

    Examples:
        >>> import torch
        >>> import metalearn as ml
        >>> maml = ml.MAML(ml.models.MLP(1, 1), loss=torch.nn.functional.mse_loss)
        >>> from tempfile import TemporaryDirectory
        >>> optimizer, tasks = torch.optim.Adam(maml.parameters()), ml.tasks.Sinusoids()
        >>> short = {"steps": 2, "val_tasks": 4, "test_tasks": 4, "progress": False}
        >>> with TemporaryDirectory() as folder:
        ...     result = Trainer(maml, tasks, optimizer, run_dir=folder, **short).fit()
        >>> result.tasks
        4
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._gradient_norm: Tensor | float = math.nan
        self._state, self._requests, self._board = RunState(self), StopRequests(), TensorBoard()
        self._final_fit = FinalFit(self) if self.final_fit else None

    def __repr__(self) -> str:
        shown = {"algorithm": type(self.algorithm).__name__, "tasks": self.tasks}
        return repr_of(self, **shown, run_dir=str(self.run_dir), step=self.step, steps=self.steps)

    def fit(self, *, resume: bool = False) -> Evaluation:
        """Train, then test. The algorithm is left with the best checkpoint's weights.

        SIGTERM and Ctrl-C finish the running step or task, save, and raise ``KeyboardInterrupt``.

        Args:
            resume: Continue from the last checkpoint in ``run_dir``, if there is one.
        """
        kernels = deterministic_kernels() if self.deterministic else nullcontext()
        with ranks.joined(on_cuda=next(self.algorithm.parameters()).is_cuda), kernels:
            ranks.move_to_own_gpu(self.algorithm)
            self._files = RunFiles(self, resume=resume)
            ranks.take_first_ranks([*self.algorithm.parameters(), *self.algorithm.buffers()])
            self._source = prepared_tasks(self, self._files.folder)
            tasks = (self._task(self._source, split) for split in ("train", "val"))
            self._loss_names, self._example, seconds_a_task = try_out(self, *tasks)
            self._other_sources = other_test_sources(self)
            self._monitor = Monitor.choose(self.monitor, self.monitor_mode, self._example)
            with self._files.claimed(), self._running():
                if self.progress and self.rank == 0:
                    announce_duration(self, self.step, seconds_a_task)
                self._embed_ahead()
                self._train()
                return self._test()

    def _train(self) -> None:
        record, requests = self._state.record, self._requests
        self._validate_and_save(is_saved=True)
        self.algorithm.train()
        started = time.perf_counter() - record.seconds
        while record.step < self.steps and not requests.ends_training:
            metrics = self._take_step(self._source, self.step)
            record.step, record.seconds = record.step + 1, time.perf_counter() - started
            for callback in self._state.callbacks:
                callback.on_step(self, record.step, metrics)
            self._validate_and_save(is_saved=False)

    # What callbacks can read and do.

    @property
    def step(self) -> int:
        """The number of outer steps that are finished."""
        return self._state.record.step

    @property
    def gradient_norm(self) -> float:
        """The norm of the latest meta-gradient, before clipping. It waits for the device."""
        return float(self._gradient_norm)

    @property
    def best_step(self) -> int | None:
        """The step of the best checkpoint so far."""
        return self._state.record.best_step

    @property
    def rank(self) -> int:
        """This process's number under ``torchrun``, and otherwise 0."""
        return ranks.rank()

    def stop(self) -> None:
        """End the training with a validation, and then test."""
        self._requests.ask_to_end_training()

    def forget_best(self) -> None:
        """Make the next validation the best so far, whatever its score."""
        self._state.record.best_score = -math.inf

    def log(self, name: str, value: float) -> None:
        """Write a number to TensorBoard, at the present step.

        Args:
            name: Its tag, such as ``"train/temperature"``.
            value: The number.
        """
        if self.rank == 0:
            self._board.write(name, value, self.step)

    # The parts of the loop.

    def _take_step(self, source: TaskSource, step: int) -> dict[str, Tensor]:
        state, number = self._state, step + 1
        self.algorithm.set_progress(step, self.steps)
        numbers = range(step * self.meta_batch, number * self.meta_batch)
        tasks: Any = []
        if own := ranks.own_share(numbers):
            tasks = placed_tasks(self.algorithm, source.sample("train", own, seed=self.seed))
            if isinstance(source, PrefetchingSource):
                source.prefetch("train", [n + self.meta_batch for n in own], seed=self.seed)

        @contextmanager
        def around_gradient() -> Iterator[Tensor | None]:
            with autocasting(self.algorithm, self.autocast), self._requests.exchanged() as flags:
                yield flags

        gradient = CheckedGradient(state.meta_gradient, state.outer, number, around_gradient)
        try:
            metrics = state.outer.step(self.algorithm, tasks, gradient)
        except NotFiniteError:
            raise self._diagnosis(source, number) from None
        self._gradient_norm = next(iter(gradient.norms), math.nan)
        state.record.execution = state.meta_gradient.execution
        state.record.reason = state.meta_gradient.reason
        return metrics

    def _require_finite_steps(self, source: TaskSource) -> None:
        """On an accelerator this is known only on request, since asking waits for the device."""
        if number := self._state.outer.first_bad_step():
            raise self._diagnosis(source, number)

    def _diagnosis(self, source: TaskSource, number: int) -> NotFiniteError:
        numbers = range((number - 1) * self.meta_batch, number * self.meta_batch)
        by_number = {each: self._task(source, "train", each) for each in numbers}
        return diagnose_step(self.algorithm, by_number, number)

    def _validate_and_save(self, *, is_saved: bool) -> None:
        """Do what is due after this step. A validation that a signal cuts short stays due."""
        state, requests, step = self._state, self._requests, self.step
        is_due = step % self.validate_every == 0 or step == self.steps or requests.ends_training
        is_saving = step % self.checkpoint_every == 0 or requests.is_interrupted
        if is_due or is_saving or step % self.log_every == 0:
            self._require_finite_steps(self._source)
        if is_due and step not in state.record.validation:
            before = state.evaluator.runner.state_dict()
            try:
                is_best = self._validate()
            except Interrupted:
                state.evaluator.runner.load_state_dict(before)
                state.save(self._files.folder)
                raise
            state.save(self._files.folder, is_best=is_best)
        elif is_saving and not is_saved:
            state.save(self._files.folder)
        if requests.is_interrupted:
            raise Interrupted

    def _validate(self) -> bool:
        """Return whether these weights are the best so far."""
        state, record, step = self._state, self._state.record, self.step
        evaluation = state.evaluator.summary(self._scores("val", self.val_tasks), "validation")
        record.validation[step] = evaluation.loss.mean
        if step and step % self.validate_every == 0:
            state.outer.after_validation(evaluation.loss.mean)
        score = self._monitor.score(evaluation)
        # Untrained weights count only in a run of no steps.
        is_best = (step > 0 or self.steps == 0) and score >= record.best_score
        if is_best:
            record.best_score, record.best_step = score, step
        for callback in state.callbacks:
            callback.on_validation(self, step, evaluation)
        self._requests.agree()
        return is_best

    def _test(self) -> Evaluation:
        state, record = self._state, self._state.record
        best = ranks.on_first_rank(lambda: read_checkpoint(self._files.folder.best_checkpoint()))
        load_weights(self.algorithm, best, model_only=False)
        scores = self._scores("test", self.test_tasks)
        evaluation = state.evaluator.summary(scores, "test")
        results = {
            "steps": record.step,
            **({"stopped_early": True} if record.step < self.steps else {}),
            "best_step": best["step"],
            "seconds": round(record.seconds, 1),
            "execution": record.execution,
            "execution_reason": record.reason,
            **({"sparsity": self.pruner.sparsity} if self.pruner else {}),
            "monitor_mode": self._monitor.mode,
            "val": {self._monitor.name: self._monitor.signed(record.best_score)},
            "test": evaluation.as_dict(),
        }
        results |= ranks.on_first_rank(lambda: keep_held_out_errors(self, self._source))
        self._files.write_results(results)
        if self.test_on:
            results["test_on"] = {name: self._test_on(name) for name in self.test_on}
            self._files.write_results(results)
        for callback in state.callbacks:
            callback.on_test(self, record.step, evaluation)
        if self.compare:
            load_weights(self.algorithm, best, model_only=False)  # a callback may have changed them
            report = partial(self._report, "comparison")
            comparison = compare_with_baselines(self, self._source, scores, best, report)
            self._files.write_results(results | {"comparison": comparison})
            if self.progress and self.rank == 0:
                say(as_text(comparison))
                if intervals := results.get("intervals"):
                    level, coverage = intervals.values()
                    say(f"{level:.0%} intervals cover {coverage:.1%} of the test's queries.")
        if self._final_fit is not None:
            self._fit_on_all_data(self._final_fit, best)
        return evaluation

    def _test_on(self, name: str) -> dict[str, Any]:
        evaluator, source = self._state.evaluator, self._other_sources[name]
        plan = "test", self.test_tasks, self.eval_seed, partial(self._report, "test")
        evaluation = evaluator.summary(evaluator.scores_over_ranks(source, *plan), name)
        if self.progress and self.rank == 0:
            say(f"Test on {name}: {evaluation}")
        return evaluation.as_dict()

    def _fit_on_all_data(self, final_fit: FinalFit, best: dict[str, Any]) -> None:
        source, steps = self._source.with_held_out_data(), best["step"]

        def take_step(step: int) -> None:
            if step == 0:
                planned = [("train", steps * self.meta_batch, self.seed)]
                compute_ahead(source, planned, partial(self._report, "embedding"))
                self._report("final fit", 0, steps * self.meta_batch)
            self._take_step(source, step)
            if step + 1 == steps:
                self._require_finite_steps(source)
            for callback in self._state.callbacks:
                done, total = (n * self.meta_batch for n in (step + 1, steps))
                callback.on_progress(self, "final fit", done, total)
            if self._requests.is_interrupted:
                raise Interrupted

        final_fit.run(steps, take_step, best)
        if self.progress and self.rank == 0:
            say(f"Final fit: {steps} steps on all the data. Predictors use those weights.")

    def _embed_ahead(self) -> None:
        planned = [
            ("train", self.steps * self.meta_batch * (self.step < self.steps), self.seed),
            ("val", self.val_tasks, self.eval_seed),
            ("test", self.test_tasks, self.eval_seed),
        ]
        compute_ahead(self._source, planned, partial(self._report, "embedding"))

    def _scores(self, split: str, count: int) -> Scores:
        report = partial(self._report, "validation" if split == "val" else split)
        evaluator = self._state.evaluator
        return evaluator.scores_over_ranks(self._source, split, count, self.eval_seed, report)

    def _report(self, phase: str, done: int, total: int) -> None:
        for callback in self._state.callbacks:
            callback.on_progress(self, phase, done, total)
        if self._requests.signal and done < total:
            raise Interrupted

    # Starting and ending.

    @contextmanager
    def _running(self) -> Iterator[None]:
        state, folder = self._state, self._files.folder
        state.record = Record(monitor=list(astuple(self._monitor)))
        self._requests, self._board = StopRequests(), TensorBoard()
        state.callbacks = CallbackList(self._all_callbacks())
        if checkpoint := ranks.on_first_rank(lambda: read_last(folder)):
            default = Monitor.choose(None, None, self._example)
            state.resume(folder, checkpoint, list(astuple(default)))
        self._files.write_start(is_new=checkpoint is None)
        with self._requests, ExitStack() as started:
            for callback in state.callbacks:
                started.callback(callback.on_end, self)
                callback.on_start(self)
            self._requests.agree()
            try:
                yield
            except Interrupted:
                number = max(ranks.from_every_rank(self._requests.signal))
                raise Stopped(folder.path, self.step, number) from None

    def _all_callbacks(self) -> Iterator[Callback]:
        if self.rank == 0:
            yield self._board
            if self.progress:
                yield Progress()
        if self.pruner is not None:
            yield PruningSchedule(self.pruner, self.prune_at)
        if self.balance is not None:
            yield LossWeights(self.balance, self._loss_names)
        yield from self.callbacks
        if self.patience is not None:
            yield EarlyStopping(self._monitor, self.patience, first_step=max([1, *self.prune_at]))

    def _task(self, source: TaskSource, split: str, number: int = 0) -> Task:
        seed = self.seed if split == "train" else self.eval_seed
        return placed_task(self.algorithm, source.task(split, number, seed=seed))
