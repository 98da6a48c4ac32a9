"""bfloat16 autocast beside float32, on conv5."""

import statistics
from collections import defaultdict

import torch

from benchmarks.contenders import ours
from benchmarks.measuring import median_seconds
from benchmarks.workloads import WORKLOADS


def measure_precision() -> dict[str, float]:
    """Milliseconds for each, in turns."""
    work = WORKLOADS["conv5"]
    (step,) = ours(work, work.model(), work.batch())
    turns = defaultdict(list)
    for _ in range(4):
        for name in ("float32", "bfloat16"):
            with torch.autocast("cpu", torch.bfloat16, enabled=name == "bfloat16"):
                turns[name].append(1000 * median_seconds(step, 1.0))
    return {name: statistics.median(times[1:]) for name, times in turns.items()}
