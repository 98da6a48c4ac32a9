"""Claiming a run's folder, and the files that describe the run and its results."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from metalearn.core.errors import InputError, RunError
from metalearn.core.wording import setting
from metalearn.execution.ranks import on_first_rank, rank
from metalearn.storage.describing import (
    describe_algorithm,
    describe_model,
    describe_settings,
    inputs_of,
)
from metalearn.storage.loading import inputs_if_any, keep_stored_settings
from metalearn.storage.run_folder import RunFolder, is_command_config
from metalearn.storage.specs import Stored, scalar_attributes, without
from metalearn.storage.upgrading import keep_old_defaults
from metalearn.tasks.copies import without_trained
from metalearn.training.settings import TrainerSettings

#: Arguments of ``Trainer`` that do not tell two experiments apart, or that are recorded elsewhere.
_INCIDENTAL = ("run_dir", "seed", "eval_seed", "callbacks", "execution", "chunk_size", "recompute")


class RunFiles:
    """A run's descriptions. Make it before the model first runs, which may add attributes."""

    def __init__(self, settings: TrainerSettings, *, resume: bool) -> None:
        self.folder, self._settings, self._resume = RunFolder(settings.run_dir), settings, resume
        on_first_rank(self._require_usable)  # first, since it sets damaged files aside
        stored = on_first_rank(lambda: inputs_if_any(self.folder)) if resume else None
        self._legacy = {"legacy": True} if stored and stored.get("legacy") else {}
        if self._legacy:
            for source in (settings.tasks, *settings.test_on.values()):
                keep_old_defaults(source)
        else:
            others = settings.test_on.items()
            settings.test_on = {
                n: without_trained(s, settings.tasks, f"{n!r} in test_on") for n, s in others
            }
        on_first_rank(self._require_same_run)
        keep_stored_settings(settings.algorithm, self.folder)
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

    def write_start(self, *, is_new: bool) -> None:
        settings = self._settings
        if self._model is None:  # first, so that a command that is killed now can resume
            self.folder.write_config(settings.config)
        self.folder.write_json("split.json", settings.tasks.describe())
        if settings.config and self._model is not None:
            self.folder.write_config(settings.config)
        inputs = inputs_of(settings.algorithm, settings.tasks) | self._legacy
        if not is_new and (stored := self.folder.read_json("inputs.json")):
            inputs["calibrate"] = stored["calibrate"]  # so that its predictors answer as they did
        self.folder.write_json("inputs.json", inputs)
        self._write_description()

    def write_results(self, results: Stored) -> None:
        if rank() == 0:
            self._write_description()  # a callback may have changed the algorithm's settings
            self.folder.write_json("results.json", results)

    def _require_usable(self) -> None:
        self.folder.require_usable(resume=self._resume)

    def _require_same_run(self) -> None:
        self.folder.require_split(self._settings.tasks.describe())
        if self._settings.final_fit and self.folder.can_resume() and not self.folder.start.exists():
            raise InputError(
                f"final_fit needs the run's first weights, which {self.folder.path} did not keep. "
                "Turn it off, or start a new run."
            )

    def _write_description(self) -> None:
        if self._model is None:
            return
        own = self._settings
        sections = describe_settings(own.algorithm, own.tasks, own.optimizer, own.eval_seed)
        sections["trainer"] = without(scalar_attributes(own), *_INCIDENTAL)
        sections["seed"] = own.seed
        sections["scheduler"] = {"_target_": own.scheduler and type(own.scheduler).__name__}
        algorithm = describe_algorithm(own.algorithm)
        self.folder.write_json("description.json", self._model | algorithm | {"settings": sections})
