"""Kills runs at random moments, and watches the memory of a long one."""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from benchmarks.figures import keep, metalearn
from metalearn.storage.run_folder import RunFolder

#: Has every kind of state: Adam, a schedule, masks with a rewind, loss weights and learnt rates.
RECIPE = """experiment=oscillator model.hidden=[8,8] algorithm.steps=1 algorithm.learn_rates=true
    pruning=magnitude pruning.rewind=true trainer.meta_batch=3 trainer.checkpoint_every=2
    trainer.log_every=3 trainer.validate_every=10 trainer.val_tasks=2 trainer.test_tasks=2
    trainer.check=skip"""
_LONG = "trainer.validate_every=100 trainer.checkpoint_every=100 trainer.val_tasks=50"
_PRELOADED = [
    "benchmarks.figures",
    "metalearn.training.pictures",
    "torch.utils.tensorboard",
    "torch._dynamo",
]


def started(overrides: str, folder: Path) -> BaseProcess:
    # Forked from a process that has done the imports, so that kills land in the run itself.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    words = ["train", *overrides.split(), f"run_dir={folder}", "resume=true"]
    process = context.Process(target=_train, args=(words, folder.with_suffix(".log")))
    process.start()
    return process


def _train(words: list[str], log: Path) -> None:
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    metalearn(*words)


def outcome(path: Path) -> dict[str, Any]:
    """All that a run leaves, but for its times."""
    folder = RunFolder(path)
    found: dict[str, Any] = {p.name: torch.load(p) for p in (folder.last, folder.best)}
    for checkpoint in found.values():
        del checkpoint["callbacks"]["TensorBoard"]["events"], checkpoint["trainer"]["seconds"]
    files = (LegacyEventFileLoader(str(file)) for file in sorted(folder.tensorboard.iterdir()))
    points = Counter(
        (value.tag, event.step, value.simple_value)
        for file in files
        for event in file.Load()
        for value in event.summary.value
        if value.HasField("simple_value") and not value.tag.endswith("per_second")
    )
    results = (folder.read_json("results.json") or {}) | {"seconds": None}
    return _plain(found) | {"results": results, "points": points}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.numpy().tobytes() if isinstance(value, torch.Tensor) else value


def survive_kills(scratch: Path, kills: int, steps: int, seed: int) -> Counter[str]:
    """Every third kill waits for a checkpoint's write. Raises if a run ends differently."""
    overrides = f"{RECIPE} trainer.steps={steps}"
    chance, counts = random.Random(seed), Counter[str]()
    whole = started(overrides, scratch / "whole")
    began = time.perf_counter()
    whole.join()
    seconds, expected = time.perf_counter() - began, outcome(scratch / "whole")
    while counts["kills"] < kills:
        folder = scratch / f"killed{counts['runs']}"
        while True:
            process = started(overrides, folder)
            process.join(chance.uniform(0, seconds / 2) if counts["kills"] < kills else None)
            while counts["kills"] % 3 == 1 and process.is_alive() and not _is_writing(folder):
                time.sleep(1e-4)
            process.kill()
            process.join()
            if process.exitcode != -9:
                break
            counts.update(["kills"] + ["kills in a checkpoint's write"] * _is_writing(folder))
        found = outcome(folder) if process.exitcode == 0 else {}
        if wrong := [key for key in expected if found.get(key) != expected[key]]:
            raise AssertionError(f"{wrong} differ:\n{folder.with_suffix('.log').read_text()}")
        counts["runs"] += 1
    return counts


def _is_writing(folder: Path) -> bool:
    return any(folder.glob("checkpoints/.*.part"))


def memory_by_step(scratch: Path, steps: int) -> dict[int, float]:
    """Resident megabytes, at each tenth of a run of the default recipe. It needs Linux."""
    folder, sizes = RunFolder(scratch / "long"), dict[int, float]()
    process = started(f"{_LONG} trainer.steps={steps} execution=batched", folder.path)
    while process.is_alive():
        pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
        step = torch.load(folder.last)["step"] if folder.last.exists() else 0
        if step and pages:
            sizes[-(-10 * step // steps) * steps // 10] = pages * os.sysconf("SC_PAGE_SIZE") / 2**20
        process.join(0.5)
    if process.exitcode:
        raise AssertionError(folder.path.with_suffix(".log").read_text())
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills = parser.parse_args().kills
    with tempfile.TemporaryDirectory() as scratch:
        counts = survive_kills(Path(scratch), kills, steps=150, seed=0)
        sizes = memory_by_step(Path(scratch), 20_000)
    first, *_, last = sizes
    row = {name.capitalize(): str(count) for name, count in counts.items()}
    row |= {f"Memory at step {step:,}": f"{sizes[step]:.0f} MB" for step in (first, last)}
    keep("crashes", f"stress --kills {kills}", [row])


if __name__ == "__main__":
    main()
