"""What the train command does for ``torchrun`` and for sweepers."""

import math
import os
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf

from metalearn.execution.ranks import from_every_rank
from metalearn.storage.run_folder import RunFolder


def restarted_run() -> str | None:
    """The folder that this job used, before ``torchrun`` restarted its workers."""
    note = _agents_note()
    found = from_every_rank(note.read_text(encoding="utf-8") if note and note.exists() else None)
    return next(filter(None, found), None)


def note_for_restart(folder: RunFolder) -> None:
    if (note := _agents_note()) and os.environ.get("LOCAL_RANK") == "0":
        note.write_text(str(folder.path), encoding="utf-8")


def _agents_note() -> Path | None:
    # An agent has a new folder for each job, with ATTEMPT/RANK/error.json in it.
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    is_there = len(error_file.parents) > 3 and error_file.parents[2].is_dir()
    return error_file.parents[2] / "metalearn_run.txt" if is_there else None


def sweep_score(job: HydraConf, folder: RunFolder | None) -> float:
    """The best validation score, turned so that the sweeper's direction improves it.

    A run that diverged, which has no ``folder``, gets the worst.
    """
    maximises = "max" in str(job.sweeper.get("direction"))
    results: dict[str, Any] = (folder and folder.read_json("results.json")) or {}
    name, value = next(iter(results.get("val", {"loss": None}).items()))
    if value is None:
        return -math.inf if maximises else math.inf
    if name == "accuracy" and results["monitor_mode"] == "max":
        return value if maximises else 1 - value
    return value if maximises == (results["monitor_mode"] == "max") else -value
