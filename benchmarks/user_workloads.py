"""Three more workloads, like those that users bring, and starting a contender on any workload."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import metalearn as ml
from benchmarks.contenders import CONTENDERS, Step, Tasks
from benchmarks.workloads import WORKLOADS, Workload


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


def _sequences(x: Tensor) -> list[ml.Task]:
    y = torch.arange(10) % 5
    return [ml.Task(support, y, query, y, ways=5) for support, query in x]


def _ragged() -> list[ml.Task]:
    sizes = torch.randint(3, 31, (32, 2)).tolist()
    return [ml.Task(*torch.randn(2, a, 1), *torch.randn(2, b, 1)) for a, b in sizes]


@dataclass(frozen=True)
class Case:
    model: Callable[[], nn.Module]
    batch: Callable[[], list[ml.Task]]
    steps: int
    loss: Callable[..., Tensor] = F.cross_entropy


CASES: dict[str, Any] = WORKLOADS | {
    "transformer": Case(Transformer, lambda: _sequences(torch.randint(1000, (16, 2, 10, 16))), 2),
    "lstm": Case(Recurrent, lambda: _sequences(torch.randn(16, 2, 10, 24, 4)), 2),
    "ragged": Case(WORKLOADS["sine"].model, _ragged, 3, F.mse_loss),
}
_RAGGED_BATCHES = 200


def can_run(name: str, who: str, device: str) -> bool:
    """``vmap`` has no rule for an LSTM, and cannot take tasks of different sizes."""
    is_standard = isinstance(case := CASES[name], Workload)
    return {
        "JAX": is_standard and device == "cpu",
        "vmap": name not in ("lstm", "ragged"),
        "support": is_standard and case.ways is not None,
    }.get(who, True)


def started(
    name: str, who: str, device: str, dtype: torch.dtype = torch.float32, **options: Any
) -> list[Step]:
    """The contender's ways to compute the next batch's meta-gradient."""

    def placed(tasks: Tasks) -> Any:
        return tasks.to(device, dtype) if isinstance(tasks, ml.Task) else list(map(placed, tasks))

    torch.manual_seed(0)
    case = CASES[name]
    model, batch = case.model().to(device, dtype), placed(case.batch())
    ways = CONTENDERS[who](case, model, batch, **options)
    if name == "ragged":
        batches = itertools.cycle([placed(case.batch()) for _ in range(_RAGGED_BATCHES)])
        ways = [partial(_on_new_tasks, batch, batches, way) for way in ways]
    is_peer = not isinstance(CONTENDERS[who], partial) and not isinstance(case, Workload)
    return [partial(_without_fused_layers, way) for way in ways] if is_peer else ways


def _on_new_tasks(batch: list[ml.Task], batches: Any, step: Step) -> Any:
    batch[:] = next(batches)
    return step()


def _without_fused_layers(step: Step) -> Any:
    """They have no second derivative, or in the case of oneDNN's LSTM a slow one."""
    mkldnn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False), mkldnn:
        return step()
