"""``Trainer``: the outer loop."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

from metalearn.core.devices import deterministic_kernels
from metalearn.core.errors import NotFiniteError, Stopped
from metalearn.core.files import write_tensors
from metalearn.core.introspection import repr_of
from metalearn.core.modes import SharedSwitch
from metalearn.embedding.source import compute_ahead
from metalearn.evaluation.estimates import Evaluation
from metalearn.execution import ranks
from metalearn.storage.checkpoints import read_last
from metalearn.tasks import Series
from metalearn.training.callbacks.controls import Controls, EarlyStopping
from metalearn.training.callbacks.progress import Progress
from metalearn.training.callbacks.tensorboard import TensorBoard
from metalearn.training.finishing import FinalTest, fit_on_all_data
from metalearn.training.forecast_test import ForecastTest
from metalearn.training.preparing import Trial
from metalearn.training.run_files import RunFiles
from metalearn.training.run_state import Record, RunState
from metalearn.training.settings import Monitor, TrainerSettings

_DETERMINISTIC_KERNELS = SharedSwitch(deterministic_kernels)


@dataclass(eq=False, repr=False)
class Trainer(TrainerSettings):
    """Meta-trains an algorithm, keeps the run in ``run_dir``, and tests the best checkpoint.

    Tasks are moved to the algorithm's device and precision. Under ``torchrun``, the ranks share
    the tasks of each step and each evaluation.

    Args:
        algorithm: The algorithm to train.
        optimizer: The outer optimizer, on ``algorithm.parameters()``. Checkpoints also keep any
            other tensor that it trains.
        tasks: A ``TaskSource``; or what ``tasks.Fixed`` takes, such as a list or a ``DataLoader``,
            or a dict of those by split.
        test_on: Further sources by name, whose test splits are scored after the run's own.
        run_dir: The folder for checkpoints, TensorBoard's files and the results.
        steps: Outer steps in all, those before a resume included.
        scheduler: Stepped after each outer step; ``ReduceLROnPlateau`` by each validation's loss.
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
        check: Before the first step, the meta-gradient is compared with finite differences. With
            ``"auto"``, a fault stops the run, but a check that cannot run, or that would copy more
            than 64 MB of frozen weights, is left out. ``"error"`` insists on the check, ``"warn"``
            trains on after a fault, and ``"skip"`` does not check.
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
        self._state, self._board = RunState(self), TensorBoard()

    def __repr__(self) -> str:
        shown = {"algorithm": type(self.algorithm).__name__, "tasks": self.tasks}
        return repr_of(self, **shown, run_dir=str(self.run_dir), step=self.step, steps=self.steps)

    def fit(self, *, resume: bool = False) -> Evaluation:
        """Train, then test. The algorithm is left with the best checkpoint's weights.

        SIGTERM and Ctrl-C finish the running step or task, save, and raise ``KeyboardInterrupt``.
        A wrong meta-gradient, or a loss that is not finite, raises a ``MetalearnError``.

        Args:
            resume: Continue from the last checkpoint in ``run_dir``, if there is one.
        """
        state, algorithm = self._state, self.algorithm
        kernels = _DETERMINISTIC_KERNELS if self.deterministic else nullcontext()
        with ranks.joined(on_cuda=next(algorithm.parameters()).is_cuda), kernels:
            ranks.move_to_own_gpu(algorithm)
            files, outside = RunFiles(self, resume=resume), state.outer.outside
            ranks.take_first_ranks([*algorithm.parameters(), *algorithm.buffers(), *outside])
            state.trial = trial = Trial(self)
            state.monitor = Monitor.choose(self.monitor, self.monitor_mode, trial.evaluation)
            with files.claimed(), self._running(files):
                self._train()
                kind = ForecastTest if isinstance(self.tasks, Series) else FinalTest
                evaluation = (test := kind(state, files.write_results)).run()
                if self.final_fit:
                    fit_on_all_data(state, test.best)
                    test.after_final_fit()
                return evaluation

    # What callbacks can read and do.

    @property
    def step(self) -> int:
        """The number of outer steps that are finished."""
        return self._state.record.step

    @property
    def gradient_norm(self) -> float:
        """The norm of the latest meta-gradient, before clipping. It waits for the device."""
        return float(self._state.outer.norm)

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
        self._state.requests.wants_end = True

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
            self._board.writer.add_scalar(name, value, self.step)

    # The parts of the loop.

    def _train(self) -> None:
        state, record, tasks = self._state, self._state.record, self._state.trial.tasks
        count = self.steps * self.meta_batch if self.step < self.steps else 0
        planned = [("train", count, self.seed), ("val", self.val_tasks, self.eval_seed)]
        planned.append(("test", self.test_tasks, self.eval_seed))
        compute_ahead(tasks, planned, state.reporter("embedding"))
        self._validate_and_save(is_saved=True)
        self.algorithm.train()
        started = time.perf_counter() - record.seconds
        while record.step < self.steps and not state.requests.ends_training:
            metrics = state.take_step(tasks, record.step, is_repeated=False)
            record.step, record.seconds = record.step + 1, time.perf_counter() - started
            for callback in state.callbacks:
                callback.on_step(self, record.step, metrics)
            self._validate_and_save(is_saved=False)

    def _validate_and_save(self, *, is_saved: bool) -> None:
        """Do what is due after this step. A validation that stops the run is repeated on resume."""
        state, requests, step = self._state, self._state.requests, self.step
        if ranks.rank_count() == 1:  # several ranks agree in the next step's all-reduce
            requests.agree()
        is_due = step % self.validate_every == 0 or step == self.steps or requests.ends_training
        is_saving = step % self.checkpoint_every == 0 or requests.is_interrupted
        if is_due or is_saving or step % self.log_every == 0:
            state.require_finite_steps(state.trial.tasks)
        if is_due and step not in state.record.validation:
            before = state.evaluator.runner.state_dict()
            try:
                is_best = self._validate()
            except (ranks.Interrupted, NotFiniteError):
                state.evaluator.runner.load_state_dict(before)
                state.save()
                raise
            state.save(is_best=is_best)
        elif is_saving and not is_saved:
            state.save()
        if requests.is_interrupted:
            raise ranks.Interrupted

    def _validate(self) -> bool:
        """Return whether these weights are the best so far.

        A score that is not finite stops the run. The exceptions are untrained weights, and a single
        lapse after a sound checkpoint, since training often recovers from either.
        """
        state, record, step = self._state, self._state.record, self.step
        previous = next(reversed(record.validation.values()), math.nan)
        may_lapse = step == 0 or math.isfinite(previous + record.best_score)
        scores = state.held_out(state.trial.tasks, "val").scores(state.evaluator.scores)
        required = () if may_lapse else ("loss", state.monitor.name)
        evaluation = state.evaluator.summary(scores, "validation", required)
        record.validation[step], score = evaluation.loss.mean, state.monitor.score(evaluation)
        state.outer.after_validation(step, record.validation)
        # Untrained weights count only in a run of no steps.
        is_eligible = (step > 0 or self.steps == 0) and math.isfinite(evaluation.loss.mean)
        if is_best := is_eligible and score >= record.best_score:
            record.best_score, record.best_step = score, step
        for callback in state.callbacks:
            callback.on_validation(self, step, evaluation)
        state.requests.agree()
        return is_best

    @contextmanager
    def _running(self, files: RunFiles) -> Iterator[None]:
        state, folder, self._board = self._state, files.folder, TensorBoard()
        state.record = Record(monitor=list(state.monitor))
        reporting = [self._board, Progress()] if self.progress else [self._board]
        state.callbacks = [*(reporting if self.rank == 0 else ()), Controls(), *self.callbacks]
        if self.patience is not None:
            state.callbacks.append(EarlyStopping(state.monitor, self.patience))
        if is_resumed := ranks.on_first_rank(folder.can_resume):
            state.resume(ranks.on_first_rank(lambda: read_last(folder)))
        if self.rank == 0:
            files.write_start()
            if not is_resumed and (self.compare or self.final_fit):
                write_tensors(folder.start, state.checkpoint(0))
        with state.requests.listening(), ExitStack() as started:
            for callback in state.callbacks:
                started.callback(callback.on_end, self)
                callback.on_start(self)
            state.requests.agree()
            try:
                yield
            except ranks.Interrupted:
                number = max(ranks.from_every_rank(state.requests.signal))
                raise Stopped(folder.path, self.step, number) from None
