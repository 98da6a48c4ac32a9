"""Timing every contender on one workload, in turns."""

import shutil
import subprocess
import tempfile
import time
from concurrent.futures import Executor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import CONTENDERS, Step, is_installed
from benchmarks.measuring import fresh_process, median_seconds, peak_megabytes, set_up
from benchmarks.user_workloads import CASES, can_run, started
from benchmarks.workloads import WORKLOADS

_SECONDS_IN_A_TURN = 0.7
_step: list[Step] = []  # in a contender's process, its fastest way


def compare(name: str, rounds: int, device: str, against: str | None = None) -> dict[str, Any]:
    """``against`` is a git revision, whose metalearn is then one more contender."""
    names = [who for who in CONTENDERS if is_installed(who) and can_run(name, who, device)]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = {contender: stack.enter_context(fresh_process()) for contender in names}
        if against is not None and name in WORKLOADS:
            release = _checked_out(against, scratch / "release")
            processes[against] = stack.enter_context(fresh_process(release))

        def prepared(who: str, process: Executor) -> dict[str, Any]:
            # Only metalearn's time with nothing cached is reported.
            cache = str(scratch) if who == "metalearn" else None
            return process.submit(_prepare, who, name, device, cache).result()

        rows = {contender: prepared(contender, each) for contender, each in processes.items()}
        with fresh_process() as again:
            cached = prepared("metalearn", again)
            rows["metalearn"]["first_call_cached_seconds"] = cached["first_call_seconds"]
            _compare_with_float64(name, rows, again, device)
        turns: dict[str, list[float]] = {contender: [] for contender in processes}
        for _ in range(rounds):
            for contender, process in processes.items():
                time.sleep(0.05)  # for the last one's threads to stop spinning
                turns[contender].append(1000 * process.submit(_take_turn).result())
        for contender, process in processes.items():
            rows[contender] |= {
                "turns": [round(milliseconds, 4) for milliseconds in turns[contender]],
                "peak_megabytes": process.submit(_peak).result(),
            }
    return rows


def _checked_out(revision: str, folder: Path) -> Path:
    archive = folder.with_suffix(".zip")
    command = ["git", "archive", f"--output={archive}", revision, "metalearn"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    shutil.unpack_archive(archive, folder)
    return folder


def _compare_with_float64(name: str, rows: dict[str, Any], process: Executor, device: str) -> None:
    plain = process.submit(_in_float64, name, "plain loop", device).result()
    # In float32, rounding flips some ReLUs, and further inner steps amplify that.
    tolerance = 5e-3 if CASES[name].steps == 1 else 5e-2
    for who, row in rows.items():
        expected = plain
        if who == "support":
            expected = process.submit(_in_float64, name, who, device, execution="loop").result()
        error = float(np.linalg.norm(row.pop("gradient") - expected) / np.linalg.norm(expected))
        row["gradient_error"] = error
        if not error < tolerance:
            raise SystemExit(f"On {name}, the gradient of {who} is off by {error:.2%}.")


def _in_float64(name: str, who: str, device: str, **options: Any) -> np.ndarray:
    return _flat(started(name, who, device, torch.float64, **options)[0]())


def _flat(gradients: Any) -> np.ndarray:
    return np.concatenate([np.ravel(g.cpu() if torch.is_tensor(g) else g) for g in gradients])


def _prepare(who: str, name: str, device: str, cache: str | None) -> dict[str, Any]:
    """Any other name than a contender's is that of a revision, which this process has imported."""
    set_up(cache, tunes_allocator=who in CONTENDERS and who != "JAX")
    ways, gradients = started(name, who if who in CONTENDERS else "metalearn", device), []
    first_call = median_seconds(lambda: gradients.append(_flat(ways[0]())))
    for way in ways[1:]:
        way()
    _step.append(min(ways, key=lambda way: median_seconds(way, 0.2)) if ways[1:] else ways[0])
    return {"first_call_seconds": first_call, "gradient": gradients[0]}


def _take_turn() -> float:
    return median_seconds(_step[0], _SECONDS_IN_A_TURN)


def _peak() -> float:
    return peak_megabytes(_step[0])
