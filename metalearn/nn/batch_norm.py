"""Choosing where batch norm's statistics come from, whatever the training mode."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from metalearn.core.errors import InputError
from metalearn.core.wording import setting


def batch_norms(model: torch.nn.Module) -> dict[str, BatchNorm]:
    """The batch-norm layers, by the prefix of their weights' names."""
    return {
        f"{path}.".lstrip("."): layer
        for path, layer in model.named_modules()
        if isinstance(layer, BatchNorm)
    }


@contextmanager
def normalizing(layers: dict[str, BatchNorm], *, by_batch: bool) -> Iterator[None]:
    """Normalise by the batch in hand or by stored statistics, and update nothing."""
    with ExitStack() as restore:
        for prefix, layer in layers.items():
            flags = {"training": layer.training, "track_running_stats": layer.track_running_stats}
            restore.callback(vars(layer).update, flags)
            vars(layer).update(training=by_batch, track_running_stats=not by_batch)
            if by_batch:
                hook = partial(_require_several_values, prefix)
                restore.enter_context(layer.register_forward_pre_hook(hook))
        yield


def _require_several_values(prefix: str, layer: BatchNorm, args: tuple[Tensor, ...]) -> None:
    if args[0].numel() == layer.num_features:
        raise InputError(
            f"Batch norm {prefix.rstrip('.')!r} cannot take statistics from a single example. To "
            f"predict one input use {setting('model.norm', 'support')}; to adapt on one use "
            f"{setting('model.norm', 'running')} or a layer norm."
        )


@contextmanager
def recording_inputs(layers: dict[str, BatchNorm]) -> Iterator[dict[str, Tensor]]:
    """Collect what each layer is given in one forward pass."""
    inputs: dict[str, Tensor] = {}

    def record(prefix: str, layer: BatchNorm, args: tuple[Tensor, ...]) -> None:
        if prefix in inputs:
            raise InputError(
                f"Batch norm {prefix.rstrip('.')!r} runs twice in one pass, so one set of stored "
                "statistics cannot serve it. Give each use its own layer, call the model once in "
                f"the objective, or use {setting('model.norm', 'transductive')}."
            )
        inputs[prefix] = args[0].to(torch.promote_types(args[0].dtype, torch.float32))

    with ExitStack() as hooks:
        for prefix, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(record, prefix)))
        yield inputs


def moments(prefix: str, x: Tensor, *, unbiased: bool) -> dict[str, Tensor]:
    """The mean and variance of each channel, under the names of a layer's buffers."""
    dims = [0, *range(2, x.ndim)]
    count = x.numel() // x.shape[1]
    mean = x.mean(dims, keepdim=True)
    variance = ((x - mean) ** 2).sum(dims) / max(count - unbiased, 1)
    return {f"{prefix}running_mean": mean.flatten(), f"{prefix}running_var": variance}
