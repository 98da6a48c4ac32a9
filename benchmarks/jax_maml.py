"""The workloads in JAX, with channels last, as XLA prefers on a CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from torch import nn

from benchmarks.workloads import INNER_RATE, SpatialMean, Workload
from metalearn import Task


def _forward(model: nn.Sequential, weights: Sequence[Any], x: Any) -> Any:
    supply = iter(weights)
    for layer in model:
        if isinstance(layer, nn.Linear):
            x = x @ next(supply).T + next(supply)
        elif isinstance(layer, nn.Conv2d):
            kernel, layout = next(supply).transpose(2, 3, 1, 0), ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(
                x, kernel, layer.stride, [(1, 1)] * 2, None, None, layout
            )
            x += next(supply)
        elif isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            axes = tuple(range(x.ndim - 1))
            x = (x - x.mean(axes)) * jax.lax.rsqrt(x.var(axes) + layer.eps)
            x = x * next(supply) + next(supply)
        elif isinstance(layer, nn.MaxPool2d):
            x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        elif isinstance(layer, nn.Flatten):
            x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        else:
            x = x.mean((1, 2)) if isinstance(layer, SpatialMean) else jax.nn.relu(x)
    return x


def jax_steps(work: Workload, model: nn.Sequential, batch: Task) -> list[Callable[[], Any]]:
    """All tasks under ``vmap``, and one compiled task at a time."""

    def loss(weights: Any, x: Any, y: Any) -> Any:
        prediction = _forward(model, weights, x)
        if work.ways is None:
            return jnp.mean((prediction - y) ** 2)
        return -jnp.take_along_axis(jax.nn.log_softmax(prediction), y[:, None], 1).mean()

    def query_loss(weights: Any, task: Any) -> Any:
        for _ in range(work.steps):
            gradients = jax.grad(loss)(weights, *task[:2])
            weights = jax.tree.map(lambda w, g: w - INNER_RATE * g, weights, gradients)
        return loss(weights, *task[2:]) / work.tasks

    @jax.jit
    def all_tasks(weights: Any, tasks: Any) -> Any:
        return jax.grad(lambda w: jax.vmap(query_loss, (None, 0))(w, tasks).sum())(weights)

    @jax.jit
    def add_task(total: Any, weights: Any, task: Any) -> Any:
        return jax.tree.map(jnp.add, total, jax.grad(query_loss)(weights, task))

    fields = batch.support_x, batch.support_y, batch.query_x, batch.query_y
    together = [jnp.asarray((f.movedim(2, -1) if f.ndim == 5 else f).numpy()) for f in fields]
    apart = list(zip(*together, strict=True))
    start = [jnp.asarray(parameter.detach().numpy()) for parameter in model.parameters()]
    zeros = jax.tree.map(jnp.zeros_like, start)

    def one_at_a_time() -> Any:
        total = zeros
        for task in apart:
            total = add_task(total, start, task)
        return jax.block_until_ready(total)

    if work.pooled:  # there vmap needs minutes on two cores to compile and run twice
        return [one_at_a_time]
    return [lambda: jax.block_until_ready(all_tasks(start, together)), one_at_a_time]
