"""Batch-norm layers: their moments, and statistics for each call of a layer that runs twice."""

import copy
import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from metalearn.core.errors import InputError
from metalearn.core.modes import backward_pass_number
from metalearn.core.parameters import Modules, modules_in
from metalearn.core.stand_ins import at_least_float32
from metalearn.core.wording import setting


def batch_norms(model: torch.nn.Module | Modules) -> dict[str, BatchNorm]:
    """The batch-norm layers, by the prefix of their weights' names."""
    return {
        f"{path}.".lstrip("."): layer
        for path, layer in modules_in(model).items()
        if isinstance(layer, BatchNorm)
    }


def moments(prefix: str, x: Tensor, *, unbiased: bool) -> dict[str, Tensor]:
    """The mean and variance of each channel, under the names of a layer's buffers."""
    x, dims = at_least_float32(x), [0, *range(2, x.ndim)]
    count = x.numel() // x.shape[1]
    mean = x.mean(dims, keepdim=True)
    variance = ((x - mean) ** 2).sum(dims) / max(count - unbiased, 1)
    return {f"{prefix}running_mean": mean.flatten(), f"{prefix}running_var": variance}


class StatisticsByCall:
    """Runs a layer whose statistics have a row for each of its calls in a forward pass.

    Further calls use the last row.
    """

    def __init__(self) -> None:
        self._calls: dict[int, int] = {}  # by thread, since a materialized model may be shared
        self._backward_pass = backward_pass_number()

    def start_pass(self, *hook_arguments: object) -> None:
        self._calls.pop(threading.get_ident(), None)

    def handle(self, layer: torch.nn.Module, call: Any) -> object:
        return self.run(layer, *call.args, **call.kwargs)

    def run(self, layer: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
        if backward_pass_number() not in (-1, self._backward_pass):
            raise InputError(
                "A batch-norm layer that runs twice in one pass cannot be checkpointed with "
                f"{setting('model.norm', 'support')}. Give each use its own layer."
            )
        call = self._calls.get(thread := threading.get_ident(), 0)
        self._calls[thread] = call + 1
        single = copy.copy(layer)
        single._buffers = {
            name: rows[min(call, len(rows) - 1)] if rows is not None and rows.ndim == 2 else rows
            for name, rows in layer._buffers.items()
        }
        return type(layer).forward(single, *args, **kwargs)


def keep_statistics_by_call(model: torch.nn.Module) -> None:
    """Make a separate model use the rows of statistics that its layers have been given."""
    for layer in batch_norms(model).values():
        if layer.running_mean is not None and layer.running_mean.ndim == 2:
            by_call = StatisticsByCall()
            vars(layer)["forward"] = partial(by_call.run, layer)
            model.register_forward_pre_hook(by_call.start_pass)
