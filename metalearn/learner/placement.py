"""Putting an algorithm and its tasks on one device, in one precision and in one mode."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

from metalearn.core.modes import usable_by_autograd
from metalearn.core.task import Task, Tasks, map_task, task_tensors, with_tensor_key
from metalearn.nn.binding import altered
from metalearn.nn.weights import AnyModule


def is_on(module: torch.nn.Module, device: torch.device) -> bool:
    """A device without an index stands for the current one of its type."""
    return real_parameter(module).device == torch.empty(0, device=device).device


def real_parameter(module: torch.nn.Module) -> Tensor:
    """A tensor with the module's device and its real floating-point type."""
    return next(module.parameters()).real


def in_precision(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a real tensor to ``dtype`` and a complex one to its complex type. Others stay."""
    if tensor.is_complex():
        return tensor.to(dtype.to_complex())
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def set_precision(module: torch.nn.Module, dtype: torch.dtype) -> None:
    """Like ``module.to(dtype)``, which would drop the imaginary part of complex weights."""
    module._apply(lambda tensor: in_precision(tensor, dtype))


def placed_task(algorithm: torch.nn.Module, task: Task) -> Task:
    """The task on the algorithm's device and in its precision."""
    like = real_parameter(algorithm)

    def placed(tensor: Tensor) -> Tensor:
        dtype = like.dtype if tensor.is_floating_point() else None
        # An upload need not wait for the device's earlier work, but a download must.
        return usable_by_autograd(tensor.to(like.device, dtype, non_blocking=tensor.is_cpu))

    return map_task(placed, task)


def placed_tasks(algorithm: torch.nn.Module, tasks: Tasks) -> Tasks:
    if isinstance(tasks, Task):
        return placed_task(algorithm, tasks)
    like = real_parameter(algorithm)
    if like.is_cpu or not all(map(_is_plain, task_tensors(tasks))):
        return [placed_task(algorithm, task) for task in tasks]
    # Each upload has a fixed cost, so all the tensors of one type travel together.
    tasks = [with_tensor_key(task.to(dtype=like.dtype)) for task in tasks]
    by_type = defaultdict(list)
    for tensor in task_tensors(tasks):
        by_type[tensor.dtype].append(tensor.reshape(-1))
    parts = {
        dtype: iter(torch.cat(flat).to(like.device, non_blocking=True).split(list(map(len, flat))))
        for dtype, flat in by_type.items()
    }
    return [map_task(lambda t: next(parts[t.dtype]).view(t.shape), task) for task in tasks]


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.is_cpu and tensor.layout == torch.strided
    return is_dense and not tensor.requires_grad and not tensor.is_inference()


def autocasting(module: torch.nn.Module, dtype: torch.dtype | None) -> AbstractContextManager:
    device = next(module.parameters()).device
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


@contextmanager
def evaluating(module: AnyModule) -> Iterator[AnyModule]:
    """Yield the module in eval mode, and turn gradients off. The module itself keeps its mode."""
    with altered(module) as view, torch.inference_mode(False), torch.no_grad():
        view.eval()
        yield view
