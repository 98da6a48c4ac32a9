"""``Embedder``: from inputs to the outputs of an algorithm's frozen trunk."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from metalearn.core.devices import random_state_kept, seed_generators
from metalearn.core.errors import first_line
from metalearn.core.task import Task
from metalearn.core.trees import byte_size, concatenated, map_tensors, rows_of, tensors_in
from metalearn.embedding.cache import digest_of
from metalearn.learner.algorithm import Algorithm, passes_input_unchanged
from metalearn.learner.placement import evaluating, placed_task, real_parameter
from metalearn.nn.batch_norm import batch_norms
from metalearn.nn.trunk import Embedded, Trunk, examples_to_find_features, find_trunk
from metalearn.tasks import InputFormat
from metalearn.tasks.input_format import in_batches

log = logging.getLogger(__name__)

#: With less arithmetic for each byte of features, reading them is no faster than computing them.
_LEAST_FLOPS_PER_BYTE = 100
_EXAMPLES_AT_A_TIME = 32


class Embedder:
    """Make one with ``embedder_for``.

    Attributes:
        layout: The features of one example, which show their shapes and types.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        trunk: Trunk,
        frozen: list[str],
        inputs: InputFormat,
        example: Any,
    ) -> None:
        self.algorithm, self.trunk, self.inputs = algorithm, trunk, inputs
        self._frozen = {name: algorithm.model.get_parameter(name) for name in frozen}
        self._norm, self._may_trim = algorithm.norm, True
        with FlopCounterMode(display=False) as counter:
            self.layout = self._features(map_tensors(lambda tensor: tensor[:1], example))
        self.is_worthwhile = (
            counter.get_total_flops() >= _LEAST_FLOPS_PER_BYTE * byte_size(self.layout) > 0
        )

    def __call__(self, x: Any) -> Embedded:
        places, parts = zip(*self.batches(x), strict=True)
        return Embedded(rows_of(concatenated(parts), torch.cat(places).argsort()), self.trunk)

    def batches(self, x: Any) -> Iterator[tuple[Tensor, tuple[Tensor, ...]]]:
        """Yield some of the rows of ``x``, and their features."""
        for rows, batch in in_batches(self.inputs, x, _EXAMPLES_AT_A_TIME):
            if self._may_trim:
                features = self._features(batch)
                # Features for each token need the padding that the format has trimmed.
                shapes = zip(features, self.layout, strict=True)
                self._may_trim = all(new.shape[1:] == old.shape[1:] for new, old in shapes)
            if not self._may_trim:
                features = self._features(rows_of(x, rows))
            yield rows, features

    def is_still_frozen(self) -> bool:
        """A callback may unfreeze layers in the middle of a run."""
        is_unfrozen = any(parameter.requires_grad for parameter in self._frozen.values())
        return not is_unfrozen and self.algorithm.norm == self._norm

    def digest(self) -> bytes:
        """Equal for models whose trunks have the same layers, weights and outputs."""
        parts = [self.algorithm.model.get_submodule(path) for path in self.trunk.calls]
        weights = [list(part.state_dict().values()) for part in parts]
        shapes = [(feature.shape, feature.dtype) for feature in self.layout]
        return digest_of(weights, (list(self.trunk.calls), shapes))

    def _features(self, x: Any) -> tuple[Tensor, ...]:
        algorithm, like = self.algorithm, real_parameter(self.algorithm)
        x = map_tensors(
            lambda t: t.to(like.device, like.dtype if t.is_floating_point() else None), x
        )
        with evaluating(algorithm) as algorithm, torch.autocast(like.device.type, enabled=False):
            run = partial(algorithm.predict, weights=dict(algorithm.model.named_parameters()))
            features = self.trunk.features_of(algorithm.model, x, run)
        return tuple(feature.cpu() for feature in features)


def embedder_for(algorithm: Algorithm, task: Task, inputs: InputFormat) -> Embedder | None:
    """``None`` if nothing costly is frozen, or if skipping it would change the answer."""
    has_frozen = any(not parameter.requires_grad for parameter in algorithm.model.parameters())
    if not has_frozen or not passes_input_unchanged(algorithm):
        return None
    try:
        original = algorithm
        with _sandbox(original) as algorithm:
            task = placed_task(algorithm, _few_examples(task))
            embedder = _recorded(algorithm, task, inputs)
            if embedder is None or not embedder.is_worthwhile:
                return None
            support, query = embedder(task.support_x), embedder(task.query_x)
            embedded = placed_task(algorithm, replace(task, support_x=support, query_x=query))
            for is_training in (True, False):
                algorithm.train(is_training)
                if not are_close(_results(algorithm, task), _results(algorithm, embedded)):
                    raise ValueError("their stored outputs gave another result")
            embedder.algorithm = original
            return embedder
    except Exception as error:  # a fault in the user's own code shows again without the cache
        log.warning("The frozen layers run for every task: %s", first_line(error))
        return None


def are_close(first: Any, second: Any) -> bool:
    """Whether two trees of tensors differ only by rounding."""
    a, b = (torch.cat([t.flatten().cpu().double() for t in tensors_in(x)]) for x in (first, second))
    return a.shape == b.shape and bool((a - b).norm() <= 1e-2 * a.norm())


def _recorded(algorithm: Algorithm, task: Task, inputs: InputFormat) -> Embedder | None:
    model, own = algorithm.train().model, dict(algorithm.model.named_parameters())
    adapted, buffers = algorithm.adapt_to(task), algorithm.objective(task).buffers
    frozen = [n for n, p in own.items() if not p.requires_grad and adapted.get(n) is p]
    owners = {name.rpartition(".")[0] for name in buffers if name.startswith("model.")}
    layers = [algorithm.get_submodule(path) for path in owners]
    if algorithm.norm != "frozen":
        layers += batch_norms(model).values()
    changing = [parameter for name, parameter in own.items() if name not in frozen]
    run = partial(algorithm.predict, weights=own)
    trunk = find_trunk(model, examples_to_find_features(task.support_x), run, changing, layers)
    if trunk is None or not trunk.needed:
        return None
    inside = tuple(f"{path}." for path in trunk.calls)
    frozen = [name for name in frozen if name.startswith(inside)]
    return Embedder(algorithm, trunk, frozen, inputs, task.support_x)


def _results(algorithm: Algorithm, task: Task) -> list[Any]:
    """The objective, and in training mode its gradient."""
    seed_generators(0)
    loss = torch.stack(list(algorithm.objective(task).losses.values())).sum()
    if not (algorithm.training and loss.requires_grad):
        return [loss]
    trained = [parameter for parameter in algorithm.parameters() if parameter.requires_grad]
    return [loss, torch.autograd.grad(loss, trained, allow_unused=True)]


def _few_examples(task: Task) -> Task:
    def some(tensor: Tensor) -> Tensor:
        return tensor[torch.linspace(0, len(tensor) - 1, min(len(tensor), 3)).long()]

    names = "support_x", "support_y", "query_x", "query_y"
    return replace(task, **{name: map_tensors(some, getattr(task, name)) for name in names})


@contextmanager
def _sandbox(algorithm: Algorithm) -> Iterator[Algorithm]:
    """Autograd is on, and the modules' modes and the random state return afterwards."""
    with evaluating(algorithm) as view, torch.enable_grad(), random_state_kept():
        yield view
