"""The speed of training in one process and in two, of one thread each. It needs two idle cores."""

import os
import statistics
import subprocess
import sys
from tempfile import TemporaryDirectory

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.figures import keep

RECIPE = """experiment=omniglot_5w1s execution=batched trainer.steps=30 trainer.log_every=5
    trainer.val_tasks=2 trainer.test_tasks=2 trainer.check=skip"""


def tasks_per_second(ranks: int) -> list[float]:
    """For each five outer steps but the first, which trace."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    with TemporaryDirectory() as folder:
        train = ["-m", "metalearn", "train", *RECIPE.split(), f"run_dir={folder}/run"]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        subprocess.run(
            [*torchrun, f"--nproc-per-node={ranks}", *train], env=environment, check=True
        )
        events = EventAccumulator(f"{folder}/run/tensorboard").Reload()
        return [point.value for point in events.Scalars("train/tasks_per_second")[1:]]


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    for ranks in (1, 2):
        speeds = tasks_per_second(ranks)
        median, spread = statistics.median(speeds), f"{min(speeds):.0f} to {max(speeds):.0f}"
        rows.append({"Ranks": str(ranks), "Tasks a second": f"{median:.0f}", "Range": spread})
    keep("ranks", "ranks", rows)


if __name__ == "__main__":
    main()
