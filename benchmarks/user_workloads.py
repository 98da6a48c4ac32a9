"""Workloads like those that users bring, against the plain loop that they would write."""

import itertools
import math
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import metalearn as ml
from benchmarks.contenders import CONTENDERS, is_installed
from benchmarks.measuring import fresh_process, median_seconds, use_cache
from benchmarks.workloads import INNER_RATE, WORKLOADS


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = (nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(2))
        self.body, self.head = nn.Sequential(nn.Embedding(1000, 64), *layers), nn.Linear(64, 5)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.body(tokens).mean(1))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 32, batch_first=True), nn.Linear(32, 5)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])


def _sequences(x: Tensor) -> Iterator[list[ml.Task]]:
    y = torch.arange(10) % 5
    return itertools.repeat([ml.Task(support, y, query, y, ways=5) for support, query in x])


def _ragged() -> Iterator[list[ml.Task]]:
    def task(support: int, query: int) -> ml.Task:
        return ml.Task(*torch.randn(2, support, 1), *torch.randn(2, query, 1))

    return itertools.cycle(
        [[task(*n) for n in torch.randint(3, 31, (32, 2)).tolist()] for _ in range(200)]
    )


@dataclass(frozen=True)
class Case:
    """``vmap`` has no rule for an LSTM, and cannot take tasks of different sizes."""

    model: Callable[[], nn.Module]
    batches: Callable[[], Iterator[Any]]
    steps: int
    executions: tuple[str, ...]
    peers: tuple[str, ...] = ()
    loss: Callable[..., Tensor] = F.cross_entropy


def _in_the_loop(name: str) -> Case:
    work = WORKLOADS[name]
    executions = ("loop",) if name in ("sine", "fc", "conv5") else ()
    return Case(
        work.model, lambda: itertools.repeat(work.batch()), work.steps, executions, loss=work.loss
    )


_TRACED, _LOOPS = ("batched", "compiled"), ("higher", "TorchOpt")
CASES = {
    "transformer": Case(
        Transformer,
        lambda: _sequences(torch.randint(1000, (16, 2, 10, 16))),
        2,
        _TRACED,
        (*_LOOPS, "vmap"),
    ),
    "lstm": Case(Recurrent, lambda: _sequences(torch.randn(16, 2, 10, 24, 4)), 2, _TRACED, _LOOPS),
    "ragged": Case(WORKLOADS["sine"].model, _ragged, 3, ("auto",), _LOOPS, F.mse_loss),
    **{name: _in_the_loop(name) for name in WORKLOADS},
}
_PLAIN = "plain loop"
#: A short run is the hard case for ``auto``, since it leaves little time to repay any set-up.
_SECONDS_OF_A_RUN = 15


def contender(name: str, who: str, device: str, **options: Any) -> Callable[[], Tensor]:
    """A function that returns the next batch's meta-gradient, by an execution or by a peer."""
    torch.manual_seed(0)
    case = CASES[name]
    model = case.model().to(device)
    batches = (
        each.to(device) if isinstance(each, ml.Task) else [task.to(device) for task in each]
        for each in case.batches()
    )
    maml = ml.MAML(model, loss=case.loss, lr=INNER_RATE, steps=case.steps, norm="transductive")
    meta_gradient = None if who in CONTENDERS else ml.MetaGradient(maml, execution=who, **options)

    def step() -> Tensor:
        if meta_gradient is not None:
            model.zero_grad()
            meta_gradient(next(batches))
            gradients: Any = [parameter.grad for parameter in model.parameters()]
        else:  # fused attention and cuDNN's recurrent layers have no second derivative
            with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
                gradients = CONTENDERS[who](case, model, next(batches))[0]()
        return torch.cat([gradient.flatten() for gradient in gradients])

    return step


def _start(name: str, cache: str) -> None:
    use_cache(cache)
    # Its fused LSTM would slow the plain loop down.
    torch.backends.mkldnn.enabled = name != "lstm"  # type: ignore[assignment]


def _steady_state(name: str, cache: str, device: str, rounds: int) -> list[dict[str, Any]]:
    _start(name, cache)
    case, gradients = CASES[name], {}
    others = [_PLAIN, *filter(is_installed, case.peers)]
    steps = {who: contender(name, who, device) for who in (*others, *case.executions)}

    def first_call(who: str) -> None:
        gradients[who] = steps[who]()

    first = {who: median_seconds(partial(first_call, who)) for who in steps}
    for who, gradient in gradients.items():
        error = float((gradient - gradients[_PLAIN]).norm() / gradients[_PLAIN].norm())
        if not error < 5e-3:
            raise SystemExit(f"On {name}, the gradient of {who} is off by {error:.2%}.")
    for _ in range(19 if "auto" in steps else 1):  # so that auto has made its choice
        for execution in case.executions:
            steps[execution]()
    turns = [{who: median_seconds(step, 0.5) for who, step in steps.items()} for _ in range(rounds)]
    times = {who: 1000 * statistics.median(turn[who] for turn in turns) for who in steps}
    shared = {"workload": name, "others": {who: times[who] for who in others}}
    return [
        shared | {"execution": who, "milliseconds": times[who], "first_call_seconds": first[who]}
        for who in case.executions
    ]


def _whole_run(name: str, cache: str, device: str) -> list[dict[str, Any]]:
    _start(name, cache)
    plain = contender(name, _PLAIN, device)
    plain()
    before = median_seconds(plain, 1.0)
    calls = math.ceil(_SECONDS_OF_A_RUN / before)
    step = contender(name, "auto", device, expected_calls=calls)
    seconds = sum(median_seconds(step) for _ in range(calls))
    plain_seconds = calls * (before + median_seconds(plain, 1.0)) / 2
    return [{"workload": name, "calls": calls, "plain_seconds": plain_seconds, "seconds": seconds}]


def _each_in_a_fresh_process(
    measure: Callable[..., list[dict[str, Any]]], names: Iterable[str], *arguments: Any
) -> list[dict[str, Any]]:
    rows = []
    for name in names:
        with tempfile.TemporaryDirectory() as cache, fresh_process() as process:
            rows += process.submit(measure, name, cache, *arguments).result()
    return rows


def measure_user_workloads(rounds: int, device: str) -> list[dict[str, Any]]:
    names = [name for name, case in CASES.items() if case.executions]
    return _each_in_a_fresh_process(_steady_state, names, device, rounds)


def measure_whole_runs(device: str) -> list[dict[str, Any]]:
    """``auto`` from its first call on, with an empty cache."""
    return _each_in_a_fresh_process(_whole_run, CASES, device)
