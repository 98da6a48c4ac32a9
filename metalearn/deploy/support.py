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
from metalearn.core.targets import target_for_support
from metalearn.core.task import Task
from metalearn.core.trees import Batch, concatenated, count_of, map_tensors, rows_of
from metalearn.deploy.adapted import Adapted, Group
from metalearn.embedding.embedder import Embedder, embedder_for
from metalearn.embedding.store import FeatureStore
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import placed_task
from metalearn.nn.head import Head
from metalearn.nn.trunk import Embedded
from metalearn.nn.wrappers import unwrapped
from metalearn.tasks.input_format import ItemFormat, joined
from metalearn.tasks.tables.format import Rows, TableFormat
from metalearn.tasks.tables.reading import TableReader

#: How to read a user's table, such as its decimal mark.
Options: TypeAlias = Mapping[str, str | None]

INPUTS_AT_A_TIME = 64
#: Fitting a head takes several matrices with a score for each example and class.
_MOST_SCORES = 50_000_000


class Request(NamedTuple):
    """A user's support set, and how to read it and adapt to it. See ``Predictor.from_run``."""

    support: object
    options: Options
    steps: int | None = None
    extras: object = None
    calibrate: bool | None = None


class Labelled(NamedTuple):
    """A user's examples, whose inputs may still have to be read.

    Attributes:
        start: A predictor's content before adaptation, with the examples' target and groups.
        sample: The first few raw inputs.
        batches: All the raw inputs, in parts.
        y: The targets of all, as a task holds them.
        rows: The numbers of each group's examples.
    """

    start: Adapted
    sample: Batch
    batches: Iterator[Batch]
    y: Tensor
    rows: dict[Group, Tensor]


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
    sample = map_tensors(lambda tensor: tensor[:4].clone(), first := next(read))
    start = replace(start, target=target, groups=tuple(groups))
    return Labelled(start, sample, chain([first], read), y, groups)


def as_task(algorithm: Algorithm, examples: Labelled, extras: object = None) -> Task:
    """The examples are its support set and its queries. Frozen layers are applied here, once."""
    inputs, y, embedder = examples.start.inputs, examples.y, None
    parts, extras = map(inputs.encode, examples.batches), {} if extras is None else extras
    first_y = y[: count_of(x := next(parts))]
    first = Task(x, first_y, x, first_y, ways=examples.start.target.ways, key=0, extras=extras)
    if count_of(x) == len(first_y) and not extras:
        embedder = embedder_for(algorithm, first, inputs)
    x = joined(inputs, [x, *parts]) if embedder is None else _embedded(embedder, x, parts, len(y))
    require_equal_counts("The support set", count_of(x), len(y))
    return placed_task(algorithm, replace(first, support_x=x, support_y=y, query_x=x, query_y=y))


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
    return torch.cat([head.features(model_pass).cpu() for model_pass in passes])


def _head(algorithm: Algorithm) -> Head:
    """Unlike ``find_head``, this does not make the algorithm insist that the layer runs last."""
    return Head(unwrapped(algorithm.model), "A predictor")


def _groups_of(rows: Rows, lags: Sequence[int]) -> dict[Group, Tensor]:
    if not rows.is_usable.any():
        raise InputError(
            f"The first {max(lags, default=0)} rows of a group only supply lagged values, so no "
            "row is left to adapt to. Give more rows."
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
            scales[rows] = scale = form.series_scale(y[rows], raw[rows, form.lag_places])
            group = replace(group, scale=scale)
        scaled[group] = rows
    raw, start = form.in_scale(raw, scales)
    return raw, (y.reshape(-1, 1) - start) / scales[:, 1:], scaled


def _embedded(embedder: Embedder, first: Batch, others: Iterator[Batch], total: int) -> Embedded:
    store = FeatureStore(embedder)
    store.drop_if_stale(rows_of(first, slice(3)))
    with tqdm(desc="embedding", total=total, leave=False, disable=None, delay=1) as bar:
        return concatenated([store.embed(x, bar.update) for x in chain([first], others)])
