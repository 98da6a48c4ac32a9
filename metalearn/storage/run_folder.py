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

from metalearn.core.errors import InputError, RunError, first_line, listing, require_format
from metalearn.core.files import atomic_write

log = logging.getLogger(__name__)

#: The version of every file in a run. Raise it, with a migration, when one changes its meaning.
FORMAT = 1
_OWN_ENTRIES = ("checkpoints", "tensorboard", "results.json", "split.json", "config.yaml")


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.tensorboard = self.path / "tensorboard"
        self.last = self.path / "checkpoints" / "last.pt"
        self.previous = self.path / "checkpoints" / "previous.pt"
        self.best = self.path / "checkpoints" / "best.pt"
        self.start = self.path / "checkpoints" / "start.pt"

    def require_usable(self, *, resume: bool) -> None:
        """Refuse to write over a run, unless the caller means to go on with it."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"run_dir {self.path} is a file. Name a folder.")
        found = [name for name in _OWN_ENTRIES if (self.path / name).exists()]
        if found and not resume:
            raise InputError(
                f"{self.path} already holds a run ({listing(found)}). Go on with it by "
                "resume=true, or choose another run_dir."
            )
        if self.best.exists() and not self.can_resume():
            raise InputError(
                f"{self.last} is missing, and starting afresh would overwrite best.pt. Copy "
                "best.pt to last.pt to go on from there, or choose another run_dir."
            )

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
            for scratch in (*self.path.glob(".*.part"), *self.last.parent.glob(".*.part")):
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
            raise InputError(f"{self.config} is damaged ({first_line(error)}). Mend it.") from error
        require_format(content, FORMAT, self.config)
        return {key: value for key, value in content.items() if key != "format"}

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        with atomic_write(self.path / name) as scratch:
            scratch.write_text(as_json(content) + "\n", encoding="utf-8")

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


def as_json(content: dict[str, Any]) -> str:
    return json.dumps(_without_nan({"format": FORMAT, **content}), indent=2)


def _without_nan(value: Any) -> Any:
    """JSON has no word for NaN or infinity."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
