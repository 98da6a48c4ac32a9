"""The same second-order meta-gradient, by each library.

A contender returns one or more ways to compute it. The benchmark keeps the fastest.
"""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import metalearn as ml
from benchmarks.workloads import INNER_RATE, Workload

#: Returns the gradient of the mean query loss, in the order of ``model.parameters()``.
Step: TypeAlias = Callable[[], Sequence[Any]]
#: Not imported from the package, since ``--against`` runs this file on releases that lack it.
Tasks: TypeAlias = ml.Task | list[ml.Task]


class InnerLoop(Protocol):
    @property
    def steps(self) -> int: ...

    @property
    def loss(self) -> Callable[..., Tensor]: ...


def _gradients(model: nn.Module, backward: Callable[[], object]) -> list[Any]:
    model.zero_grad()
    backward()
    return [parameter.grad for parameter in model.parameters()]


def _task_by_task(model: nn.Module, batch: Tasks, query_loss: Callable[[ml.Task], Tensor]) -> Step:
    tasks = batch.unbind() if isinstance(batch, ml.Task) else batch

    def backward() -> None:
        for task in tasks:
            (query_loss(task) / len(tasks)).backward()

    return partial(_gradients, model, backward)


def ours(
    work: InnerLoop, model: nn.Module, batch: Tasks, norm: str = "transductive", **options: Any
) -> list[Step]:
    maml = ml.MAML(model, loss=work.loss, lr=INNER_RATE, steps=work.steps, norm=norm)
    meta_gradient = ml.MetaGradient(maml, **options)
    return [partial(_gradients, model, lambda: meta_gradient(batch))]


def _forward(model: nn.Module, weights: Sequence[Tensor], x: Tensor) -> Tensor:
    """A ``Sequential`` is written out by hand, which is faster than ``functional_call``."""
    if not isinstance(model, nn.Sequential):
        names = (name for name, _ in model.named_parameters())
        return torch.func.functional_call(model, dict(zip(names, weights, strict=True)), x)
    supply = iter(weights)
    for layer in model:
        if isinstance(layer, nn.Linear):
            x = F.linear(x, next(supply), next(supply))
        elif isinstance(layer, nn.Conv2d):
            x = F.conv2d(x, next(supply), next(supply), layer.stride, 1)
        elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            x = F.batch_norm(x, None, None, next(supply), next(supply), training=True)
        else:
            x = layer.forward(x)
    return x


def plain_loop(work: InnerLoop, model: nn.Module, batch: Tasks) -> list[Step]:
    def query_loss(task: ml.Task) -> Tensor:
        weights: list[Tensor] = list(model.parameters())
        for _ in range(work.steps):
            loss = work.loss(_forward(model, weights, task.support_x), task.support_y)
            gradients = torch.autograd.grad(loss, weights, create_graph=True)
            weights = [w.sub(g, alpha=INNER_RATE) for w, g in zip(weights, gradients, strict=True)]
        return work.loss(_forward(model, weights, task.query_x), task.query_y)

    return [_task_by_task(model, batch, query_loss)]


def with_higher(work: InnerLoop, model: nn.Module, batch: Tasks) -> list[Step]:
    import higher

    inner = torch.optim.SGD(model.parameters(), lr=INNER_RATE)

    def query_loss(task: ml.Task) -> Tensor:
        with higher.innerloop_ctx(model, inner, copy_initial_weights=False) as (fast, optimizer):
            for _ in range(work.steps):
                optimizer.step(work.loss(fast(task.support_x), task.support_y))
            return work.loss(fast(task.query_x), task.query_y)

    return [_task_by_task(model, batch, query_loss)]


def with_torchopt(work: InnerLoop, model: nn.Module, batch: Tasks) -> list[Step]:
    import torchopt

    inner = torchopt.MetaSGD(model, lr=INNER_RATE)
    starts = [torchopt.extract_state_dict(owner, by="reference") for owner in (model, inner)]

    def query_loss(task: ml.Task) -> Tensor:
        for _ in range(work.steps):
            inner.step(work.loss(model(task.support_x), task.support_y))
        loss = work.loss(model(task.query_x), task.query_y)
        for owner, start in zip((model, inner), starts, strict=True):
            torchopt.recover_state_dict(owner, start)
        return loss

    return [_task_by_task(model, batch, query_loss)]


def with_vmap(work: InnerLoop, model: nn.Module, tasks: Tasks) -> list[Step]:
    batch = tasks if isinstance(tasks, ml.Task) else ml.Task.stack(tasks)

    def loss(weights: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        return work.loss(_forward(model, weights, x), y)

    def query_loss(weights: list[Tensor], *task: Tensor) -> Tensor:
        for _ in range(work.steps):
            gradients = torch.func.grad(loss)(weights, *task[:2])
            weights = [w - INNER_RATE * g for w, g in zip(weights, gradients, strict=True)]
        return loss(weights, *task[2:])

    def step(chunk_size: int) -> list[Tensor]:
        # With the outer gradient outside vmap, batch norm's second derivative would be wrong.
        mapped = torch.vmap(torch.func.grad(query_loss), (None, 0, 0, 0, 0), chunk_size=chunk_size)
        weights = [parameter.detach() for parameter in model.parameters()]
        found = mapped(weights, batch.support_x, batch.support_y, batch.query_x, batch.query_y)
        return [gradient.mean(0) for gradient in found]

    count = len(batch.support_x)
    return [partial(step, size) for size in (count, max(count // 4, 1))]


def with_jax(work: Workload, model: nn.Sequential, batch: ml.Task) -> list[Step]:
    from benchmarks.jax_maml import jax_steps

    return jax_steps(work, model, batch)


CONTENDERS: dict[str, Callable[..., list[Step]]] = {
    "metalearn": partial(ours, execution="compiled"),
    "support": partial(ours, execution="compiled", norm="support"),
    "batched": partial(ours, execution="batched"),
    "loop": partial(ours, execution="loop"),
    "plain loop": plain_loop,
    "higher": with_higher,
    "TorchOpt": with_torchopt,
    "vmap": with_vmap,
    "JAX": with_jax,
}
#: The package that each optional contender needs.
_PACKAGES = {"higher": "higher", "TorchOpt": "torchopt", "JAX": "jax"}


def is_installed(contender: str) -> bool:
    return importlib.util.find_spec(_PACKAGES.get(contender, "torch")) is not None
