"""Timing every contender on one workload, in turns."""

import shutil
import statistics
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
from benchmarks.measuring import fresh_process, median_seconds, peak_megabytes, use_cache
from benchmarks.workloads import WORKLOADS

_SECONDS_IN_A_TURN = 0.7
_step: list[Step] = []  # in a contender's process, its fastest way


def compare(name: str, rounds: int, device: str, against: str | None = None) -> dict[str, Any]:
    """``against`` is a git revision, whose metalearn is then one more contender."""
    names = [c for c in CONTENDERS if is_installed(c) and (c != "JAX" or device == "cpu")]
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = {contender: stack.enter_context(fresh_process()) for contender in names}
        if against is not None:
            release = _checked_out(against, scratch / "release")
            processes[against] = stack.enter_context(fresh_process(release))

        def prepared(contender: str, process: Executor) -> dict[str, Any]:
            library = "metalearn" if contender == against else contender
            cache = str(scratch / "caches" / contender)
            return process.submit(_prepare, library, name, device, cache).result()

        rows = {contender: prepared(contender, each) for contender, each in processes.items()}
        with fresh_process() as again:
            cached = prepared("metalearn", again)
        rows["metalearn"]["first_call_cached_seconds"] = cached["first_call_seconds"]
        _require_agreement(name, rows)
        turns: dict[str, list[float]] = {contender: [] for contender in processes}
        for _ in range(rounds):
            for contender, process in processes.items():
                time.sleep(0.05)  # for the last one's threads to stop spinning
                turns[contender].append(1000 * process.submit(_take_turn).result())
        for contender, process in processes.items():
            rows[contender] |= {
                "milliseconds": statistics.median(turns[contender]),
                "turns": turns[contender],
                "peak_megabytes": process.submit(_peak).result(),
            }
        ceiling = processes["plain loop"].submit(_convolution_gigaflops, device).result()
    return {"contenders": rows, "convolution_gigaflops": ceiling}


def _checked_out(revision: str, folder: Path) -> Path:
    archive = folder.with_suffix(".zip")
    command = ["git", "archive", f"--output={archive}", revision, "metalearn"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    shutil.unpack_archive(archive, folder)
    return folder


def _require_agreement(name: str, rows: dict[str, Any]) -> None:
    gradients = {contender: row.pop("gradient") for contender, row in rows.items()}
    expected = gradients["plain loop"]
    # In float32, rounding flips some ReLUs, and further inner steps amplify that.
    tolerance = 5e-3 if WORKLOADS[name].steps == 1 else 5e-2
    for contender, gradient in gradients.items():
        error = float(np.linalg.norm(gradient - expected) / np.linalg.norm(expected))
        rows[contender]["gradient_error"] = error
        if not error < tolerance:
            raise SystemExit(f"On {name}, {contender}'s gradient is off by {error:.2%}.")


def _prepare(contender: str, name: str, device: str, cache: str) -> dict[str, Any]:
    use_cache(cache)
    work = WORKLOADS[name]
    ways = CONTENDERS[contender](work, work.model().to(device), work.batch().to(device))
    first_calls = {way: median_seconds(way) for way in ways}
    fastest = min(ways, key=lambda way: median_seconds(way, 0.2)) if ways[1:] else ways[0]
    _step.append(fastest)
    parts = [np.ravel(part.cpu() if torch.is_tensor(part) else part) for part in fastest()]
    return {"first_call_seconds": first_calls[fastest], "gradient": np.concatenate(parts)}


def _take_turn() -> float:
    return median_seconds(_step[0], _SECONDS_IN_A_TURN)


def _peak() -> float:
    return peak_megabytes(_step[0])


def _convolution_gigaflops(device: str) -> float:
    x, kernel = (
        torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
        for shape in ((32, 128, 32, 32), (128, 128, 3, 3))
    )
    seconds = median_seconds(lambda: torch.conv2d(x, kernel, padding=1), 1.0)
    return 2 * x.numel() * kernel[0].numel() / seconds / 1e9
