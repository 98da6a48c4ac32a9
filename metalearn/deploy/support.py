"""From a user's labelled examples to a task, with frozen layers already applied."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from metalearn.core.errors import InputError, listing
from metalearn.core.task import Task
from metalearn.core.trees import concatenated, count_of, map_tensors
from metalearn.embedding.embedder import embedder_for
from metalearn.embedding.store import FeatureStore
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import placed_task
from metalearn.tasks import InputFormat
from metalearn.tasks.input_format import ItemFormat
from metalearn.tasks.names import label_key, label_names, warn_of_look_alikes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Support:
    """A support set as a task whose queries are the same examples.

    Attributes:
        sample: A few of the raw inputs.
    """

    task: Task
    classes: list[str] | None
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
    known: Sequence[str] | None,
    extras: Any = None,
) -> Support:
    """``known`` has the classes that come first, and is ``None`` in regression."""
    batches, y = read_labelled(inputs, support, options)
    if known is None:
        classes, y = None, inputs.encode_targets(torch.as_tensor(y, dtype=torch.float64))
    else:
        classes, y = numbered_labels(label_names(y), known)
    raw = next(batches)
    x, ways = inputs.encode(raw), len(classes) if classes else None
    first = Task(x, y, x, y, ways=ways, key=0, extras={} if extras is None else extras)
    x = _joined(algorithm, inputs, first, map(inputs.encode, batches))
    require_equal_counts("The support set", count_of(x), len(y))
    task = placed_task(algorithm, replace(first, support_x=x, query_x=x))
    return Support(task, classes, map_tensors(lambda tensor: tensor[:4].clone(), raw))


def require_equal_counts(what: str, inputs: int, targets: int) -> None:
    if inputs != targets:
        raise InputError(f"{what} has {inputs} inputs and {targets} targets.")


def matched_to_classes(labels: list[str], classes: Sequence[str]) -> list[str]:
    """A label in another form, such as 1.0 for 1, is its trained class and not a new one."""
    given, renamed = set(labels), {}
    for label in sorted(given - set(classes)):
        alike = [name for name in classes if label_key(name) == label_key(label)]
        if len(alike) == 1 and alike[0] not in given:
            log.warning("The label %r is taken for the trained class %r.", label, alike[0])
            renamed[label] = alike[0]
    return [renamed.get(label, label) for label in labels]


def numbered_labels(labels: list[str], known: Sequence[str]) -> tuple[list[str], Tensor]:
    labels = matched_to_classes(labels, known)
    new = sorted(set(labels) - set(known))
    for label in new if known else ():
        log.warning("%r is a new class, beside the known %s.", label, listing(known))
    if not known:  # otherwise a label was joined to the trained class that it spells
        warn_of_look_alikes(new, "classes")
    if not labels:
        raise InputError("The support set is empty. Give examples of two or more classes.")
    if len(classes := [*known, *new]) < 2:
        raise InputError(
            f"The support set has only the class {listing(classes)}. Give two or more."
        )
    log.info("Support set: %s", listing((f"{c}: {n}" for c, n in Counter(labels).items()), 20))
    numbers = {name: number for number, name in enumerate(classes)}
    return classes, torch.tensor([numbers[label] for label in labels])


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
