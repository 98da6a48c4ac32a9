"""In an evaluation, running the layers that do not adapt once for each distinct example."""

import hashlib
import logging
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from metalearn.core.devices import random_state_kept
from metalearn.core.errors import first_line
from metalearn.core.task import Task, Tasks, listed
from metalearn.core.trees import byte_size, rows_of
from metalearn.embedding.cache import bytes_of
from metalearn.embedding.embedder import Embedder
from metalearn.learner.algorithm import Algorithm, evaluated, passes_input_unchanged
from metalearn.learner.normalization import BY_STORED_STATISTICS
from metalearn.learner.placement import placed_task
from metalearn.nn.batch_norm import batch_norms
from metalearn.nn.trunk import Embedded, examples_to_find_features, find_trunk
from metalearn.tasks.tensors import TensorFormat

log = logging.getLogger(__name__)

_MOST_BYTES = 2**30
#: With fewer examples in a batch of tasks, looking for such layers would not pay.
_FEWEST_EXAMPLES = 500


class EmbedOnce:
    """Use it in eval mode."""

    def __init__(self) -> None:
        self._has_looked = False
        self._embedder: Embedder | None = None
        self._features: dict[bytes, tuple[Tensor, ...]] = {}

    def forget(self) -> None:
        """The weights have changed."""
        self._features = {}

    def __call__(self, algorithm: Algorithm, batch: Tasks) -> Tasks:
        """The same tasks, with features in place of their inputs if that is exact."""
        if self._has_looked and self._embedder is None:
            return batch
        tasks = listed(batch)
        inputs = [x for task in tasks for x in (task.support_x, task.query_x)]
        if not all(_are_rows_like(x, inputs[0]) for x in inputs):
            return batch
        if not self._has_looked and sum(map(len, inputs)) >= _FEWEST_EXAMPLES:
            self._has_looked, self._embedder = True, _exact_embedder(algorithm, tasks[0])
        if self._embedder is None or not self._fits(inputs[0]):
            return batch
        self._embedder.algorithm = algorithm
        parts = [each.split(list(map(len, inputs))) for each in self._of(torch.cat(inputs))]
        embedded = (Embedded(own, self._embedder.trunk) for own in zip(*parts, strict=True))
        return [replace(task, support_x=next(embedded), query_x=next(embedded)) for task in tasks]

    def _fits(self, x: Tensor) -> bool:
        recorded = self._embedder and self._embedder.trunk.input.value
        return isinstance(recorded, Tensor) and x.shape[1:] == recorded.shape[1:]

    def _of(self, x: Tensor) -> list[Tensor]:
        assert self._embedder is not None
        if len(self._features) * byte_size(self._embedder.layout) > _MOST_BYTES:
            self.forget()
        keys = [hashlib.sha256(bytes_of(row)).digest() for row in x.cpu()]
        if new := {key: row for row, key in enumerate(keys) if key not in self._features}:
            found = self._embedder(x[list(new.values())]).features
            self._features.update(zip(new, zip(*found, strict=True), strict=True))
        return list(map(torch.stack, zip(*map(self._features.get, keys), strict=True)))


def _are_rows_like(x: object, first: Tensor) -> bool:
    is_dense = isinstance(x, Tensor) and x.layout == torch.strided and x.ndim > 1
    return is_dense and (x.shape[1:], x.dtype) == (first.shape[1:], first.dtype)  # type: ignore[attr-defined]


def _exact_embedder(algorithm: Algorithm, task: Task) -> Embedder | None:
    if not passes_input_unchanged(algorithm):
        return None
    try:
        with (
            random_state_kept(),
            evaluated(
                algorithm, algorithm.default_steps() if algorithm.steps else None
            ) as algorithm,
        ):
            return _tested_embedder(algorithm, placed_task(algorithm, task))
    except Exception as error:  # a fault in the user's own code shows again without it
        log.debug("Every layer runs for each task: %s", first_line(error))
        return None


def _tested_embedder(algorithm: Algorithm, task: Task) -> Embedder | None:
    model, own = algorithm.model, dict(algorithm.model.named_parameters())
    with torch.enable_grad():
        adapted = algorithm.adapt_to(task, steps=None if algorithm.steps is None else 1)
    changing = [parameter for name, parameter in own.items() if adapted.get(name) is not parameter]
    if len(changing) == len(own):
        return None
    has_own_statistics = algorithm.norm not in BY_STORED_STATISTICS or adapted.keys() != own.keys()
    layers = list(batch_norms(model).values()) if has_own_statistics else []
    run = partial(algorithm.predict, weights=own)
    trunk = find_trunk(model, examples_to_find_features(task.support_x), run, changing, layers)
    if trunk is None or not trunk.needed:
        return None
    embedder = Embedder(algorithm, trunk, [], TensorFormat(), task.support_x)
    if not embedder.is_worthwhile:
        return None
    together = embedder(torch.cat([task.support_x, task.query_x]))
    support, query = (
        rows_of(together, rows)
        for rows in (slice(len(task.support_x)), slice(len(task.support_x), None))
    )
    embedded = placed_task(algorithm, replace(task, support_x=support, query_x=query))
    found, expected = (algorithm.objective(each).metrics["loss"] for each in (embedded, task))
    rounding = torch.finfo(expected.dtype).eps ** 0.5
    pairs = [(found, expected), *zip(rows_of(together.features, [0]), embedder.layout, strict=True)]
    return (
        embedder if all((a - b).norm() <= rounding * (b.norm() + 1e-2) for a, b in pairs) else None
    )
