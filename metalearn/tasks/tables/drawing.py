"""Drawing a support set and queries from the rows of one task."""

from dataclasses import dataclass

import numpy as np

from metalearn.tasks.episodes import Protocol


@dataclass(frozen=True, kw_only=True)
class Group:
    """One task of a table.

    Attributes:
        rows: Its rows, in their order.
        order, labels: Each row's value in the order column, and its class, if there are any.
    """

    number: int
    rows: np.ndarray
    order: np.ndarray | None
    labels: np.ndarray | None


@dataclass(frozen=True)
class Draw:
    """The rows of one episode. If ``classes`` is set, a label is its class's place in it."""

    support: np.ndarray
    query: np.ndarray
    classes: np.ndarray | None = None


class RowSampler:
    """Draws episodes from one task.

    Args:
        classes: The number of classes. With an order column, an episode has this many times the
            protocol's shots and queries.
    """

    def __init__(self, group: Group, protocol: Protocol, classes: int) -> None:
        self.group, self._protocol = group, protocol
        self._shots, self._queries = protocol.shots, protocol.queries
        if group.order is not None:
            self._shots, self._queries = classes * protocol.shots, classes * protocol.queries
            # Rows with the same order value all go to the support set, or all to the queries.
            cuts = np.flatnonzero(np.diff(group.order) > 0) + 1
            cuts = cuts[cuts >= self._shots]
            self._cuts = cuts[: max((cuts <= len(group.rows) - self._queries).sum(), 1)]
            self.is_usable = len(cuts) > 0
        elif group.labels is not None:
            self._members = {c: group.rows[group.labels == c] for c in np.unique(group.labels)}
            self._large = [c for c, rows in self._members.items() if len(rows) > self._shots]
            self.is_usable = len(self._large) >= (protocol.ways or 1)
        else:
            self.is_usable = len(group.rows) > self._shots

    def draw(self, generator: np.random.Generator) -> Draw:
        rows, shots = self.group.rows, self._shots
        if self.group.order is not None:
            cut = generator.choice(self._cuts)
            return Draw(rows[cut - shots : cut], rows[cut : cut + self._queries])
        classes, pools = None, [rows]
        if self._protocol.ways is not None:
            classes = generator.choice(self._large, self._protocol.ways, replace=False)
            pools = [self._members[label] for label in classes]
        elif self.group.labels is not None:
            pools = list(self._members.values())
        picks = [
            generator.choice(p, min(len(p), shots + self._queries), replace=False) for p in pools
        ]
        support = np.concatenate([pick[:shots] for pick in picks])
        return Draw(support, np.concatenate([pick[shots:] for pick in picks]), classes)
