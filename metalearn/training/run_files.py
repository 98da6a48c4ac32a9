"""Claiming a run's folder, and the files that describe the run and its results."""

import errno
import hashlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from metalearn.core.errors import InputError, RunError
from metalearn.core.task import task_tensors
from metalearn.core.wording import setting
from metalearn.execution.ranks import on_first_rank, rank
from metalearn.nn.wrappers import unwrapped
from metalearn.storage.checkpoints import read_last
from metalearn.storage.describing import (
    class_of,
    describe_algorithm,
    describe_model,
    inputs_of,
    own_spec,
)
from metalearn.storage.loading import inputs_if_any, keep_stored_settings
from metalearn.storage.run_folder import RunFolder, is_command_config
from metalearn.storage.specs import Stored, scalar_attributes, without
from metalearn.storage.upgrading import keep_old_attributes, keep_old_defaults
from metalearn.tasks.copies import without_trained
from metalearn.training.settings import TrainerSettings

#: Arguments of ``Trainer`` that do not tell two experiments apart, or that are recorded elsewhere.
_INCIDENTAL = ("run_dir", "seed", "eval_seed", "callbacks", "execution", "chunk_size", "recompute")


class RunFiles:
    """A run's descriptions. Make it before the model first runs, which may add attributes."""

    def __init__(self, settings: TrainerSettings, *, resume: bool) -> None:
        self.folder, self._settings = RunFolder(settings.run_dir), settings
        self._require_usable = partial(self.folder.require_usable, resume=resume)
        on_first_rank(self._require_usable)  # first, since it sets damaged files aside
        stored = on_first_rank(lambda: inputs_if_any(self.folder))
        # With these, an older run reads its data as it did, and its predictors answer as they did.
        self._kept = {key: stored[key] for key in ("calibrate", "legacy") if key in stored}
        if "legacy" in stored:
            keep_old_attributes(settings.algorithm)
            for source in (settings.tasks, *settings.test_on.values()):
                keep_old_defaults(source)
        else:
            others = settings.test_on.items()
            settings.test_on = {
                n: without_trained(s, settings.tasks, f"{n!r} in test_on") for n, s in others
            }
        on_first_rank(self._require_same_run)
        if on_first_rank(self.folder.can_resume):
            identity = partial(on_first_rank, lambda: read_last(self.folder)["identity"])
            keep_stored_settings(settings.algorithm, stored, identity)
        is_described = is_command_config(settings.config)
        self._model = None if is_described else describe_model(settings.algorithm)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder's lock, and explain a full disk."""
        try:
            with ExitStack() as held:
                on_first_rank(lambda: held.enter_context(self.folder.locked()))
                on_first_rank(self._require_usable)  # again, now that no other process can write
                on_first_rank(self._require_same_run)
                yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise RunError(
                f"The disk is full ({error.strerror}). The last checkpoint in {self.folder.path} "
                f"is whole. Free some space, and resume with {setting('resume', True)}."
            ) from error

    def write_start(self) -> None:
        own, folder = self._settings, self.folder
        is_command = self._model is None
        if is_command:  # first, so that a command that is killed now resumes with its settings
            folder.write_config(own.config)
        folder.write_json("split.json", own.tasks.describe())
        if own.config and not is_command:  # alone, these notes would not mark a run's folder
            folder.write_config(own.config)
        folder.write_json("inputs.json", inputs_of(own.algorithm, own.tasks) | self._kept)
        self._write_description()

    def write_results(self, results: Stored) -> None:
        if rank() == 0:
            self._write_description()  # a callback may have changed the algorithm's settings
            self.folder.write_json("results.json", results)

    def _require_same_run(self) -> None:
        self.folder.require_split(self._settings.tasks.describe())
        start = self.folder.start
        if self._settings.final_fit and self.folder.can_resume() and not start.exists():
            raise InputError(f"final_fit needs {start}, which the run did not keep. Turn it off.")

    def _write_description(self) -> None:
        if self._model is not None:
            parts = self._model | describe_algorithm(self._settings.algorithm)
            self.folder.write_json("description.json", parts | {"settings": self._sections()})

    def _sections(self) -> Stored:
        """Sections like those of a configuration, by which ``compare`` tells runs apart."""
        own, model = self._settings, unwrapped(self._settings.algorithm.model)
        tensors = task_tensors(own.tasks.task("test", 0, seed=own.eval_seed))
        digest = hashlib.sha256(repr(tensors).encode()).hexdigest()[:8]
        defaults = {k: v for k, v in own.optimizer.defaults.items() if isinstance(v, int | float)}
        size = sum(parameter.numel() for parameter in model.parameters())
        return {
            "data": class_of(own.tasks) | {"eval_seed": own.eval_seed, "first_test_task": digest},
            "model": class_of(model) | (own_spec(model) or {}) | {"parameters": size},
            "algorithm": class_of(own.algorithm) | scalar_attributes(own.algorithm),
            "optimizer": class_of(own.optimizer) | defaults,
            "trainer": without(scalar_attributes(own), *_INCIDENTAL),
            "seed": own.seed,
            "scheduler": {"_target_": own.scheduler and type(own.scheduler).__name__},
        }
