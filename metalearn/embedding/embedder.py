"""``Embedder``: it finds an algorithm's frozen trunk, verifies it, and computes its features."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from metalearn.core.driver import Driver
from metalearn.core.errors import first_line
from metalearn.core.kernels import in_task
from metalearn.core.modes import Args, InterceptOperators, Kwargs, Operator
from metalearn.core.scope import driven_by
from metalearn.core.task import Task
from metalearn.core.trees import (
    Batch,
    byte_size,
    concatenated,
    map_tensors,
    rows_of,
    tensors_in,
)
from metalearn.learner.algorithm import Algorithm, evaluated, passes_input_unchanged
from metalearn.learner.gradient_based import GradientBased
from metalearn.learner.normalization import BY_STORED_STATISTICS
from metalearn.learner.placement import evaluating, placed_task, real_parameter
from metalearn.nn.batch_norm import batch_norms
from metalearn.nn.trunk import Embedded, Trunk, find_trunk
from metalearn.tasks import InputFormat
from metalearn.tasks.input_format import SequenceFormat, in_batches

log = logging.getLogger(__name__)

#: With less arithmetic for each byte of features, reading them is no faster than computing them.
_LEAST_FLOPS_PER_BYTE = 100
_EXAMPLES_AT_A_TIME = 32
#: The relative error that rounding can cause in a float32 meta-gradient, or in TF32 on a GPU.
_COARSE_ROUNDING = 1e-2


@dataclass(frozen=True)
class Embedder:
    """Computes the features of inputs. Make one with ``embedder_for``.

    Attributes:
        layout: The features of one example, which show their shapes and types.
        settings: What ``_settings_of`` returned when the trunk was found.
    """

    algorithm: Algorithm
    trunk: Trunk
    inputs: InputFormat
    layout: tuple[Tensor, ...]
    settings: list[object]

    def __call__(self, x: Batch) -> Embedded:
        places, parts = zip(*self.batches(x), strict=True)
        return Embedded(rows_of(concatenated(parts), torch.cat(places).argsort()), self.trunk)

    def batches(self, x: Batch) -> Iterator[tuple[Tensor, tuple[Tensor, ...]]]:
        """Yield the numbers of some rows of ``x``, and their features."""
        features_of, may_trim = partial(_features, self.algorithm, self.trunk), True
        for rows, trimmed in in_batches(self.inputs, x, _EXAMPLES_AT_A_TIME):
            features = features_of(trimmed if may_trim else rows_of(x, rows))
            # Features for each token need the padding that the input format has trimmed.
            if [f.shape[1:] for f in features] != [f.shape[1:] for f in self.layout]:
                features, may_trim = features_of(rows_of(x, rows)), False
            yield rows, features

    def needs_one_width(self) -> bool:
        """Whether the features grow with a sequence's padding. All stored ones have one shape."""
        has_input = min(self.trunk.needed) < len(list(tensors_in(self.trunk.input.value)))
        has_positions = has_input or any(feature.ndim > 2 for feature in self.layout)
        return has_positions and isinstance(self.inputs, SequenceFormat)

    def is_still_frozen(self) -> bool:
        """False once a callback has unfrozen a part of the trunk, or changed the norm."""
        return _settings_of(self.algorithm, self.trunk) == self.settings

    def weight_versions(self) -> list[int]:
        layers = self.trunk.layers_of(self.algorithm.model)
        return [p._version for layer in layers for p in layer.parameters() if not p.is_inference()]

    def tolerance(self) -> float:
        """The relative error in the features that rounding explains."""
        like = real_parameter(self.algorithm)
        return torch.finfo(like.dtype).eps ** 0.5 if like.is_cpu else _COARSE_ROUNDING


def embedder_for(
    algorithm: Algorithm, task: Task, inputs: InputFormat, *, for_training: bool = True
) -> Embedder | None:
    """Return ``None`` if nothing costly can be skipped, or if that would change the result.

    Args:
        for_training: The trunk must stay valid while the algorithm trains, so it has only frozen
            weights. Otherwise it also has those that train but do not adapt to a task.
    """
    own = algorithm.model.named_parameters()
    fixed = {name for name, parameter in own if not (for_training and parameter.requires_grad)}
    adapting = algorithm.adapting_parameters() if isinstance(algorithm, GradientBased) else {}
    if fixed <= adapting.keys() or not passes_input_unchanged(algorithm):
        return None
    steps = algorithm.default_steps() if algorithm.steps else None
    # With a key, dropout draws the same masks in each pass and leaves the global generator alone.
    task = replace(_few_examples(task, inputs) if for_training else task, key=0)
    task = placed_task(algorithm, task)
    try:
        with evaluating(algorithm) if for_training else evaluated(algorithm, steps) as view:
            with torch.enable_grad():
                embedder = _found(view.train(for_training), task, inputs)
            if embedder is None:
                return None
            _verify(embedder, task)
            return replace(embedder, algorithm=algorithm)
    except Exception as error:  # a fault in the user's own code shows again in the plain path
        level = logging.WARNING if for_training else logging.DEBUG
        log.log(level, "The frozen layers run for every task: %s", first_line(error))
        return None


