"""What each value of ``norm`` means for a model's batch-norm layers, and updating their buffers."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing, require_choice
from metalearn.core.kernels import kernels_suspended
from metalearn.core.modes import without_function_modes
from metalearn.core.stand_ins import at_least_float32
from metalearn.core.trees import Weights
from metalearn.core.wording import setting
from metalearn.learner.losses import Outcome
from metalearn.nn.audit import origin_of
from metalearn.nn.batch_norm import StatisticsByCall, batch_norms, moments
from metalearn.nn.binding import bind, recording_inputs
from metalearn.nn.weights import AnyModule

#: The values that update running statistics, and all those that read them.
UPDATING = ("running", "tracked")
BY_STORED_STATISTICS = (*UPDATING, "frozen")
BATCH_NORM_MODES = ("transductive", "support", *BY_STORED_STATISTICS)
NORMS = (*BATCH_NORM_MODES, "layer", "group", "none")


def default_norm(model: torch.nn.Module) -> str:
    """A part of the model that has batch norm may declare its ``default_norm``."""
    declaring = [m for m in model.modules() if hasattr(m, "default_norm") and batch_norms(m)]
    return str(declaring[0].default_norm) if declaring else "support"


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


def uses_batch_statistics(
    layers: Mapping[str, object], norm: str, weights: Mapping[str, Tensor], is_training: bool
) -> bool:
    """``layers`` are the model's ``batch_norms``."""
    if norm == "support":
        # The statistics join the weights when adaptation ends; until then the batch is the support.
        return bool(layers) and not any(f"{prefix}running_mean" in weights for prefix in layers)
    return bool(layers) and (norm == "transductive" or (norm == "tracked" and is_training))


def bind_with_norm(model: AnyModule, weights: Mapping[str, Tensor], norm: str) -> bind[AnyModule]:
    """Normalise by the batch in hand or by stored statistics in any mode, and update nothing."""
    binding = bind(model, weights)
    layers = batch_norms(binding.modules)
    by_batch = uses_batch_statistics(layers, norm, weights, model.training)
    for prefix, layer in layers.items():
        binding.changes[prefix[:-1]] = {"training": by_batch, "track_running_stats": not by_batch}
        with without_function_modes():
            if (means := weights.get(f"{prefix}running_mean")) is not None and means.ndim == 2:
                binding.handlers[origin_of(layer)] = StatisticsByCall().handle
    return binding


def support_statistics(model: torch.nn.Module, support_pass: Callable[[], object]) -> Weights:
    """The mean and the biased variance that each layer meets, in rows if it runs more than once."""
    statistics: Weights = {}
    with recording_inputs(batch_norms(model)) as inputs:
        support_pass()
    with kernels_suspended():
        for prefix, calls in inputs.items():
            first, *rest = rows = [moments(prefix, seen, unbiased=False) for seen in calls]
            statistics |= {n: torch.stack([r[n] for r in rows]) for n in first} if rest else first
    return statistics


def without_support_statistics(model: torch.nn.Module, norm: str, weights: Weights) -> Weights:
    """Further inner steps normalise by their own batch, as the earlier ones did."""
    prefixes = batch_norms(model) if norm == "support" else ()
    added = {f"{prefix}running_{moment}" for prefix in prefixes for moment in ("mean", "var")}
    return {name: weight for name, weight in weights.items() if name not in added}


def tracking(model: torch.nn.Module, weights: Weights, score: Callable[[], Outcome]) -> Outcome:
    """``score()``, with the running statistics after that pass as its buffers.

    They start from those in ``weights``, else the model's. The rule is that of torch's layer, and
    the names are the algorithm's.
    """
    layers, updated = batch_norms(model), Weights()
    with recording_inputs(layers) as inputs:
        outcome = score()
    for prefix, calls in inputs.items():
        count, momentum = model.get_buffer(f"{prefix}num_batches_tracked"), layers[prefix].momentum
        for seen in calls:
            count = count + 1
            share = 1 / count.to(at_least_float32(seen).dtype) if momentum is None else momentum
            for name, value in moments(prefix, seen.detach(), unbiased=True).items():
                before = updated.get(name, weights.get(name, model.get_buffer(name)))
                updated[name] = (1 - share) * before + share * value
        updated[f"{prefix}num_batches_tracked"] = count
    return replace(outcome, buffers={f"model.{name}": new for name, new in updated.items()})


class PendingBuffers:
    """The new buffers of the tasks since an optimizer last stepped, in a user's own loop."""

    __slots__ = ("_count", "_sums", "_versions")  # so that it does not count among the settings

    def __init__(self) -> None:
        self._count, self._sums, self._versions = 0, Weights(), (0, 0)

    def add(self, module: torch.nn.Module, buffers: Weights) -> None:
        self._count, self._versions = self._count + 1, _versions(module)
        self._sums = {name: new.detach() + self._sums.get(name, 0) for name, new in buffers.items()}

    def apply_after_step(self, module: torch.nn.Module) -> None:
        if self._count and (now := _versions(module)) != self._versions:
            # If something else has written to the buffers, these values are out of date.
            for name, summed in self._sums.items() if now[1] == self._versions[1] else ():
                module.get_buffer(name).copy_(summed / self._count)
            self._count, self._sums = 0, {}


def _versions(module: torch.nn.Module) -> tuple[int, int]:
    """Autograd's counts of the writes to the parameters, and to the buffers."""
    return sum(p._version for p in module.parameters()), sum(b._version for b in module.buffers())
