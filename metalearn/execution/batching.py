"""Running a one-task graph on a chunk of tasks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from metalearn.execution.internals import Program
from metalearn.execution.tracing import TaskGraph


def batched(graph: TaskGraph, shared_count: int) -> Program:
    """The graph already holds every derivative, so ``vmap`` goes outermost, where it is exact."""

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        in_dims = (None,) * shared_count + (0,) * (len(inputs) - shared_count)
        outputs = torch.func.vmap(graph.module, in_dims)(*inputs)
        count = len(graph.summed)
        return [*(output.sum(0) for output in outputs[:count]), *outputs[count:]]

    return run


def chunk_sizes(count: int, limit: int) -> list[int]:
    """Equal chunks where a fair size divides ``count``, since each size is compiled anew."""
    limit = min(limit, count)
    size = next(size for size in range(limit, 0, -1) if count % size == 0)
    if 2 * size <= limit:
        size = limit
    return [size] * (count // size) + [count % size] * bool(count % size)
