"""Drawing tasks from examples that have any number of labels."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Self

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.targets.base import Label
from metalearn.tasks.episodes import Episode, EpisodeSampler, ExampleIndex, Protocol

_MOST_ATTEMPTS = 20
#: The splits of successive examples that have no label.
_IN_TURN = ("train", "val", "train", "test", "train")


class LabelIndex(ExampleIndex):
    """Examples by label. Whole labels are held out, and an example serves only one split.

    That is the split of its rarest label, which leaves rare labels the most examples.
    """

    def __init__(
        self,
        labels: Sequence[Label],
        numbers: Iterable[int],
        names: Iterable[str] = (),
        splits: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self._labels, self._splits, self.rows = labels, splits, torch.arange(len(labels))
        split_of = {name: split for split, own in (splits or {}).items() for name in own}
        counts, self._homes = Counter(chain(*labels)), dict[int, str | None]()
        self.positives = defaultdict[str, list[int]](list)
        for number in numbers:
            held = [(counts[name], name) for name in labels[number] if name in split_of]
            home = split_of[min(held)[1]] if held else _IN_TURN[number % len(_IN_TURN)]
            self._homes[number] = home if splits else None
            for name in labels[number]:
                if split_of.get(name, home) == home:
                    self.positives[name].append(number)
        self.sizes = {name: len(self.positives[name]) for name in sorted({*self.positives, *names})}

    @staticmethod
    def joined(labels: Sequence[Label], contents: Sequence[Hashable]) -> Sequence[Label]:
        names = defaultdict[Hashable, set[str]](set)
        for own, content in zip(labels, contents, strict=True):
            names[content].update(own)
        return [tuple(sorted(names[content])) for content in contents]

    def divided(self, splits: Mapping[str, Sequence[str]] | None) -> Self:
        return type(self)(self._labels, self._homes, self.sizes, splits)

    def keeping(self, numbers: Iterable[int]) -> Self:
        return type(self)(self._labels, numbers, self.sizes, self._splits)

    def members(self, names: Sequence[str], split: str) -> list[int]:
        return [number for number, home in self._homes.items() if home in (None, split)]

    def sampler(
        self, names: list[str], protocol: Protocol, split: str, most_ways: int | None
    ) -> EpisodeSampler:
        if most_ways:
            raise InputError("variable is for one class each. Turn it off.", argument="variable")
        return LabelSampler(self, names, protocol, split)


class LabelSampler(EpisodeSampler):
    """Episodes with at least ``shots`` and ``queries`` positive examples of each of their labels.

    The split's other examples fill the sets up to one size, so some have none of the labels.
    """

    def __init__(self, index: LabelIndex, names: list[str], protocol: Protocol, split: str) -> None:
        super().__init__(index.sizes, names, protocol, split)
        self._positives = [np.array(index.positives[name]) for name in index.sizes]
        self._pool = np.array(index.members(names, split))

    def draw_each(self, keys: Tensor) -> list[Episode]:
        return [self._episode(np.random.default_rng(key)) for key in keys.tolist()]

    def _episode(self, generator: np.random.Generator) -> Episode:
        classes = generator.choice(self.classes, self.ways, replace=False)
        positives, needs = [self._positives[c] for c in classes], (self.shots, self.queries)
        sizes = [(self.ways + 1) * need for need in needs]
        sets = covering_sets(positives, self._pool, needs, sizes, generator)
        y = (np.stack([np.isin(rows, own) for own in positives], 1) for rows in sets)
        return Episode(*map(torch.from_numpy, (classes, np.concatenate(sets), *y)))


def covering_sets(
    positives: Sequence[np.ndarray],
    pool: np.ndarray,
    needs: Sequence[int],
    sizes: Sequence[int],
    generator: np.random.Generator,
) -> list[np.ndarray]:
    """Disjoint sets of examples, each with its ``needs`` of every label's ``positives``.

    The pool, which includes the positives, fills each up to its size as far as it can. If labels
    overlap so that no draw gives every set its share, the nearest of several is taken.
    """

    def take(source: np.ndarray, count: int, sets: list[list[int]]) -> list[int]:
        taken = set(chain(*sets))
        drawn = generator.choice(source, min(len(source), len(taken) + count), replace=False)
        return [row for row in drawn.tolist() if row not in taken][:count]

    def attempt() -> tuple[int, list[list[int]]]:
        sets, shortfall = [list[int]() for _ in needs], 0
        for own in sorted(positives, key=len):
            for rows, need in zip(sets, needs, strict=True):
                lacking = max(min(need, len(own)) - int(np.isin(rows, own).sum()), 0)
                rows += (found := take(own, lacking, sets))
                shortfall += lacking - len(found)
        return shortfall, sets

    attempts = [attempt()]
    while attempts[-1][0] and len(attempts) < _MOST_ATTEMPTS:
        attempts.append(attempt())
    sets = min(attempts)[1]
    for rows, size in zip(sets, sizes, strict=True):
        rows += take(pool, max(min(size, size * len(pool) // sum(sizes)) - len(rows), 0), sets)
    return [generator.permutation(np.array(rows, np.int64)) for rows in sets]