def are_close(first: object, second: object, tolerance: float) -> bool:
    """Whether two trees of tensors have at most this relative error."""
    a, b = (torch.cat([t.flatten().cpu().double() for t in tensors_in(x)]) for x in (first, second))
    return a.shape == b.shape and bool((a - b).norm() <= tolerance * (a.norm() + 1e-2))


def _found(algorithm: Algorithm, task: Task, inputs: InputFormat) -> Embedder | None:
    model, own = algorithm.model, dict(algorithm.model.named_parameters())
    # At first order the same weights change, and no step's activations are kept.
    with driven_by(Driver(first_order=True)):
        adapted, is_training = algorithm.adapt_to(task), algorithm.training
    changing = [
        parameter
        for name, parameter in own.items()
        if adapted.get(name) is not parameter or (is_training and parameter.requires_grad)
    ]
    if len(changing) == len(own):
        return None
    written = algorithm.objective(task).buffers if is_training else {}
    layers = [algorithm.get_submodule(name.rpartition(".")[0]) for name in written]
    fixed_statistics = ("frozen",) if is_training else BY_STORED_STATISTICS
    if algorithm.norm not in fixed_statistics or not (is_training or adapted.keys() == own.keys()):
        layers += batch_norms(model).values()
    run = partial(algorithm.predict, weights=own)
    with in_task(task):
        trunk = find_trunk(model, task.support_x, run, changing, layers)
    if trunk is None or not trunk.needed:
        return None
    flops = []

    def counting(operator: Operator, args: Args, kwargs: Kwargs) -> object:
        result = operator(*args, **kwargs)
        if formula := flop_registry.get(operator.overloadpacket):
            flops.append(formula(*args, **kwargs, out_val=result))
        return result

    with InterceptOperators(counting):  # FlopCounterMode would hook the modules of all threads
        layout = _features(algorithm, trunk, rows_of(task.support_x, [0]))
    if not sum(flops) >= _LEAST_FLOPS_PER_BYTE * byte_size(layout) > 0:
        return None
    embedder = Embedder(algorithm, trunk, inputs, layout, _settings_of(algorithm, trunk))
    return None if embedder.needs_one_width() and _has_many_widths(inputs) else embedder


def _verify(embedder: Embedder, task: Task) -> None:
    """Compare the task's loss, and in training its gradient, with and without the features."""
    algorithm, support = embedder.algorithm, embedder(task.support_x)
    if not are_close(embedder.layout, rows_of(support.features, [0]), embedder.tolerance()):
        raise ValueError("their output for one example depends on the others")
    embedded = replace(task, support_x=support, query_x=embedder(task.query_x))
    for is_training in (True, False) if algorithm.training else (False,):
        algorithm.train(is_training)
        results = (_results(algorithm, each) for each in (task, placed_task(algorithm, embedded)))
        if not are_close(next(results), next(results), _COARSE_ROUNDING):
            raise ValueError("their stored outputs gave another result")


def _results(algorithm: Algorithm, task: Task) -> list[object]:
    with torch.set_grad_enabled(algorithm.training):
        loss = torch.stack(list(algorithm.objective(task).losses.values())).sum()
    trained = [parameter for parameter in algorithm.parameters() if parameter.requires_grad]
    return [loss, loss.requires_grad and torch.autograd.grad(loss, trained, allow_unused=True)]


def _features(algorithm: Algorithm, trunk: Trunk, x: Batch) -> tuple[Tensor, ...]:
    x = placed_task(algorithm, Task(x, None, None, None)).support_x
    device = real_parameter(algorithm).device
    with evaluating(algorithm) as view, torch.autocast(device.type, enabled=False):
        run = partial(view.predict, weights=dict(view.model.named_parameters()))
        return tuple(feature.cpu() for feature in trunk.features_of(view.model, x, run))


def _settings_of(algorithm: Algorithm, trunk: Trunk) -> list[object]:
    layers = trunk.layers_of(algorithm.model)
    return [algorithm.norm, *(p.requires_grad for layer in layers for p in layer.parameters())]


def _has_many_widths(inputs: InputFormat) -> bool:
    return isinstance(inputs, SequenceFormat) and not inputs.has_one_width


def _few_examples(task: Task, inputs: InputFormat) -> Task:
    def spread(tensor: Tensor) -> Tensor:
        return tensor[torch.linspace(0, len(tensor) - 1, min(len(tensor), 3)).long()]

    def some(x: Batch, y: Batch) -> tuple[Batch, Batch]:
        if not _has_many_widths(inputs):
            return map_tensors(spread, (x, y))
        rows, shortest = next(in_batches(inputs, x, 3))  # one long example could take minutes
        return shortest, rows_of(y, rows)

    support, query = some(task.support_x, task.support_y), some(task.query_x, task.query_y)
    return Task(*support, *query, ways=task.ways, extras=task.extras)
