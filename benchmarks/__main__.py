"""Time one second-order meta-gradient beside other libraries, and measure how it scales."""

import argparse
import json
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from benchmarks import report
from benchmarks.long_loops import measure_long_loops
from benchmarks.navigation import measure_navigation
from benchmarks.reproduce import processor
from benchmarks.rounding import measure_rounding
from benchmarks.scaling import measure_scaling
from benchmarks.speed import compare
from benchmarks.user_workloads import CASES
from benchmarks.whole_runs import measure_long_run, measure_sharing, measure_whole_runs
from benchmarks.workloads import WORKLOADS

_OTHER_PARTS = {
    "scaling": measure_scaling,
    "rounding": measure_rounding,
    "long_run": measure_long_run,
    "sharing": measure_sharing,
    "navigation": measure_navigation,
    "long_loops": measure_long_loops,
}


def main() -> None:
    everything = [*CASES, "whole_runs", *_OTHER_PARTS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    parser.add_argument("--device", default="cpu", help="for the workloads")
    parser.add_argument("--against", metavar="REVISION", help="also time that git revision")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/benchmark"),
        help="a folder for results.json. Parts that it has from this machine are kept",
    )
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    machine = f"{processor()}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    if options.device.startswith("cuda"):
        machine += f", {torch.cuda.get_device_name(options.device)}"
    results: dict[str, Any] = {"machine": machine, "torch": version("torch")}
    path = options.out / "results.json"
    if path.exists() and results.items() <= (earlier := json.loads(path.read_text())).items():
        results = earlier
    print(f"{machine}, torch {version('torch')}, device {options.device}\n")
    for part in options.only:
        print(f"Measuring {part}", flush=True)
        if part in CASES:
            results[part] = compare(part, options.rounds, options.device, options.against)
        elif part == "whole_runs":
            results[part] = measure_whole_runs(options.device)
        else:
            results[part] = _OTHER_PARTS[part]()
        path.write_text(json.dumps(results) + "\n")
    print("", *report.sections(results).values(), sep="\n\n")
    if results.keys() & WORKLOADS.keys():
        report.draw_chart(report.speeds_in(results), options.out / "speed.png")


if __name__ == "__main__":
    main()
