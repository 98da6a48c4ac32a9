"""From a user's labelled examples to a task, with frozen layers already applied."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from tqdm import tqdm

from metalearn.core.errors import InputError
from metalearn.core.targets import Target
from metalearn.core.task import Task
from metalearn.core.trees import concatenated, count_of, map_tensors
from metalearn.embedding.embedder import embedder_for
from metalearn.embedding.store import FeatureStore
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import placed_task
from metalearn.tasks import InputFormat
from metalearn.tasks.input_format import ItemFormat

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Support:
    """A support set as a task whose queries are the same examples.

    Attributes:
        target: What the examples ask for, with the names of their classes.
        sample: A few of the raw inputs.
    """

    task: Task
    target: Target
    sample: Any


def read_labelled(
    inputs: InputFormat, labelled: Any, options: dict[str, Any]
) -> tuple[Iterator[Any], Any]:
    """Raw inputs in batches, and all the labels or targets."""
    if isinstance(inputs, ItemFormat) and (listed := inputs.list_labelled(labelled, **options)):
        return inputs.read_batches(listed[0]), listed[1]
    raw, y = inputs.read_support(labelled, **options)
    return iter([raw]), y


def read_support(
    algorithm: Algorithm,
    inputs: InputFormat,
    support: Any,
    options: dict[str, Any],
    *,
    target: Target,
    known: Sequence[str],
    extras: Any = None,
) -> Support:
    """``known`` has the classes that come first."""
    batches, y = read_labelled(inputs, support, options)
    target, y = target.read_support(y, known, inputs.encode_targets)
    raw = next(batches)
    x = inputs.encode(raw)
    first = Task(x, y, x, y, ways=target.ways, key=0, extras={} if extras is None else extras)
    x = _joined(algorithm, inputs, first, map(inputs.encode, batches))
    require_equal_counts("The support set", count_of(x), len(y))
    task = placed_task(algorithm, replace(first, support_x=x, query_x=x))
    return Support(task, target, map_tensors(lambda tensor: tensor[:4].clone(), raw))


def require_equal_counts(what: str, inputs: int, targets: int) -> None:
    if inputs != targets:
        raise InputError(f"{what} has {inputs} inputs and {targets} targets.")


def _joined(algorithm: Algorithm, inputs: InputFormat, first: Task, others: Iterator[Any]) -> Any:
    """All the inputs. If they can be embedded, only one batch of them is in memory at a time."""
    parts, total = chain([first.support_x], others), len(first.support_y)
    y = first.support_y[: count_of(first.support_x)]
    embedder = None
    if len(y) == count_of(first.support_x) and not first.extras:
        embedder = embedder_for(algorithm, replace(first, support_y=y, query_y=y), inputs)
    if embedder is None:
        return concatenated(list(parts))
    store = FeatureStore(embedder)
    store.drop_if_stale(map_tensors(lambda tensor: tensor[:3], first.support_x))
    options: Any = {"unit": " examples", "delay": 1, "leave": False, "disable": None}
    with tqdm(desc="embedding", total=total, **options) as bar:
        return concatenated([store.embed(x, bar.update) for x in parts])
