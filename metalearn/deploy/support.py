"""From a user's labelled examples to tasks, and from those to the features that a head takes."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from metalearn.core.errors import InputError
from metalearn.core.targets import Target, target_for_support
from metalearn.core.task import Task
from metalearn.core.trees import Batch, Weights, concatenated, count_of, map_tensors, rows_of
from metalearn.deploy.adapted import Adapted, Group
from metalearn.embedding.embedder import embedder_for
from metalearn.embedding.store import FeatureStore
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import placed_task
from metalearn.nn.head import Head
from metalearn.nn.trunk import Embedded
from metalearn.nn.wrappers import unwrapped
from metalearn.tasks import InputFormat
from metalearn.tasks.input_format import ItemFormat, joined
from metalearn.tasks.tables.format import Rows, TableFormat
from metalearn.tasks.tables.reading import TableReader

#: How to read a user's table, such as its decimal mark.
Options: TypeAlias = Mapping[str, str | None]

INPUTS_AT_A_TIME = 64
#: Fitting a head takes several matrices with a score for each example and class.
_MOST_SCORES = 50_000_000


class Labelled(NamedTuple):
    """Batches of raw inputs that are still to be read, and the targets of all, as in a task."""

    batches: Iterator[Batch]
    y: Tensor
    target: Target
    groups: dict[Group, Tensor]


class Support(NamedTuple):
    """A support set that has been read.

    Attributes:
        task: All its examples, which are also the queries.
        groups: Each group, not yet adapted, and the numbers of its examples.
        target: What the examples ask for, with the names of their classes.
        sample: A few of the raw inputs.
    """

    task: Task
    groups: dict[Group, Tensor]
    target: Target
    sample: Batch


def read_labelled(
    adapted: Adapted, labelled: object, options: Options
) -> tuple[Rows | Iterator[Batch], Collection[object]]:
    """A table's rows or else batches of raw inputs, and all the labels or targets."""
    if isinstance(inputs := adapted.inputs, ItemFormat | TableReader):
        options = {**adapted.target.reading_options(), **options}
    if isinstance(inputs, TableFormat) and not isinstance(labelled, tuple):
        rows = inputs.read_rows(labelled, options, is_labelled=True)
        return rows, rows.y
    if isinstance(inputs, ItemFormat) and (listed := inputs.list_labelled(labelled, **options)):
        batches, y = inputs.read_batches(listed[0]), listed[1]
    else:
        raw, y = inputs.read_support(labelled, **options)
        batches = iter([raw])
    return batches, y if isinstance(y, Collection) else list(y)


def read_examples(start: Adapted, support: object, options: Options) -> Labelled:
    """The classes that ``start`` knows come first."""
    inputs = start.inputs
    read, given = read_labelled(start, support, options)
    if isinstance(read, Rows):
        groups = _groups_of(read, inputs.lags if isinstance(inputs, TableFormat) else ())
        given, read = read.y[read.is_usable], iter([read.raw[read.is_usable]])
    else:
        groups = {Group(): torch.arange(len(given))}
    if isinstance(inputs, TableFormat) and inputs.unit:
        raw, given, groups = _in_own_scales(inputs, torch.as_tensor(next(read)), given, groups)
        read = iter([raw])
    known = start.target.names or inputs.classes
    target = target_for_support(start.target, given, options.get("label_separator"))
    target, y = target.read_support(given, known, inputs.encode_targets)
    if (count := max(map(len, groups.values()))) * (target.ways or 0) > _MOST_SCORES:
        raise InputError(
            f"The support set has {target.ways:,} classes for {count:,} examples, and the product "
            f"of the two may be at most {_MOST_SCORES:,}. Check that the labels are classes and "
            "not ids, or give fewer examples."
        )
    return Labelled(read, y, target, groups)


def as_support(
    algorithm: Algorithm, inputs: InputFormat, examples: Labelled, extras: object = None
) -> Support:
    """The examples as one task. Frozen layers are applied here, once."""
    read, y, target, groups = examples
    x = inputs.encode(raw := next(read))
    first = Task(x, y, x, y, ways=target.ways, key=0, extras={} if extras is None else extras)
    x = _embedded(algorithm, inputs, first, map(inputs.encode, read))
    require_equal_counts("The support set", count_of(x), len(y))
    task = placed_task(algorithm, replace(first, support_x=x, query_x=x))
    return Support(task, groups, target, map_tensors(lambda tensor: tensor[:4].clone(), raw))


