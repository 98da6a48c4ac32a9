"""N-way K-shot episodes from examples that are grouped by class."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing, require_count
from metalearn.core.task import Task
from metalearn.core.trees import rows_of
from metalearn.core.wording import worded
from metalearn.tasks.source import uniform
from metalearn.tasks.splits import SPLITS, with_count

#: The most classes in one of Meta-Dataset's episodes.
MOST_WAYS = 50
MOST_EXAMPLES = 10**6
#: The splits of successive examples that have no label.
_IN_TURN = ("train", "val", "train", "test", "train")


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """The size of a task: shots and queries count for each class, or in all if there are none."""

    ways: int | None
    shots: int
    queries: int


def protocols(**counts: Any) -> dict[str, Protocol]:
    """A protocol for each split, from ``shots``, ``train_shots`` and their like."""
    for name, count in counts.items():
        if count is not None or not name.startswith("train_"):
            require_count(name, count, minimum=2 if name.endswith("ways") else 1)
        if count and count > MOST_EXAMPLES:
            raise InputError(f"{name} is above the limit of {MOST_EXAMPLES:,}.", argument=name)
    test: dict[str, Any] = {name: counts.get(name) for name in ("ways", "shots", "queries")}
    train = {name: counts.get(f"train_{name}") or count for name, count in test.items()}
    return {split: Protocol(**(train if split == "train" else test)) for split in SPLITS}


@dataclass(frozen=True)
class ExampleIndex:
    """The examples that a source uses, by class.

    Attributes:
        labels: For every example, its one class or its several labels.
        numbers: The examples in use.
        names: The classes, in the order that gives them their numbers.
        split_of: With several labels, the split of each. An example then serves only the split of
            its rarest label, which leaves rare labels the most examples.
    """

    labels: Sequence[Sequence[str]]
    numbers: Collection[int]
    names: Sequence[str]
    split_of: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def members(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {name: [] for name in self.names}
        for number, home in self._homes.items():
            for name in self.labels[number]:
                if self.split_of.get(name, home) == home:
                    found[name].append(number)
        return found

    def serving(self, split: str) -> list[int]:
        return [number for number, home in self._homes.items() if home in (None, split)]

    @cached_property
    def _homes(self) -> dict[int, str | None]:
        homes, counts = dict.fromkeys(self.numbers), Counter(chain(*self.labels))
        for number in homes if self.split_of else ():
            held = [(counts[name], name) for name in self.labels[number] if name in self.split_of]
            homes[number] = self.split_of[min(held)[1]] if held else _IN_TURN[number % 5]
        return homes


class Episode(NamedTuple):
    """A task's classes, the numbers of its support examples and then its queries, and their labels.

    Label *k* stands for ``classes[k]``. In a batch, each field is a tensor with a task axis.
    """

    key: Any
    classes: Tensor
    rows: Tensor
    support_y: Tensor
    query_y: Tensor

    def as_task(self, x: object) -> Task:
        """``x`` has the inputs of all the ``rows``."""
        key, classes, _, support_y, query_y = self
        shots = len(support_y)
        fields = rows_of(x, slice(shots)), support_y, rows_of(x, slice(shots, None)), query_y
        return Task(*fields, ways=len(classes), key=key, extras={"classes": classes})


class EpisodeSampler:
    """Draws episodes of one size from the classes with these ``names``, which make up a split."""

    def __init__(self, index: ExampleIndex, names: Sequence[str], protocol: Protocol, split: str):
        assert protocol.ways is not None
        self.ways, self.shots, self.queries = protocol.ways, protocol.shots, protocol.queries
        if len(names) < self.ways:
            command = worded(python="Predictor.from_backbone", command="'metalearn adapt'")
            fix = f"Add classes. With a pretrained model, {command} needs no training run."
            found = f"{len(names)} class{'es' * (len(names) > 1)} ({listing(names)})"
            raise InputError(
                f"The {split} split has {found if names else 'no classes'}, too few for "
                f"{self.ways} ways. {'Lower the ways, or add classes.' if self.ways > 2 else fix}"
            )
        needed, sizes = self.shots + self.queries, {n: len(index.members[n]) for n in names}
        if small := [(name, size) for name, size in sizes.items() if size < needed]:
            raise InputError(
                f"{self.shots} shots and {self.queries} queries need {needed} examples of each "
                f"class, but the {split} split has {listing(small, 3, with_count)}. Lower the "
                "shots or the queries."
            )
        numbers = {name: number for number, name in enumerate(index.names)}
        self.classes = np.array([numbers[name] for name in names])
        self.sizes = np.array(list(map(len, index.members.values())))
        self._examples = np.fromiter(chain(*index.members.values()), np.int64)
        self._starts = np.cumsum(self.sizes) - self.sizes
        #: The examples of each class, by its number.
        self.members = np.split(self._examples, self._starts[1:])

    def draw(self, keys: Tensor) -> Episode:
        """A batch of episodes."""
        classes, counts = self._draw_classes(keys), [self.shots, self.queries]
        places = _distinct(uniform(keys, 1, self.ways, sum(counts), 2), self.sizes[classes])
        rows = torch.from_numpy(self._examples[self._starts[classes][..., None] + places])
        rows = torch.cat([part.flatten(1) for part in rows.split(counts, 2)], 1)
        y = (torch.arange(self.ways).repeat_interleave(n).repeat(len(keys), 1) for n in counts)
        return Episode(keys, torch.from_numpy(classes), rows, *y)

    def draw_each(self, keys: Tensor) -> list[Episode]:
        return list(map(Episode, keys.tolist(), *self.draw(keys)[1:]))

    def _draw_classes(self, keys: Tensor) -> np.ndarray:
        return self.classes[_distinct(uniform(keys, 0, self.ways, 2), len(self.classes))]


class VariableSampler(EpisodeSampler):
    """Meta-Dataset's episodes (Triantafillou and others, 2020; arXiv:1903.03096).

    The protocol's ``ways`` are the most classes of a task. A class needs two examples.
    """

    def __init__(self, index: ExampleIndex, names: Sequence[str], protocol: Protocol, split: str):
        ways = max(min(protocol.ways or MOST_WAYS, len(names)), 2)
        super().__init__(index, names, Protocol(ways=ways, shots=1, queries=1), split)

    def draw_each(self, keys: Tensor) -> list[Episode]:
        return [self._episode(key, np.random.default_rng(key)) for key in keys.tolist()]

    def _episode(self, key: int, generator: np.random.Generator) -> Episode:
        ways = generator.integers(min(5, self.ways), self.ways + 1)
        classes = generator.choice(self.classes, ways, replace=False)
        sizes = self.sizes[classes]
        queries = min(10, (sizes // 2).min())
        left = sizes - queries
        support = min(500, np.floor(generator.random() * np.minimum(100, left) + 1).sum())
        shares = sizes * np.exp(generator.uniform(np.log(0.5), np.log(2), ways))
        spare = np.floor(shares / shares.sum() * max(support - ways, 0)).astype(np.int64)
        shots = np.minimum(spare + 1, left)
        wanted = zip(classes, shots + queries, strict=True)
        picks = [generator.choice(self.members[c], count, replace=False) for c, count in wanted]
        rows = np.concatenate([*(p[queries:] for p in picks), *(p[:queries] for p in picks)])
        labels = (np.repeat(np.arange(ways), counts) for counts in (shots, queries))
        return Episode(key, *map(torch.from_numpy, (classes, rows, *labels)))


def _distinct(numbers: np.ndarray, total: int | np.ndarray) -> np.ndarray:
    """Turn uniform numbers (..., k, 2) into k distinct integers below ``total``, in random order.

    This is Floyd's algorithm, whose cost does not grow with ``total``, and then a shuffle.
    """
    count = numbers.shape[-2]
    chosen = np.empty(numbers.shape[:-1], np.int64)
    for place in range(count):
        highest = total - count + place
        pick = (numbers[..., place, 0] * (highest + 1)).astype(np.int64)
        is_taken = (chosen[..., :place] == pick[..., None]).any(-1)
        chosen[..., place] = np.where(is_taken, highest, pick)
    return np.take_along_axis(chosen, numbers[..., 1].argsort(-1, kind="stable"), -1)
