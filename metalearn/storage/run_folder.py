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
from metalearn.storage.specs import Stored, without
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
        if fault := self._fault(resume):
            raise InputError(f"{self.path} {fault}, or choose another run_dir.")
        for path in (*(self.path / name for name in _DERIVED_FILES), self.final):
            if path.exists() and not _is_readable(path):
                log.warning("Warning: %s is damaged, and will be written again.", path)
                path.replace(path.with_suffix(".damaged"))

    def _fault(self, resume: bool) -> str | None:
        """Why no run may be written here, with the fix."""
        if self.path.is_file():
            return "is a file. Move it"
        used = [name for name in (*_OWN_FOLDERS, *_OWN_FILES) if _holds_anything(self.path / name)]
        ours = [name for name in used if name in _OWN_FILES and _is_readable(self.path / name)]
        if self.can_resume() and (ours or used == ["checkpoints"]):
            ours = used  # checkpoints are checked when they are read
        elif "split.json" in ours:  # a run writes it before it makes its folders
            ours += _OWN_FOLDERS
        elif ours != ["config.yaml"] or not is_command_config(_read(self.config)):
            ours = []  # only the train command writes another file before split.json
        if foreign := listing(name for name in used if name not in ours):
            return f"holds {foreign}, which metalearn did not write or are damaged. Move them"
        if used and not resume:
            return f"already holds a run. Resume it with {setting('resume', True)}"
        if self.best.exists() and not self.can_resume():
            return "lacks last.pt, so a new start would overwrite best.pt. Copy that to last.pt"
        return None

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
        """The configuration of a run of the train command."""
        if is_command_config(config := self.read_settings()):
            return config
        if config or self.can_resume():
            raise InputError(
                f"{self.path} was made by Trainer in Python, and has no configuration to build "
                "from. Run that script again, or use ml.evaluate(ml.load(run), tasks). A run "
                "without description.json needs ml.load(run, algorithm=...)."
            )
        raise InputError(f"{self.path} has no config.yaml. Name the run_dir of a training run.")

    def read_settings(self) -> Stored:
        """The configuration, or for a run that was made in Python the settings that it recorded."""
        recorded = (self.read_json("description.json") or {}).get("settings", {})
        given = _read(self.config) if self.config.is_file() else {}
        return recorded | ({"config": given} if recorded and given else given)

    def write_json(self, name: str, content: Stored) -> None:
        version = RESULTS_FORMAT if name == "results.json" else FORMAT
        text = as_json(content, version)
        text = as_json(content | {"checksum": checksum(text.encode())}, version)
        with atomic_write(self.path / name) as scratch:
            scratch.write_text(text + "\n", encoding="utf-8")

    def read_json(self, name: str) -> Stored | None:
        return _read(path) if (path := self.path / name).exists() else None

    def require_split(self, description: Stored) -> None:
        then, now = self.read_json("split.json"), json.loads(json.dumps(description))
        if then is not None and then != now:
            changed = [key for key in then | now if then.get(key) != now.get(key)]
            raise InputError(
                f"The data or its split is not as {self.path / 'split.json'} says it was, in its "
                f"{' and '.join(changed)}, so test tasks may have been trained on. Use the run's "
                "own data, split and split seed."
            )


def _holds_anything(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


def _is_readable(path: Path) -> bool:
    try:
        read_tensors(path, "") if path.suffix == ".pt" else _read(path)
    except NewerFormat:
        raise
    except (InputError, OSError):
        return False
    return True


def _read(path: Path) -> Stored:
    """The content of a YAML or JSON file, in today's format. Older ones have no checksum."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        if path.suffix == ".yaml":
            content, line = yaml.safe_load(text), re.match(r"# checksum (\w+)", text)
            expected, covered = line and line[1], text.partition("\n")[2]
        else:
            content = json.loads(text)
            expected = isinstance(content, dict) and content.pop("checksum", None)
            covered = json.dumps(content, indent=2)
        if expected and checksum(covered.encode()) != expected:
            raise ValueError("its checksum is wrong")
    except (ValueError, yaml.YAMLError) as error:
        advice = "Restore it, or after an edit delete its checksum"
        if path.name in _DERIVED_FILES:
            advice = f"Resume the run with {setting('resume', True)} to write it again"
        raise DamagedFile(f"{path} is damaged ({first_line(error)}). {advice}.") from error
    return without(upgraded(path.stem, content, path), "format")


def is_command_config(config: Mapping[str, object]) -> bool:
    """Whether the train command wrote this configuration, and not a user of ``Trainer``."""
    sections = [config.get(name) for name in ("data", "model", "algorithm")]
    has_targets = all(isinstance(each, Mapping) and "_target_" in each for each in sections)
    return has_targets and "trainer" in config and "execution" in config


def as_json(content: Stored, version: int = RESULTS_FORMAT) -> str:
    """NaN and infinity, which JSON cannot hold, become null."""
    plain = json.loads(json.dumps({"format": version, **content}), parse_constant=lambda _: None)
    return json.dumps(plain, indent=2)
