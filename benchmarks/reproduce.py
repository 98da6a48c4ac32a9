"""Make the runs behind the results page, and keep a record of each. An unfinished run resumes."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.catalogue import CATALOGUE, Entry

RECORDS = Path(__file__).parent / "records"
_METALEARN = [sys.executable, "-m", "metalearn"]


def recorded(entry: Entry, folder: Path) -> dict[str, Any]:
    """Runs with an empty cache, so that the time includes decoding and compiling."""
    overrides, is_resumed = entry.overrides, folder.exists()
    with tempfile.TemporaryDirectory() as cache:
        environment = {"METALEARN_DATA": "data", **os.environ, "METALEARN_CACHE": cache}
        environment |= {"TORCHINDUCTOR_CACHE_DIR": cache, "OMP_NUM_THREADS": str(entry.threads)}

        def training(overrides: str) -> list[str]:
            data = environment["METALEARN_DATA"]
            words = [word.replace("$METALEARN_DATA", data) for word in overrides.split()]
            return [*_METALEARN, "train", *words, f"run_dir={folder}", "resume=true"]

        began = time.perf_counter()
        if entry.seconds:
            steps = _steps_within(entry.seconds, training(overrides), environment, folder)
            overrides += f" trainer.steps={steps}"
        subprocess.run(training(overrides), env=environment, check=True)
        seconds = time.perf_counter() - began
        retests = {
            name: subprocess.check_output(
                [*_METALEARN, "evaluate", str(folder), *changes.split()], env=environment
            )
            for name, changes in entry.retests.items()
        }
    return {
        "command": f"python train.py {overrides}",
        "processor": processor(),
        "threads": entry.threads,
        "torch": version("torch"),
        "whole_seconds": None if is_resumed else round(seconds),
        "results": json.loads((folder / "results.json").read_text()),
        "retests": {name: json.loads(output)["test"] for name, output in retests.items()},
        "validation": _validation_curve(folder),
    }


def _steps_within(
    seconds: int, command: list[str], environment: dict[str, str], folder: Path
) -> int:
    """Train for so long after the first checkpoint, and then stop as a user would."""
    import torch  # only here, as it is slow to import

    last = folder / "checkpoints/last.pt"
    with subprocess.Popen(command, env=environment) as process:
        while not last.exists() and process.poll() is None:
            time.sleep(0.1)
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.terminate()
        else:
            if process.returncode:
                raise subprocess.CalledProcessError(process.returncode, command)
    return torch.load(last)["step"]


def _validation_curve(folder: Path) -> list[dict[str, float]]:
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    points = events.Scalars("val/accuracy") if "val/accuracy" in events.Tags()["scalars"] else []
    return [
        {
            "step": point.step,
            "seconds": round(point.wall_time - points[0].wall_time),
            "accuracy": round(point.value, 4),
        }
        for point in points
    ]


def processor() -> str:
    """With its family, since a virtual machine gives several generations one name."""
    path = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(.*?)\s*: (.*)", path.read_text())) if path.exists() else {}
    if {"model name", "cpu family"} <= fields.keys():
        return f"{fields['model name']} (family {fields['cpu family']})"
    return platform.processor() or platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reproduce", description=__doc__)
    parser.add_argument("names", nargs="+", choices=CATALOGUE, metavar="NAME", help="%(choices)s")
    parser.add_argument("--runs", type=Path, default=Path("runs/results"))
    parser.add_argument("--records", type=Path, default=RECORDS)
    options = parser.parse_args()
    options.records.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        record = recorded(CATALOGUE[name], options.runs / name)
        (options.records / f"{name}.json").write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
