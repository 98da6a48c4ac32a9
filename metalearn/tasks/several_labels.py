"""Drawing tasks from examples that have any number of labels."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from metalearn.tasks.episodes import Episode, EpisodeSampler, ExampleIndex, Protocol

_MOST_ATTEMPTS = 20


def joined_labels(labels: Sequence[Sequence[str]], contents: Sequence[Hashable]) -> list[list[str]]:
    """Each example's labels, together with those of its copies."""
    names = defaultdict[Hashable, set[str]](set)
    for own, content in zip(labels, contents, strict=True):
        names[content].update(own)
    return [sorted(names[content]) for content in contents]


class LabelSampler(EpisodeSampler):
    """Episodes with at least ``shots`` and ``queries`` positive examples of each of their labels.

    The split's other examples fill the sets up to one size, so some have none of the labels.
    """

    def __init__(self, index: ExampleIndex, names: Sequence[str], protocol: Protocol, split: str):
        super().__init__(index, names, protocol, split)
        self._pool = np.array(index.serving(split))

    def draw_each(self, keys: Tensor) -> list[Episode]:
        return [self._episode(key, np.random.default_rng(key)) for key in keys.tolist()]

    def _episode(self, key: int, generator: np.random.Generator) -> Episode:
        classes = generator.choice(self.classes, self.ways, replace=False)
        positives, needs = [self.members[c] for c in classes], (self.shots, self.queries)
        sizes = [(self.ways + 1) * need for need in needs]
        sets = covering_sets(positives, self._pool, needs, sizes, generator)
        y = (np.stack([np.isin(rows, own) for own in positives], 1) for rows in sets)
        return Episode(key, *map(torch.from_numpy, (classes, np.concatenate(sets), *y)))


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
