"""A source whose tasks hold the cached outputs of a frozen trunk, in place of their inputs."""

import logging
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from metalearn.core.task import Task
from metalearn.core.trees import byte_size
from metalearn.embedding.embedder import embedder_for
from metalearn.embedding.store import Advance, FeatureStore
from metalearn.execution.ranks import Report, shared_among_ranks
from metalearn.learner.algorithm import Algorithm
from metalearn.nn.trunk import Embedded
from metalearn.tasks import InputFormat, TaskSource
from metalearn.tasks.classes import ClassTasks, NumberedExamples
from metalearn.tasks.source import PrefetchingSource, keys_of
from metalearn.tasks.tensors import TensorFormat

log = logging.getLogger(__name__)

#: The inputs that are read, hashed and sorted by length together.
_BYTES_AT_A_TIME, _MOST_AT_A_TIME = 2**25, 1024
_TASKS_AT_A_TIME, _MOST_TASKS_AHEAD = 200, 5000


def embedded(tasks: TaskSource, algorithm: Algorithm) -> TaskSource:
    """The source with cached features, if that saves time. Otherwise the source itself."""
    if (examples := NumberedExamples.of(tasks)) is None:
        return tasks
    if all(parameter.requires_grad for parameter in algorithm.model.parameters()):
        return tasks
    inputs = tasks.make_input_format() or TensorFormat()
    if (embedder := embedder_for(algorithm, tasks.task("val", 0), inputs)) is None:
        return tasks
    store, count = FeatureStore(embedder), len(examples)
    size = count * byte_size(embedder.layout)
    folder = next(filter(Path.exists, store.cache.path.absolute().parents))
    if size > shutil.disk_usage(folder).free:
        log.warning(
            "The frozen layers run for every task, because their outputs would take %.1f GB. Set "
            "METALEARN_CACHE to a folder with that much room.",
            size / 1e9,
        )
        return tasks
    store.drop_if_stale(examples.read(torch.linspace(0, count - 1, 3).long()))
    return EmbeddedTasks(examples.source, CachedFeatures(examples, store))


class CachedFeatures:
    """The features of a source's examples, by their numbers."""

    def __init__(self, examples: NumberedExamples, store: FeatureStore) -> None:
        self.store, self._read, self._keys = store, examples.read, dict[int, bytes]()
        size = byte_size(self._read(torch.tensor([0])))
        self._at_a_time = min(max(_BYTES_AT_A_TIME // size, 1), _MOST_AT_A_TIME)

    def __call__(self, numbers: Tensor) -> Embedded:
        self.compute(listed := numbers.tolist())
        found = self.store.load([self._keys[number] for number in listed])
        return found or self.store.embed(self._read(numbers))

    def compute(self, numbers: Iterable[int], advance: Advance | None = None) -> None:
        """Make sure that the cache has these examples."""
        new = torch.tensor(sorted(set(numbers) - self._keys.keys()), dtype=torch.long)
        for group in new.split(self._at_a_time) if len(new) else ():
            keys = self.store.compute(self._read(group), advance)
            self._keys.update(zip(group.tolist(), keys, strict=True))


class EmbeddedTasks(PrefetchingSource):
    """The same tasks as ``tasks``, with ``Embedded`` inputs."""

    def __init__(self, tasks: ClassTasks, features: CachedFeatures) -> None:
        self._tasks, self._examples, self._features = tasks, NumberedExamples(tasks), features

    def build(self, split: str, keys: Tensor) -> list[Task]:
        if not self._is_embedded(split):
            return self._tasks.build(split, keys)
        return self._examples.build(split, keys, self._features)

    def compute_ahead(self, split_counts: Sequence[tuple[str, int, int]], report: Report) -> None:
        """Embed what these tasks need: of each split, so many tasks of this seed."""
        numbers: set[int] = set()
        for split, count, seed in split_counts:
            planned = range(min(count, _MOST_TASKS_AHEAD) if self._is_embedded(split) else 0)
            for start in planned[::_TASKS_AT_A_TIME]:
                keys = keys_of(split, planned[start : start + _TASKS_AT_A_TIME], seed)
                numbers.update(self._examples.used_by(split, keys).tolist())
        ordered = sorted(numbers)

        def compute_share(own: range, advance: Callable[[int], None]) -> None:
            self._features.compute((ordered[place] for place in own), advance)

        # Ranks that share a cache then find each other's examples in it.
        shared_among_ranks(compute_share, len(ordered), report)

    def prefetch(self, split: str, numbers: Sequence[int], *, seed: int = 0) -> None:
        if isinstance(self._tasks, PrefetchingSource) and not self._is_embedded(split):
            self._tasks.prefetch(split, numbers, seed=seed)

    def make_input_format(self) -> InputFormat | None:
        return self._tasks.make_input_format()

    def with_held_out_data(self) -> "EmbeddedTasks":
        return EmbeddedTasks(self._tasks.with_held_out_data(), self._features)

    def _is_embedded(self, split: str) -> bool:
        return self._examples.cover(split) and self._features.store.embedder.is_still_frozen()


def compute_ahead(
    tasks: TaskSource, split_counts: Sequence[tuple[str, int, int]], report: Report
) -> None:
    if isinstance(tasks, EmbeddedTasks):
        tasks.compute_ahead(split_counts, report)
