"""Time one second-order meta-gradient beside other libraries, and measure how it scales."""

import argparse
import json
import os
import platform
from pathlib import Path
from typing import Any

import torch

from benchmarks import report
from benchmarks.long_loops import measure_long_loops
from benchmarks.navigation import measure_navigation
from benchmarks.precision import measure_precision
from benchmarks.scaling import measure_scaling
from benchmarks.speed import compare
from benchmarks.training_step import measure_training_step
from benchmarks.user_workloads import measure_user_workloads
from benchmarks.workloads import WORKLOADS

_OTHER_PARTS = {
    "scaling": measure_scaling,
    "step": measure_training_step,
    "precision": measure_precision,
    "navigation": measure_navigation,
    "long_loops": measure_long_loops,
}


def main() -> None:
    everything = [*WORKLOADS, "users", *_OTHER_PARTS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--rounds", type=int, default=5, help="turns for each contender")
    parser.add_argument("--device", default="cpu", help="for the workloads")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    machine = (
        f"{platform.machine()}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    )
    if options.device.startswith("cuda"):
        machine += f", {torch.cuda.get_device_name(options.device)}"
    results: dict[str, Any] = {"machine": machine, "torch": torch.__version__}
    print(f"{machine}, torch {torch.__version__}, device {options.device}\n")
    for part in options.only:
        print(f"Measuring {part}", flush=True)
        if part in WORKLOADS:
            results[part] = compare(part, options.rounds, options.device)
        elif part == "users":
            results[part] = measure_user_workloads(options.rounds, options.device)
        else:
            results[part] = _OTHER_PARTS[part]()
        (options.out / "results.json").write_text(json.dumps(results, indent=2))
    if speeds := {name: results[name] for name in WORKLOADS if name in results}:
        print(f"\n{report.speed_tables(speeds)}")
        report.draw_chart(speeds, options.out / "speed.png")
    if "users" in results:
        print(f"\n{report.user_table(results['users'])}")
    if "scaling" in results:
        print(f"\n{report.scaling_table(results['scaling'])}")
    if "long_loops" in results:
        print(f"\n{report.long_loop_table(results['long_loops'])}")
    for name, seconds in results.get("navigation", {}).items():
        print(f"A navigation iteration takes {seconds:.2f} s: {name}.")
    if "step" in results:
        bare, whole = results["step"].values()
        print(f"\nA whole training step takes {whole:.0f} ms, and its meta-gradient {bare:.0f} ms.")
    for name, milliseconds in results.get("precision", {}).items():
        print(f"conv5 in {name} takes {milliseconds:.0f} ms.")


if __name__ == "__main__":
    main()
