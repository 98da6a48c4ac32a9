"""A run's folder: claiming it, and reading and writing its files."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from metalearn.core.errors import (
    DamagedFile,
    InputError,
    NewerFormat,
    RunError,
    first_line,
    listing,
)
from metalearn.core.files import atomic_write, checksum, read_tensors
from metalearn.core.wording import setting
from metalearn.storage.specs import Stored
from metalearn.storage.upgrading import FORMAT, upgraded

log = logging.getLogger(__name__)

#: The version of ``results.json`` and of what ``evaluate`` prints, which scripts read.
RESULTS_FORMAT = 1
#: Resuming a run writes these again.
_DERIVED_FILES = ("results.json", "intervals.json", "inputs.json", "description.json")
_OWN_FILES = (*_DERIVED_FILES, "split.json", "config.yaml")
_CHECKPOINTS = ("last", "previous", "best", "start", "final")
_OWN_FOLDERS = ("checkpoints", "tensorboard")
_SCRATCH_FILES = f".*.{'[0-9a-f]' * 8}.part"
_CHECKSUM_LINE = "# checksum {}: if you edit this file, delete this line\n"


class RunFolder:
    """The paths of a run's files. It checks and upgrades those that are text as it reads them."""

    def __init__(self, path: str | Path) -> None:
        if not str(path).strip():
            raise InputError("The name of the run's folder is empty. Name a folder.")
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.tensorboard = self.path / "tensorboard"
        self.last, self.previous, self.best, self.start, self.final = (
            self.path / f"checkpoints/{name}.pt" for name in _CHECKPOINTS
        )

    def require_usable(self, *, resume: bool) -> None:
        """Refuse to write over another program's files, or over a run that is not resumed.

        Damaged files that resuming writes again are renamed, so that nothing reads them.
        """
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
        for path in (*(self.path / name for name in _DERIVED_FILES), self.final):
            if resume and path.exists() and not self._is_readable(path):
                log.warning("Warning: %s is damaged, and will be written again.", path)
                path.replace(path.with_suffix(".damaged"))

    def _foreign_entries(self) -> list[str]:
        """The files and folders that have the names of a run's, but that no run wrote."""
        files = [name for name in _OWN_FILES if (self.path / name).exists()]
        ours = [name for name in files if self._is_readable(self.path / name)]
        # A run writes split.json before it makes its folders. Checkpoints are checked when read.
        if "split.json" in ours or (ours and self.can_resume()):
            return [] if self.can_resume() else [name for name in files if name not in ours]
        paths = [self.path / name for name in _OWN_FOLDERS]
        used = [p.name for p in paths if p.is_file() or (p.is_dir() and any(p.iterdir()))]
        if self.can_resume() and not files:  # the checkpoints were copied without the rest
            used.remove("checkpoints")
        is_started = ours == ["config.yaml"] and is_command_config(self.read_config())
        return used + [name for name in files if not (is_started and name in ours)]

    def _is_readable(self, path: Path) -> bool:
        try:
            if path == self.final:
                read_tensors(path, "")
            else:
                self.read_config() if path == self.config else self.read_json(path.name)
        except NewerFormat:
            raise
        except (InputError, OSError):
            return False
        return True

    def can_resume(self) -> bool:
        return self.last.exists() or self.previous.exists()

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out. The system releases the lock even if this one is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(timeout=1)
        except Timeout:
            raise RunError(
                f"Another process is writing to {self.path}. Wait for it or stop it, or choose "
                "another run_dir."
            ) from None
        with held:
            for folder in (self.path, self.last.parent):
                for scratch in folder.glob(_SCRATCH_FILES):
                    scratch.unlink()  # left by a write that was killed
            yield

    def write_config(self, config: Mapping[str, object]) -> None:
        text = yaml.safe_dump({"format": FORMAT, **config}, sort_keys=False, allow_unicode=True)
        with atomic_write(self.config) as scratch:
            scratch.write_text(_CHECKSUM_LINE.format(checksum(text.encode())) + text, "utf-8")

    def read_config(self) -> Stored:
        if not self.config.is_file():
            raise InputError(f"{self.path} has no config.yaml. Name the run_dir of a training run.")
        with _noticing_damage(self.config, "Restore it, or after an edit delete its first line"):
            content = yaml.safe_load(text := self.config.read_text(encoding="utf-8-sig"))
            if line := re.match(r"# checksum (\w+).*\n", text):
                _require_checksum(text[line.end() :], line[1])
        return _current(content, self.config)

    def read_settings(self) -> Stored:
        """The configuration, or for a run that was made in Python the settings that it recorded."""
        recorded = (self.read_json("description.json") or {}).get("settings", {})
        given = self.read_config() if self.config.is_file() else {}
        return recorded | ({"config": given} if recorded and given else given)

    def write_json(self, name: str, content: Stored) -> None:
        version = RESULTS_FORMAT if name == "results.json" else FORMAT
        text = as_json(content, version)
        text = as_json(content | {"checksum": checksum(text.encode())}, version)
        with atomic_write(self.path / name) as scratch:
            scratch.write_text(text + "\n", encoding="utf-8")

    def read_json(self, name: str) -> Stored | None:
        if not (path := self.path / name).exists():
            return None
        resume = f"Resume the run with {setting('resume', True)} to write it again"
        with _noticing_damage(path, resume if name in _DERIVED_FILES else "Restore or delete it"):
            content = json.loads(path.read_text(encoding="utf-8-sig"))
            if isinstance(content, dict) and (expected := content.pop("checksum", None)):
                _require_checksum(json.dumps(content, indent=2), expected)
        return _current(content, path)

    def require_split(self, description: Stored) -> None:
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

    def checkpoint(self, which: str) -> Path:
        """The file for ``"best"``, ``"last"`` or ``"final"``, which must exist."""
        if which == "best":
            return self.best_checkpoint()
        if not (path := self.last.with_stem(which)).exists():
            key = "trainer.final_fit" if which == "final" else "resume"
            raise InputError(f"{path} is missing. Train again with {setting(key, True)}.")
        return path


@contextmanager
def _noticing_damage(path: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, yaml.YAMLError) as error:
        raise DamagedFile(f"{path} is damaged ({first_line(error)}). {advice}.") from error


def _require_checksum(text: str, expected: str) -> None:
    if checksum(text.encode()) != expected:
        raise ValueError("its checksum is wrong")


def _current(content: Stored, path: Path) -> Stored:
    return {k: v for k, v in upgraded(path.stem, content, path).items() if k != "format"}


def is_command_config(config: Mapping[str, object]) -> bool:
    """Whether the train command wrote this configuration, and not a user of ``Trainer``."""
    sections = [config.get(name) for name in ("data", "model", "algorithm")]
    has_targets = all(isinstance(each, Mapping) and "_target_" in each for each in sections)
    return has_targets and "trainer" in config


def as_json(content: Stored, version: int = RESULTS_FORMAT) -> str:
    """NaN and infinity, which JSON cannot hold, become null."""
    plain = json.loads(json.dumps({"format": version, **content}), parse_constant=lambda _: None)
    return json.dumps(plain, indent=2)
