"""Whole runs under ``auto``: short ones from an empty cache, a long one, and two at once."""

import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from benchmarks.measuring import fresh_process, median_seconds, set_up
from benchmarks.user_workloads import CASES, started

_SECONDS_OF_A_RUN, _SECONDS_OF_A_LONG_RUN = 60, 120
#: What ``GOMP_SPINCOUNT`` is if nothing sets it.
_SPINNING = {"GOMP_SPINCOUNT": "300000"}
_RECIPES = (
    "experiment=sinusoid",
    "experiment=omniglot_5w1s trainer.steps=100 trainer.test_tasks=50",
)


def _from_an_empty_cache(measure: Callable[..., dict[str, Any]], *arguments: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache, fresh_process() as process:
        process.submit(set_up, cache).result()
        return process.submit(measure, *arguments).result()


def _short_run(name: str, device: str) -> dict[str, Any]:
    """As many calls as the plain loop makes in a minute, judged before and after."""
    (plain,) = started(name, "plain loop", device)
    plain()
    before = median_seconds(plain, 2.0)
    calls = math.ceil(_SECONDS_OF_A_RUN / before)
    (step,) = started(name, "metalearn", device, execution="auto", expected_calls=calls)
    times = [median_seconds(step) for _ in range(calls)]
    plain_seconds = calls * (before + median_seconds(plain, 2.0)) / 2
    row = {"workload": name, "calls": calls, "plain_seconds": plain_seconds}
    return row | {"seconds": sum(times), "longest": max(times)}


def _long_run() -> dict[str, Any]:
    (step,) = started("sine", "metalearn", "cpu", execution="auto", expected_calls=10**6)
    times, end = [], time.perf_counter() + _SECONDS_OF_A_LONG_RUN
    while time.perf_counter() < end:
        times.append(median_seconds(step))
    early, late = (1000 * statistics.median(part) for part in (times[:2000], times[-2000:]))
    return {"early": early, "late": late, "longest": max(times)}


def measure_whole_runs(device: str) -> list[dict[str, Any]]:
    return [_from_an_empty_cache(_short_run, name, device) for name in CASES]


def measure_long_run() -> dict[str, Any]:
    return _from_an_empty_cache(_long_run)


def _seconds_at_once(count: int, recipe: str, variables: dict[str, str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        runs = [
            subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "metalearn",
                    "train",
                    *recipe.split(),
                    f"run_dir={folder}/{n}",
                ],
                env=os.environ | variables,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            for n in range(count)
        ]
        if {run.wait() for run in runs} != {0}:
            raise SystemExit(f"python train.py {recipe} failed.")
        return time.perf_counter() - began


def measure_sharing() -> list[dict[str, Any]]:
    rows = []
    for recipe in _RECIPES:
        _seconds_at_once(1, f"{recipe} trainer.steps=2", {})  # fills the caches
        for policy, variables in {
            "sleep, as by default": {},
            "spin, as in torch": _SPINNING,
        }.items():
            one, two = (_seconds_at_once(count, recipe, variables) for count in (1, 2))
            row = {"recipe": f"`{recipe}`", "policy": policy}
            rows.append(row | {"one": one, "two": two, "ratio": two / one})
    return rows
