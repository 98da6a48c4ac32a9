"""The files of a run."""

import json
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from metalearn.core.errors import (
    InputError,
    NewerFormat,
    RunError,
    first_line,
    listing,
    require_format,
)
from metalearn.core.files import atomic_write
from metalearn.core.wording import setting

log = logging.getLogger(__name__)

#: The version of a run's files. Raise it, with a migration, when one changes its meaning.
FORMAT = 2
#: The version of ``results.json`` and of what ``evaluate`` prints, which scripts read.
RESULTS_FORMAT = 1
_OWN_FILES = (
    "results.json",
    "intervals.json",
    "split.json",
    "inputs.json",
    "description.json",
    "config.yaml",
)
_OWN_FOLDERS = ("checkpoints", "tensorboard")
_SCRATCH_FILES = f".*.{'[0-9a-f]' * 8}.part"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        if not str(path).strip():
            raise InputError("The name of the run's folder is empty. Name a folder.")
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.tensorboard = self.path / "tensorboard"
        self.last = self.path / "checkpoints" / "last.pt"
        self.previous = self.path / "checkpoints" / "previous.pt"
        self.best = self.path / "checkpoints" / "best.pt"
        self.start = self.path / "checkpoints" / "start.pt"
        self.final = self.path / "checkpoints" / "final.pt"

    def require_usable(self, *, resume: bool) -> None:
        """Refuse to write over another program's files, or over a run that is not resumed."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"run_dir {self.path} is a file. Name a folder.")
        if foreign := self._foreign_entries():
            raise InputError(
                f"{self.path} holds {listing(foreign)}, which a run would overwrite, but metalearn "
                "did not write them or they are damaged. Choose another run_dir."
            )
        found = [name for name in (*_OWN_FOLDERS, *_OWN_FILES) if (self.path / name).exists()]
        if found and not resume:
            raise InputError(
                f"{self.path} already holds a run ({listing(found)}). Resume it with "
                f"{setting('resume', True)}, or choose another run_dir."
            )
        if self.best.exists() and not self.can_resume():
            raise InputError(
                f"{self.last} is missing, and starting afresh would overwrite best.pt. Copy "
                "best.pt to last.pt to resume from there, or choose another run_dir."
            )

    def _foreign_entries(self) -> list[str]:
        files = [name for name in _OWN_FILES if (self.path / name).exists()]
        ours = [name for name in files if self._has_format_number(name)]
        # A run writes split.json before it makes its folders. Checkpoints are checked when read.
        if "split.json" in ours or (ours and self.can_resume()):
            return [] if self.can_resume() else [name for name in files if name not in ours]
        paths = [self.path / name for name in _OWN_FOLDERS]
        used = [p.name for p in paths if p.is_file() or (p.is_dir() and any(p.iterdir()))]
        if self.can_resume() and not files:  # the checkpoints were copied without the rest
            used.remove("checkpoints")
        is_started = ours == ["config.yaml"] and is_command_config(self.read_config())
        return used + [name for name in files if not (is_started and name in ours)]

    def _has_format_number(self, name: str) -> bool:
        try:
            self.read_config() if name == self.config.name else self.read_json(name)
        except (InputError, OSError) as error:
            if isinstance(error, NewerFormat):
                raise
            return False
        return True

    def can_resume(self) -> bool:
        return self.last.exists() or self.previous.exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops the lock when its process ends, however that happens."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(timeout=1)
        except Timeout:
            raise RunError(
                f"Another process is writing to {self.path}. Wait for it or stop it, or choose "
                "another run_dir."
            ) from None
        with held:
            for scratch in (
                *self.path.glob(_SCRATCH_FILES),
                *self.last.parent.glob(_SCRATCH_FILES),
            ):
                scratch.unlink()  # a write that was killed
            yield

    def write_config(self, config: Mapping[str, Any]) -> None:
        with atomic_write(self.config) as scratch:
            text = yaml.safe_dump({"format": FORMAT, **config}, sort_keys=False, allow_unicode=True)
            scratch.write_text(text, encoding="utf-8")

    def read_config(self) -> dict[str, Any]:
        if not self.config.is_file():
            raise InputError(f"{self.path} has no config.yaml. Name the run_dir of a training run.")
        try:
            content = yaml.safe_load(self.config.read_text(encoding="utf-8-sig"))
        except (yaml.YAMLError, UnicodeError) as error:
            raise InputError(f"{self.config} is damaged ({first_line(error)}). Fix it.") from error
        require_format(content, FORMAT, self.config)
        return {key: value for key, value in content.items() if key != "format"}

    def read_settings(self) -> dict[str, Any]:
        """The configuration, or for a run that was made in Python the settings that it recorded."""
        recorded = (self.read_json("description.json") or {}).get("settings", {})
        given = self.read_config() if self.config.is_file() else {}
        return recorded | ({"config": given} if recorded and given else given)

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        version = RESULTS_FORMAT if name == "results.json" else FORMAT
        with atomic_write(self.path / name) as scratch:
            scratch.write_text(as_json(content, version) + "\n", encoding="utf-8")

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.path / name
        if not path.exists():
            return None
        try:
            content = json.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). Restore or delete it.") from error
        require_format(content, FORMAT, path)
        return {key: value for key, value in content.items() if key != "format"}

    def require_split(self, description: dict[str, Any]) -> None:
        then, now = self.read_json("split.json"), json.loads(json.dumps(description))
        if then is not None and then != now:
            changed = [key for key in then | now if then.get(key) != now.get(key)]
            raise InputError(
                f"The data or its split is not as {self.path / 'split.json'} says it was, in its "
                f"{' and '.join(changed)}, so test tasks may have been trained on. Use the run's "
                "own data, split and split seed."
            )

    def best_checkpoint(self) -> Path:
        for path in (self.best, self.last, self.previous):
            if path.exists():
                if path != self.best:
                    log.warning("Warning: no validation gave a best.pt, so %s is used.", path.name)
                return path
        raise InputError(f"{self.path} has no checkpoints. Name the run_dir of a trained run.")

    def final_checkpoint(self) -> Path:
        if not self.final.exists():
            raise InputError(
                f"{self.final} is missing. Resume the run with "
                f"{setting('trainer.final_fit', True)}."
            )
        return self.final

    def last_checkpoint(self) -> Path:
        if not self.last.exists():
            raise InputError(f"{self.last} is missing. Name the run_dir of a trained run.")
        return self.last


def is_command_config(config: Mapping[str, Any]) -> bool:
    """Whether the train command wrote this configuration, and not a user of ``Trainer``."""
    sections = [config.get(name) for name in ("data", "model", "algorithm")]
    has_targets = all(isinstance(each, Mapping) and "_target_" in each for each in sections)
    return has_targets and "trainer" in config


def as_json(content: dict[str, Any], version: int = RESULTS_FORMAT) -> str:
    return json.dumps(_without_nan({"format": version, **content}), indent=2)


def _without_nan(value: Any) -> Any:
    """Replace NaN and infinity, which JSON cannot hold, with ``None``."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
