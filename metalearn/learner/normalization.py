"""What each value of ``norm`` means for a model's batch-norm layers."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing, require_choice
from metalearn.core.trees import Weights
from metalearn.core.wording import setting
from metalearn.learner.layer_state import note_stateful_call
from metalearn.nn.batch_norm import batch_norms, moments, normalizing, recording_inputs
from metalearn.nn.checkpointing import replayable
from metalearn.nn.swapping import running_on

#: The values that update running statistics, and all those that read them.
UPDATING = ("running", "tracked")
BY_STORED_STATISTICS = (*UPDATING, "frozen")
BATCH_NORM_MODES = ("transductive", "support", *BY_STORED_STATISTICS)
NORMS = (*BATCH_NORM_MODES, "layer", "group", "none")


def default_norm(model: torch.nn.Module) -> str:
    """A part of the model that has batch norm may declare its ``default_norm``."""
    declaring = [m for m in model.modules() if hasattr(m, "default_norm") and batch_norms(m)]
    return str(declaring[0].default_norm) if declaring else "transductive"


def check_norm(model: torch.nn.Module, norm: str) -> None:
    require_choice("norm", norm, NORMS)
    layers = {prefix.rstrip("."): layer for prefix, layer in batch_norms(model).items()}
    if layers and norm not in BATCH_NORM_MODES:
        raise InputError(
            f"{setting('model.norm', norm)} describes a model without batch norm, but this one "
            f"has {listing(layers)}. Replace those layers, or choose from "
            f"{listing(BATCH_NORM_MODES)}."
        )
    untracked = [path for path, layer in layers.items() if layer.running_mean is None]
    if untracked and norm in BY_STORED_STATISTICS:
        raise InputError(
            f"{setting('model.norm', norm)} needs running statistics, which {listing(untracked)} "
            "does not keep. Build it with track_running_stats=True, or use "
            f"{setting('model.norm', 'support')}."
        )


def uses_batch_statistics(model: torch.nn.Module, norm: str, weights: Mapping[str, Tensor]) -> bool:
    return _by_batch(batch_norms(model), norm, weights, model.training)


def _by_batch(
    layers: Mapping[str, Any], norm: str, weights: Mapping[str, Tensor], is_training: bool
) -> bool:
    if norm == "support":
        # The statistics join the weights when adaptation ends; until then the batch is the support.
        return bool(layers) and not any(f"{prefix}running_mean" in weights for prefix in layers)
    return bool(layers) and (norm == "transductive" or (norm == "tracked" and is_training))


def run_with_weights(
    model: torch.nn.Module, norm: str, weights: Mapping[str, Tensor], call: Callable[[], Any]
) -> Any:
    """Make a call of the model or of a part of it, with ``weights`` in place."""

    def repeat_with_own_weights() -> Weights:
        with normalized(), running_on(model, dict(model.named_parameters())) as written:
            call()
        return written

    layers = batch_norms(model)
    by_batch = _by_batch(layers, norm, weights, model.training)
    normalized = partial(replayable, partial(normalizing, layers, by_batch=by_batch))
    with normalized(), running_on(model, weights) as written:
        output = call()
    note_stateful_call(model, written, repeat_with_own_weights)
    return output


def support_statistics(model: torch.nn.Module, support_pass: Callable[[], object]) -> Weights:
    """The mean and the biased variance that each layer meets in ``support_pass``."""
    statistics: Weights = {}
    with recording_inputs(batch_norms(model)) as inputs:
        support_pass()
    for prefix, seen in inputs.items():
        statistics |= moments(prefix, seen, unbiased=False)
    return statistics


def updated_buffers(
    model: torch.nn.Module, inputs: Mapping[str, Tensor], weights: Mapping[str, Tensor]
) -> Weights:
    """The running statistics in ``weights``, else the model's, after the layers met ``inputs``.

    The rule is that of torch's layer, and the names are the algorithm's.
    """
    layers = batch_norms(model)
    updated: Weights = {}
    for prefix, seen in inputs.items():
        count = model.get_buffer(f"{prefix}num_batches_tracked") + 1
        momentum = layers[prefix].momentum
        share = 1 / count.to(seen.dtype) if momentum is None else momentum
        for name, value in moments(prefix, seen.detach(), unbiased=True).items():
            updated[name] = (1 - share) * weights.get(name, model.get_buffer(name)) + share * value
        updated[f"{prefix}num_batches_tracked"] = count
    return {f"model.{name}": new for name, new in updated.items()}
