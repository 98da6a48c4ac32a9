"""Drawing a support set and queries from the rows of one group."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from metalearn.tasks.episodes import Protocol
from metalearn.tasks.several_labels import covering_sets
from metalearn.tasks.tables.preparing import PreparedTable


class Draw(NamedTuple):
    """The rows of one episode. If ``classes`` is set, a label is its class's place in it."""

    support: np.ndarray
    query: np.ndarray
    classes: np.ndarray | None = None


@dataclass(eq=False)
class RowSampler:
    """Draws episodes from some rows of one group.

    The protocol's shots and queries count for each class, so an episode that ignores the classes
    has as many rows as one that follows them.

    Args:
        may_be_short: A group with too few rows gives fewer shots, and is still usable.
        first_query: With an order, the place of the first row that may be a query.
    """

    data: PreparedTable
    name: str
    rows: np.ndarray
    protocol: Protocol
    sampling: str
    may_be_short: bool
    first_query: int = 0

    def __post_init__(self) -> None:
        data, rows, protocol = self.data, self.rows, self.protocol
        self._is_by_class = data.has_classes and not data.is_ordered
        self._is_by_class &= self.sampling.endswith("balanced") or protocol.ways is not None
        self._bounds: np.ndarray | None = None
        classes = len(data.form.classes) or 1
        times = 1 if self._is_by_class else classes
        self._shots, self._queries = times * protocol.shots, times * protocol.queries
        if data.is_ordered:
            # Rows with the same order value all go to the support set, or all to the queries.
            cuts = np.flatnonzero(np.diff(data.times[rows]) > 0) + 1
            if self.may_be_short and len(cuts):
                self._shots = min(self._shots, cuts[-1])
            cuts = cuts[cuts >= max(self._shots, self.first_query)]
            self._cuts = cuts[: max((cuts <= len(rows) - self._queries).sum(), 1)]
            self.is_usable = len(cuts) > 0
        elif self._is_by_class:
            labels = data.y.numpy()[rows]
            self._members = {c: rows[labels == c] for c in np.unique(labels)}
            if self.may_be_short and protocol.ways is None:
                largest = max(map(len, self._members.values()), default=0)
                self._shots = max(min(self._shots, largest - 1), 1)
            self._large = [c for c, own in self._members.items() if len(own) > self._shots]
            self.is_usable = len(self._large) >= (protocol.ways or 1)
            if self.sampling == "balanced" and protocol.ways is None and self.is_usable:
                # So many queries, in the group's own shares, leave each class its support rows.
                sizes = np.array(list(map(len, self._members.values())))
                spare = sizes - np.where(sizes > self._shots, self._shots, sizes // 2)
                most = max((spare * sizes.sum() // sizes).min(), 1)
                self._bounds = min(classes * self._queries, most) * sizes.cumsum() / sizes.sum()
        else:
            if self.may_be_short and len(rows) <= self._shots:
                self._shots = max(len(rows) // 2, 1)
            self.is_usable = len(rows) > self._shots

    def draw(self, generator: np.random.Generator) -> Draw:
        rows, shots = self.rows, self._shots
        if self.data.is_ordered:
            cut = generator.choice(self._cuts)
            return Draw(rows[cut - shots : cut], rows[cut : cut + self._queries])
        if self.sampling == "stratified" and self.data.has_classes:
            # Evenly spaced rows of a list that is shuffled within each class.
            rows = rows[np.lexsort((generator.random(len(rows)), self.data.y.numpy()[rows]))]
            places = ((np.arange(shots) + generator.random()) * len(rows) / shots).astype(int)
            others = generator.permutation(np.delete(rows, places))
            return Draw(rows[places], others[: self._queries])
        classes, pools = None, [rows]
        if self.protocol.ways is not None:
            classes = generator.choice(self._large, self.protocol.ways, replace=False)
            pools = [self._members[label] for label in classes]
        elif self._is_by_class:
            pools = list(self._members.values())
        counts = [np.clip(len(pool) - shots, 0, self._queries) for pool in pools]
        if self._bounds is not None:  # each class's share of the queries is rounded at random
            counts = list(np.diff((self._bounds + generator.random()).astype(int), prepend=0))
        support, query = [], []
        for pool, count in zip(pools, counts, strict=True):
            pick = generator.choice(pool, min(len(pool), shots + count), replace=False)
            support.append(pick[: len(pick) - count])
            query.append(pick[len(pick) - count :])
        return Draw(np.concatenate(support), np.concatenate(query), classes)


class LabelRowSampler(RowSampler):
    """Draws episodes from a group whose rows have several labels, and no order.

    A support set has ``shots`` positive rows of each label, as far as the group has them.
    """

    def __post_init__(self) -> None:
        self._positives = [self.rows[column] for column in self.data.y.numpy()[self.rows].T]
        self._large = [c for c, own in enumerate(self._positives) if len(own) > self.protocol.shots]
        self.is_usable = len(self._large) >= (self.protocol.ways or 1)

    def draw(self, generator: np.random.Generator) -> Draw:
        rows, positives, classes, ways = self.rows, self._positives, None, self.protocol.ways
        needs = self.protocol.shots, self.protocol.queries
        sizes = [(ways or len(positives)) * need for need in needs]
        if ways is not None:
            classes = generator.choice(self._large, ways, replace=False)
            positives = [positives[label] for label in classes]
        if ways is not None or self.sampling == "fully_balanced":
            support, query = covering_sets(positives, rows, needs, sizes, generator)
            return Draw(support, query, classes)
        # The queries are drawn first, so that they have the group's own shares.
        query = generator.choice(rows, min(sizes[1], len(rows) // 2), replace=False)
        *positives, rest = (np.setdiff1d(own, query) for own in (*positives, rows))
        return Draw(covering_sets(positives, rest, needs[:1], sizes[:1], generator)[0], query)
