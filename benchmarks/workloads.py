"""The five workloads, in plain torch, so that every contender gets the same network and data."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from metalearn import Task

INNER_RATE = 0.01


@dataclass(frozen=True)
class Workload:
    """``widths`` are a dense network's, or the channels of a convolutional one."""

    widths: tuple[int, ...]
    in_shape: tuple[int, ...]
    ways: int | None
    tasks: int
    support: int
    query: int
    steps: int
    gigaflops: float
    pooled: bool = False

    def loss(self, prediction: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(prediction, y) if self.ways else F.mse_loss(prediction, y)

    def model(self) -> nn.Sequential:
        torch.manual_seed(0)
        is_dense = len(self.in_shape) == 1
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise((self.in_shape[0], *self.widths)):
            if is_dense:
                layers.append(nn.Linear(inputs, outputs))
            else:
                layers.append(nn.Conv2d(inputs, outputs, 3, 1 if self.pooled else 2, padding=1))
            if self.ways:
                norm = nn.BatchNorm1d if is_dense else nn.BatchNorm2d
                layers.append(norm(outputs, track_running_stats=False))
            layers += [nn.ReLU(), nn.MaxPool2d(2)] if self.pooled else [nn.ReLU()]
        if not is_dense:
            layers += [nn.Flatten()] if self.pooled else [SpatialMean()]
        positions = (self.in_shape[-1] // 16) ** 2 if self.pooled else 1
        return nn.Sequential(*layers, nn.Linear(self.widths[-1] * positions, self.ways or 1))

    def batch(self) -> Task:
        generator = torch.Generator().manual_seed(1)

        def examples(count: int) -> tuple[Tensor, Tensor]:
            x = torch.rand(self.tasks, count, *self.in_shape, generator=generator)
            if self.ways is None:
                return x, torch.randn(self.tasks, count, 1, generator=generator)
            return x, (torch.arange(count) % self.ways).repeat(self.tasks, 1)

        return Task(*examples(self.support), *examples(self.query), ways=self.ways)


class SpatialMean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


WORKLOADS = {
    "sine": Workload((40, 40), (1,), None, 25, 10, 10, steps=1, gigaflops=0.01),
    "fc": Workload((256, 128, 64, 64), (784,), 5, 32, 5, 5, steps=1, gigaflops=0.56),
    "conv5": Workload((64,) * 4, (1, 28, 28), 5, 32, 5, 5, steps=1, gigaflops=10.5),
    "conv20": Workload((64,) * 4, (1, 28, 28), 20, 16, 20, 20, steps=5, gigaflops=85),
    "mini": Workload((32,) * 4, (3, 84, 84), 5, 4, 5, 75, steps=5, gigaflops=90, pooled=True),
}
