"""Tasks that hold the features of a frozen trunk in place of their inputs."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from metalearn.core.files import cache_folder
from metalearn.core.task import Task, Tasks, listed
from metalearn.core.trees import byte_size, layout_of, rows_of, tensors_in
from metalearn.embedding.embedder import Embedder, embedder_for
from metalearn.embedding.store import Advance, FeatureStore, digest_of_trunk
from metalearn.execution.ranks import Report, shared_among_ranks
from metalearn.learner.algorithm import Algorithm
from metalearn.nn.trunk import Embedded
from metalearn.tasks import InputFormat, TaskSource
from metalearn.tasks.classes import NumberedExamples
from metalearn.tasks.source import PrefetchingSource, keys_of
from metalearn.tasks.tensors import TensorFormat

log = logging.getLogger(__name__)

#: The inputs that are read, hashed and sorted by length together.
_BYTES_AT_A_TIME, _MOST_AT_A_TIME = 2**25, 1024
_TASKS_AT_A_TIME, _MOST_TASKS_AHEAD = 200, 5000
#: With fewer examples in a batch of tasks, an evaluation would not gain from finding a trunk.
_FEWEST_EXAMPLES = 500


def embedded(tasks: TaskSource, algorithm: Algorithm) -> TaskSource:
    """The source with features from the disk cache if that saves time, or else unchanged."""
    is_all_trained = all(parameter.requires_grad for parameter in algorithm.model.parameters())
    if is_all_trained or (examples := NumberedExamples.of(tasks)) is None:
        return tasks
    inputs = tasks.make_input_format() or TensorFormat()
    if (embedder := embedder_for(algorithm, tasks.task("val", 0), inputs)) is None:
        return tasks
    each = torch.arange(len(examples)).split(1) if embedder.needs_one_width() else ()
    if len({layout_of(examples.read(number)) for number in each}) > 1:
        log.info("The frozen layers run for every task, because the tasks differ in width.")
        return tasks
    size = len(examples) * byte_size(embedder.layout)
    folder = next(filter(Path.exists, (cache_folder() / "features").absolute().parents))
    if size > shutil.disk_usage(folder).free:
        log.warning(
            "The frozen layers run for every task, because their outputs would take %.1f GB. Set "
            "METALEARN_CACHE to a folder with that much room.",
            size / 1e9,
        )
        return tasks
    store = FeatureStore(embedder)
    store.drop_if_stale(examples.read(torch.linspace(0, len(examples) - 1, 3).long()))
    return EmbeddedTasks(examples, store, {})


class EmbeddedTasks(PrefetchingSource):
    """The same tasks as ``examples.source``, with ``Embedded`` inputs.

    Args:
        keys: The store's key for the number of each example that has been read.
    """

    def __init__(self, examples: NumberedExamples, store: FeatureStore, keys: dict[int, bytes]):
        self._tasks, self._examples = examples.source, examples
        self._store, self._keys = store, keys
        self._versions, self._has_same_weights = self._weight_versions(), True

    def build(self, split: str, keys: Tensor) -> list[Task]:
        if not self._is_embedded(split):
            return self._tasks.build(split, keys)
        return self._examples.build(split, keys, self._features)

    def prefetch(self, split: str, numbers: Sequence[int], *, seed: int = 0) -> None:
        if isinstance(self._tasks, PrefetchingSource) and not self._is_embedded(split):
            self._tasks.prefetch(split, numbers, seed=seed)

    def make_input_format(self) -> InputFormat | None:
        return self._tasks.make_input_format()

    def with_held_out_data(self) -> TaskSource:
        tasks = self._tasks.with_held_out_data()
        if not self._is_embedded("test"):
            return tasks
        return EmbeddedTasks(NumberedExamples(tasks), self._store, self._keys)

    def compute_ahead(self, split_counts: Sequence[tuple[str, int, int]], report: Report) -> None:
        """Embed the examples of the first tasks, given as a split, a count and a seed."""
        numbers: set[int] = set()
        for split, count, seed in split_counts:
            planned = range(min(count, _MOST_TASKS_AHEAD) if self._is_embedded(split) else 0)
            for start in planned[::_TASKS_AT_A_TIME]:
                keys = keys_of(split, planned[start : start + _TASKS_AT_A_TIME], seed)
                numbers.update(self._examples.used_by(split, keys).tolist())
        ordered, size = sorted(numbers), byte_size(self._examples.read(torch.tensor([0])))
        at_a_time = min(max(_BYTES_AT_A_TIME // size, 1), _MOST_AT_A_TIME)

        def compute_share(own: range, advance: Advance) -> None:
            for start in range(0, len(own), at_a_time):
                group = [ordered[place] for place in own[start : start + at_a_time]]
                self._features(torch.tensor(group), advance)

        # Ranks that share a cache then find each other's examples in it.
        shared_among_ranks(compute_share, len(ordered), report)

    def _features(self, numbers: Tensor, advance: Advance = lambda count: None) -> Embedded:
        wanted = numbers.tolist()
        if all(number in self._keys for number in wanted):
            keys = [self._keys[number] for number in wanted]
            return self._store.load(keys, lambda rows: self._examples.read(numbers[rows]), advance)
        keys = self._store.keys_of(x := self._examples.read(numbers))
        self._keys.update(zip(wanted, keys, strict=True))
        return self._store.load(keys, partial(rows_of, x), advance)

    def _is_embedded(self, split: str) -> bool:
        """Loading a checkpoint, or a callback, may have given the trunk other weights."""
        if (versions := self._weight_versions()) != self._versions and self._has_same_weights:
            self._has_same_weights = digest_of_trunk(self._store.embedder) == self._store.digest
            self._versions = versions
        is_valid = self._has_same_weights and self._store.embedder.is_still_frozen()
        return is_valid and self._examples.cover(split)

    def _weight_versions(self) -> list[int]:
        embedder = self._store.embedder
        layers = embedder.trunk.layers_of(embedder.algorithm.model)
        return [p._version for layer in layers for p in layer.parameters() if not p.is_inference()]


def compute_ahead(
    tasks: TaskSource, split_counts: Sequence[tuple[str, int, int]], report: Report
) -> None:
    if isinstance(tasks, EmbeddedTasks):
        tasks.compute_ahead(split_counts, report)


class EmbedOnce:
    """Runs the layers that do not adapt once for each distinct example of an evaluation."""

    def __init__(self) -> None:
        self._has_looked = False
        self._embedder: Embedder | None = None
        self._store: FeatureStore | None = None

    def forget(self) -> None:
        """Call this whenever the weights may have changed."""
        self._store = None

    def __call__(self, algorithm: Algorithm, batch: Tasks) -> Tasks:
        """The same tasks, with features in place of their inputs. The algorithm is in eval mode."""
        if self._has_looked and self._embedder is None:
            return batch
        tasks = listed(batch)
        inputs = [x for task in tasks for x in (task.support_x, task.query_x)]
        are_dense = all(isinstance(x, Tensor) and x.layout == torch.strided for x in inputs)
        if not are_dense or any(x.ndim < 2 for x in inputs):
            return batch
        if not self._has_looked and sum(map(len, inputs)) >= _FEWEST_EXAMPLES:
            self._has_looked = True
            self._embedder = embedder_for(algorithm, tasks[0], TensorFormat(), for_training=False)
        if self._embedder is None:
            return batch
        embedder, trunk = replace(self._embedder, algorithm=algorithm), self._embedder.trunk
        forms = {x.shape[1:] for x in tensors_in([trunk.input.value, inputs])}
        if len(forms) > 1 or len({x.dtype for x in inputs}) > 1 or not embedder.is_still_frozen():
            return batch
        self._store = self._store or FeatureStore(embedder, on_disk=False)
        features = self._store.embed(torch.cat(inputs)).features
        parts = zip(*(each.split(list(map(len, inputs))) for each in features), strict=True)
        found = (Embedded(own, trunk) for own in parts)
        return [replace(task, support_x=next(found), query_x=next(found)) for task in tasks]
