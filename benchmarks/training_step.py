"""What sampling, the optimizer and logging add to the bare meta-gradient."""

import statistics
import tempfile
import time

import torch
import torch.nn.functional as F

import metalearn as ml
from benchmarks.measuring import median_seconds

_BLOCK, _BLOCKS = 10, 10


def measure_training_step() -> dict[str, float]:
    """Blocks of real steps of ``omniglot_5w1s`` take turns with blocks of bare meta-gradients."""
    source = ml.tasks.Omniglot()
    batch = source.sample("train", range(32))
    bare_seconds, starts, ends = [], [], []

    class Clocked(ml.MAML):
        def set_progress(self, step: int, total: int) -> None:
            if step % _BLOCK == 0:
                ends.append(time.perf_counter())
                bare_seconds.append(median_seconds(lambda: [bare(batch) for _ in range(_BLOCK)]))
                starts.append(time.perf_counter())

    model = ml.models.Conv4((1, 28, 28), 5, downsample="stride")
    maml = Clocked(model, loss=F.cross_entropy, lr=0.4, norm="transductive")
    bare = ml.MetaGradient(maml, execution="compiled")
    with tempfile.TemporaryDirectory() as folder:
        ml.Trainer(
            maml,
            source,
            torch.optim.Adam(maml.parameters()),
            run_dir=folder,
            steps=_BLOCK * _BLOCKS + 1,
            meta_batch=32,
            execution="compiled",
            log_every=_BLOCK,
            val_tasks=2,
            test_tasks=2,
            progress=False,
        ).fit()
    whole_seconds = [end - start for start, end in zip(starts, ends[1:], strict=False)]
    return {
        "bare_milliseconds": 1000 * statistics.median(bare_seconds[1:]) / _BLOCK,
        "whole_milliseconds": 1000 * statistics.median(whole_seconds[1:]) / _BLOCK,
    }
