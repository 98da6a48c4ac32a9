"""The time and memory of ``influence`` for one test example, beside other ways to that derivative.

Run ``python -m benchmarks.attribution``. The network and the run are those of
``examples/attribution.py``, on random data. Times are CPU times in one thread.
"""

import copy
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import metalearn as ml
from benchmarks.figures import keep
from benchmarks.measuring import fresh_process, peak_megabytes
from examples.attribution import Training

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": partial(torch.optim.SGD, momentum=0.9),
    "adamw": torch.optim.AdamW,
}
#: By rule: each way to the derivative, with the bytes that ``influence`` may keep.
WAYS = {
    "sgd": {"whole graph": 0, "recompute": 0, "influence": 22e6, "influence of 20": 256e6},
    "adamw": {"whole graph": 0, "influence": 80e6},
}
TITLES = {
    "whole graph": "`unroll`, keeping the whole graph",
    "recompute": "`unroll` with `recompute=True`",
    "influence": "`influence` with `memory={megabytes:.0f}e6`",
    "influence of 20": "`influence` of 20 test images, with `memory={megabytes:.0f}e6`",
}


def measure(way: str, rule: str, memory: float) -> tuple[float, float]:
    """The least seconds of two calls, and the first one's peak of memory in MB."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    run = Training(torch.randn(4500, 784), torch.randint(10, [4500]), rule, 10)
    shares = torch.ones(len(run.y), requires_grad=True)
    problem = partial(run.loss_at, shares), run.start, run.rule

    def losses(weights: dict[str, Tensor], count: int = 1) -> Tensor:
        return run.losses(weights, run.x[:count], run.y[:count])

    def call(steps: int = len(run.batches)) -> None:
        if way == "training":  # plain torch, with none of this package's overhead
            model = torch.nn.Sequential(*copy.deepcopy(run.model))
            optimizer = OPTIMIZERS[rule](model.parameters(), 1e-3)
            for rows in run.batches[:steps]:
                optimizer.zero_grad()
                F.cross_entropy(model(run.x[rows]), run.y[rows]).backward()
                optimizer.step()
        elif way.startswith("influence"):
            of = partial(losses, count=1 if way == "influence" else 20)
            ml.inner.influence(*problem, steps, of=of, by=shares, memory=memory, progress=False)
        else:
            ml.grad(losses(ml.inner.unroll(*problem, steps, recompute=way == "recompute")), shares)

    call(3)  # torch's own start-up
    seconds: list[float] = []
    megabytes = peak_megabytes(lambda: seconds.append(_seconds(call)))
    return min(*seconds, _seconds(call)), megabytes * 2**20 / 1e6


def _seconds(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def _measured_alone(way: str, rule: str, memory: float = 0) -> tuple[float, float]:
    with fresh_process() as process:
        return process.submit(measure, way, rule, memory).result()


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    for rule, ways in WAYS.items():
        training, _ = _measured_alone("training", rule)
        for way, memory in ways.items():
            seconds, megabytes = _measured_alone(way, rule, memory)
            rows.append(
                {
                    "For one test image": TITLES[way].format(megabytes=memory / 1e6),
                    "Rule": f"`{rule}`",
                    "CPU time, in plain trainings": f"{seconds / training:.1f}",
                    "Rise in memory (MB)": f"{megabytes:,.0f}",
                }
            )
    keep("attribution", "attribution", rows)


if __name__ == "__main__":
    main()