def require_equal_counts(what: str, inputs: int, targets: int) -> None:
    if inputs != targets:
        raise InputError(f"{what} has {inputs} inputs and {targets} targets.")


def part_of(task: Task, rows: Tensor | slice) -> Task:
    x, y = rows_of((task.support_x, task.support_y), rows)
    return replace(task, support_x=x, support_y=y, query_x=x, query_y=y)


def head_path(algorithm: Algorithm) -> str:
    layer = _head(algorithm).layer
    return next(path for path, part in algorithm.model.named_modules() if part is layer)


@torch.no_grad()
def head_inputs(algorithm: Algorithm, weights: Mapping[str, Tensor], x: Batch) -> Tensor:
    """The features that the model's head gets, with a row for each example."""
    head, batches = _head(algorithm), torch.arange(count_of(x)).split(INPUTS_AT_A_TIME)
    passes = (partial(algorithm.predict, rows_of(x, rows), weights) for rows in batches)
    features = torch.cat([head.features(model_pass).cpu() for model_pass in passes])
    if len(features) != count_of(x) or not features.isfinite().all():
        raise InputError(
            "The model's head does not get one finite row for each example. Look for extreme "
            "values in the support set."
        )
    return features


class FrozenFeatures(Algorithm):
    """Adapts only the head, so that the embedder takes the frozen layers before it as the trunk."""

    def adapt(
        self, x: Batch, y: Batch, *, steps: int | None = None, ways: int | None = None
    ) -> Weights:
        return dict(self.model.named_parameters()) | self.find_head().zeros(ways or 1)


def _head(algorithm: Algorithm) -> Head:
    """Unlike ``find_head``, this does not make the algorithm insist that the layer runs last."""
    return Head(unwrapped(algorithm.model), "A predictor")


def _groups_of(rows: Rows, lags: Sequence[int]) -> dict[Group, Tensor]:
    if not rows.is_usable.any():
        raise InputError(
            f"The first {max(lags, default=0)} rows of a task only supply lagged values, so no row "
            "is left to adapt to. Give more rows."
        )
    groups, numbers = {}, rows.is_usable.cumsum() - 1
    for name, own in rows.groups.items():
        history = torch.tensor(np.stack([rows.times[own], rows.y[own, 0]], 1)) if lags else None
        groups[Group(name, history=history)] = torch.tensor(numbers[own[rows.is_usable[own]]])
    return groups


def _in_own_scales(
    form: TableFormat, raw: Tensor, given: object, groups: dict[Group, Tensor]
) -> tuple[Tensor, Tensor, dict[Group, Tensor]]:
    """The lags and the targets in each series' own scale, and the groups with those scales."""
    y, scaled = torch.as_tensor(given, dtype=torch.float64), dict[Group, Tensor]()
    require_equal_counts("The support set", len(raw), len(y))
    scales = torch.tensor([0.0, 1.0]).double().repeat(len(y), 1)
    for group, rows in groups.items():
        if len(rows):
            scales[rows] = scale = form.series_scale(raw[rows], y[rows])
            group = replace(group, scale=scale)
        scaled[group] = rows
    raw, y = form.in_scale(raw, scales), (y.reshape(-1, 1) - scales[:, :1]) / scales[:, 1:]
    return raw, y - form.latest_lag(raw), scaled


def _embedded(
    algorithm: Algorithm, inputs: InputFormat, first: Task, others: Iterator[Batch]
) -> Batch | Embedded:
    """All the inputs. If the model has a frozen trunk, they go through it one batch at a time."""
    parts, total = chain([first.support_x], others), len(first.support_y)
    y = first.support_y[: count_of(first.support_x)]
    embedder = None
    if len(y) == count_of(first.support_x) and not first.extras:
        embedder = embedder_for(algorithm, replace(first, support_y=y, query_y=y), inputs)
    if embedder is None:
        return joined(inputs, list(parts))
    store = FeatureStore(embedder)
    store.drop_if_stale(map_tensors(lambda tensor: tensor[:3], first.support_x))
    with tqdm(
        None, "embedding", total, leave=False, disable=None, unit=" examples", delay=1
    ) as bar:
        return concatenated([store.embed(x, bar.update) for x in parts])
