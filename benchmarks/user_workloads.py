"""Workloads like those that users bring, against the plain loop that they would write."""

import itertools
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

import metalearn as ml
from benchmarks.contenders import plain_loop
from benchmarks.measuring import fresh_process, median_seconds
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
    model: Callable[[], nn.Module]
    batches: Callable[[], Iterator[Any]]
    steps: int
    executions: tuple[str, ...]
    loss: Callable[..., Tensor] = F.cross_entropy


def _in_the_loop(name: str) -> Case:
    work = WORKLOADS[name]
    return Case(
        work.model, lambda: itertools.repeat(work.batch()), work.steps, ("loop",), work.loss
    )


_TRACED = ("batched", "compiled")
CASES = {
    "transformer": Case(
        Transformer, lambda: _sequences(torch.randint(1000, (16, 2, 10, 16))), 2, _TRACED
    ),
    "lstm": Case(Recurrent, lambda: _sequences(torch.randn(16, 2, 10, 24, 4)), 2, _TRACED),
    "ragged": Case(WORKLOADS["sine"].model, _ragged, 3, ("auto",), F.mse_loss),
    **{name: _in_the_loop(name) for name in ("sine", "fc", "conv5")},
}


def _plain_step(case: Case, model: nn.Module, batches: Iterator[Any]) -> None:
    tasks = next(batches)
    # Fused attention and cuDNN's recurrent layers have no second derivative.
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        for task in tasks:
            weights: dict[str, Tensor] = dict(model.named_parameters())
            for _ in range(case.steps):
                loss = case.loss(functional_call(model, weights, task.support_x), task.support_y)
                found = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
                pairs = zip(weights.items(), found, strict=True)
                weights = {name: weight.sub(g, alpha=INNER_RATE) for (name, weight), g in pairs}
            prediction = functional_call(model, weights, task.query_x)
            (case.loss(prediction, task.query_y) / len(tasks)).backward()


def contender(name: str, execution: str | None, device: str) -> Callable[[], Tensor]:
    """A function that returns the next batch's meta-gradient. ``None`` is the plain loop."""
    torch.manual_seed(0)
    case = CASES[name]
    model: Any = case.model().to(device)
    batches: Iterator[Any] = (
        each.to(device) if isinstance(each, ml.Task) else [task.to(device) for task in each]
        for each in case.batches()
    )
    run: Callable[[], object] = partial(_plain_step, case, model, batches)
    if execution is not None:
        maml = ml.MAML(model, loss=case.loss, lr=INNER_RATE, steps=case.steps)
        gradient = ml.MetaGradient(maml, execution=execution)
        run = lambda: gradient(next(batches))  # noqa: E731
    elif name in WORKLOADS:
        (run,) = plain_loop(WORKLOADS[name], model, next(batches))

    def step() -> Tensor:
        model.zero_grad()
        run()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    return step


def _measure(name: str, rounds: int, device: str, cache: str) -> list[dict[str, Any]]:
    torch.backends.mkldnn.enabled = name != "lstm"  # type: ignore[assignment]  # its fused LSTM is slower here
    os.environ["METALEARN_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    steps = {each: contender(name, each, device) for each in (None, *CASES[name].executions)}
    gradients: dict[Any, Tensor] = {}

    def first_call(execution: str | None) -> None:
        gradients[execution] = steps[execution]()

    first = {each: median_seconds(partial(first_call, each)) for each in steps}
    for _ in range(19 if "auto" in steps else 1):  # so that auto has made its choice
        for execution in CASES[name].executions:
            steps[execution]()
    turns = [
        {each: median_seconds(step, 0.5) for each, step in steps.items()} for _ in range(rounds)
    ]
    rows = []
    for execution in CASES[name].executions:
        error = float((gradients[execution] - gradients[None]).norm() / gradients[None].norm())
        if not error < 5e-3:
            raise SystemExit(f"On {name}, the gradient of {execution} is off by {error:.2%}.")
        plain, own = (
            1000 * statistics.median(t[each] for t in turns) for each in (None, execution)
        )
        times = {"plain_milliseconds": plain, "milliseconds": own, "speed": plain / own}
        rows.append({"workload": name, "execution": execution, **times, "first": first[execution]})
    return rows


def measure_user_workloads(rounds: int, device: str, names: Any = CASES) -> list[dict[str, Any]]:
    rows = []
    for name in names:
        with tempfile.TemporaryDirectory() as cache, fresh_process() as process:
            rows += process.submit(_measure, name, rounds, device, cache).result()
    return rows
