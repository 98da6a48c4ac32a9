"""Tasks that hold the features of a frozen trunk in place of their inputs."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
from metalearn.tasks.classes import ClassTasks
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
    if is_all_trained or not isinstance(tasks, ClassTasks) or not tasks.count_views("test"):
        return tasks
    if (type(tasks).build, type(tasks).sample) != (ClassTasks.build, ClassTasks.sample):
        return tasks  # a subclass that builds or samples in its own way may change the inputs
    inputs = tasks.make_input_format() or TensorFormat()
    if (embedder := embedder_for(algorithm, tasks.task("val", 0), inputs)) is None:
        return tasks
    count = tasks.count_examples()
    each = torch.arange(count).split(1) if embedder.needs_one_width() else ()
    if len({layout_of(tasks.read_examples(number)) for number in each}) > 1:
        log.info("The frozen layers run for every task, because the tasks differ in width.")
        return tasks
    size = count * byte_size(embedder.layout)
    folder = next(filter(Path.exists, (cache_folder() / "features").absolute().parents))
    if size > shutil.disk_usage(folder).free:
        fix = f"Set METALEARN_CACHE to a folder with room for their {size / 1e9:.1f} GB of outputs"
        log.warning("The frozen layers run for every task. %s.", fix)
        return tasks
    store = FeatureStore(embedder)
    store.drop_if_stale(tasks.read_examples(torch.linspace(0, count - 1, 3).long()))
    return EmbeddedTasks(tasks, store, embedder.weight_versions())


@dataclass(eq=False, repr=False)
class EmbeddedTasks(PrefetchingSource):
    """The same tasks as those of ``source``, with ``Embedded`` inputs.

    Attributes:
        versions: Those of the trunk's weights when they last matched the store, or else ``None``.
        keys: The store's key for the number of each example that has been read.
    """

    source: ClassTasks
    store: FeatureStore
    versions: list[int] | None
    keys: dict[int, bytes] = field(default_factory=dict)

    def build(self, split: str, keys: Tensor) -> list[Task]:
        if not self.is_embedded(split):
            return self.source.build(split, keys)
        return [e.as_task(self.features(e.rows)) for e in self.source.draw_episodes(split, keys)]

    def prefetch(self, split: str, numbers: Sequence[int], *, seed: int = 0) -> None:
        if isinstance(self.source, PrefetchingSource) and not self.is_embedded(split):
            self.source.prefetch(split, numbers, seed=seed)

    def make_input_format(self) -> InputFormat | None:
        return self.source.make_input_format()

    def with_held_out_data(self) -> TaskSource:
        return replace(self, source=self.source.with_held_out_data())

    def features(self, numbers: Tensor, advance: Advance = lambda count: None) -> Embedded:
        wanted, read = numbers.tolist(), self.source.read_examples
        if all(number in self.keys for number in wanted):
            keys = [self.keys[number] for number in wanted]
            return self.store.load(keys, lambda rows: read(numbers[rows]), advance)
        keys = self.store.keys_of(x := read(numbers))
        self.keys.update(zip(wanted, keys, strict=True))
        return self.store.load(keys, partial(rows_of, x), advance)

    def is_embedded(self, split: str) -> bool:
        """Loading a checkpoint, or a callback, may have given the trunk other weights."""
        embedder = self.store.embedder
        if self.versions not in (None, versions := embedder.weight_versions()):
            self.versions = versions if digest_of_trunk(embedder) == self.store.digest else None
        is_valid = self.versions is not None and embedder.is_still_frozen()
        return is_valid and self.source.count_views(split) is not None


def compute_ahead(tasks: TaskSource, plan: Sequence[tuple[str, int, int]], report: Report) -> None:
    """Embed the examples of the first tasks, which ``plan`` gives as splits, counts and seeds."""
    if not isinstance(tasks, EmbeddedTasks):
        return
    numbers: set[int] = set()
    for split, count, seed in plan:
        planned = range(min(count, _MOST_TASKS_AHEAD) if tasks.is_embedded(split) else 0)
        for start in planned[::_TASKS_AT_A_TIME]:
            keys = keys_of(split, planned[start : start + _TASKS_AT_A_TIME], seed)
            numbers.update(*(e.rows.tolist() for e in tasks.source.draw_episodes(split, keys)))
    ordered, size = sorted(numbers), byte_size(tasks.source.read_examples(torch.tensor([0])))
    at_a_time = min(max(_BYTES_AT_A_TIME // size, 1), _MOST_AT_A_TIME)

    def compute_share(own: range, advance: Advance) -> None:
        for start in range(0, len(own), at_a_time):
            group = [ordered[place] for place in own[start : start + at_a_time]]
            tasks.features(torch.tensor(group), advance)

    # Ranks that share a cache then find each other's examples in it.
    shared_among_ranks(compute_share, len(ordered), report)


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
