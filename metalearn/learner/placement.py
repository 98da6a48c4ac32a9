"""Putting an algorithm and its tasks on one device, in one precision and in one mode."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from metalearn.core.scope import usable_by_autograd
from metalearn.core.task import Task, Tasks, map_task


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
    return map_task(usable_by_autograd, task.to(like.device, like.dtype))


def placed_tasks(algorithm: torch.nn.Module, tasks: Tasks) -> Tasks:
    if isinstance(tasks, Task):
        return placed_task(algorithm, tasks)
    return [placed_task(algorithm, task) for task in tasks]


def autocasting(module: torch.nn.Module, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    device = next(module.parameters()).device
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Eval mode without a graph. Each submodule's own mode returns afterwards."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for part, mode in modes:
            part.training = mode
