"""Recognising examples and tasks by their content, so that a test has none that was trained on."""

import hashlib
import logging
from collections.abc import Hashable, Iterable, Set

import numpy as np
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.task import Task
from metalearn.core.trees import as_bytes, tensors_in
from metalearn.tasks.source import DataSource, TaskSource

log = logging.getLogger(__name__)

#: An input with fewer different values may repeat by chance.
_LEAST_VALUES = 8
#: A wider row is taken for a flattened image or signal.
_MOST_COLUMNS = 255
KEEP_COPIES = "If that is intended, give the tasks as ml.tasks.Fixed(..., keep_copies=True)"


def digest_of(tree: object) -> bytes:
    """Equal for tensors, or containers of them, that hold the same values."""
    digest = hashlib.sha256()
    for tensor in tensors_in(tree):
        digest.update(as_bytes(tensor).numpy().data)
    return digest.digest()


def identities_in(task: Task) -> tuple[set[bytes], set[bytes]]:
    """The digests of the support examples and of the whole task, and those of the queries."""
    whole = digest_of([task.support_x, task.support_y, task.query_x, task.query_y, task.extras])
    if _is_table(task.support_x, task.query_x):
        return {whole}, set()
    support = _examples(task, task.support_x, task.support_y)
    return support | {whole}, _examples(task, task.query_x, task.query_y)


def _is_table(support: object, query: object) -> bool:
    """Whether different rows share values in most columns, so that equal rows are ordinary."""
    if not (isinstance(support, Tensor) and isinstance(query, Tensor) and support.ndim == 2):
        return False
    if support.shape[1:] != query.shape[1:] or support.shape[1] > _MOST_COLUMNS:
        return False
    if support.shape[1] < _LEAST_VALUES:
        return True
    rows = np.unique(np.concatenate([_numbers(support), _numbers(query)]), axis=0)
    return bool((_count_values(rows.T) == len(rows)).sum() < _LEAST_VALUES)


def _examples(task: Task, x: object, y: object) -> set[bytes]:
    inputs = [tensor.detach().cpu().to_dense() for tensor in tensors_in(x)]
    # Labels are numbered anew in each task, but the same input with another value is no copy.
    has_values = isinstance(y, Tensor) and task.target.is_continuous
    parts = [*inputs, *tensors_in(y if has_values else None)]
    if len(lengths := {part.shape[:1] for part in parts}) != 1 or () in lengths:
        return set()  # such as a graph, which has no row for each example
    counts = sum(_count_values(_numbers(part)) for part in inputs)
    rows = np.flatnonzero(counts >= _LEAST_VALUES).tolist()
    return {digest_of([part[row] for part in parts]) for row in rows}


def _numbers(tensor: Tensor) -> np.ndarray:
    """A matrix with a row for each example."""
    return tensor.detach().cpu().to_dense().unsqueeze(-1).flatten(1).real.float().numpy()


def _count_values(rows: np.ndarray) -> np.ndarray:
    """How many different values each row has."""
    rows = np.sort(rows)
    return (rows[:, 1:] != rows[:, :-1]).sum(1) + 1


def identities_of(tasks: Iterable[Task]) -> set[Hashable]:
    return {each for task in tasks for part in identities_in(task) for each in part}


def without_copies(tasks: list[Task], trained: Set[Hashable], split: str) -> list[Task]:
    """The tasks that share nothing with training, and have no query in their own support set."""
    kept = [
        task
        for task, (support, query) in zip(tasks, map(identities_in, tasks), strict=True)
        if trained.isdisjoint(support | query) and support.isdisjoint(query)
    ]
    fault = "repeat a training task or example, or have a query in their own support set"
    if tasks and not kept:
        raise InputError(f"All {split} tasks {fault}. Draw them from other data. {KEEP_COPIES}.")
    if len(kept) < len(tasks):
        log.warning("Left out: %d %s tasks that %s.", len(tasks) - len(kept), split, fault)
    return kept


def without_trained(other: TaskSource, own: TaskSource, name: str) -> TaskSource:
    """Another test set, without the examples that the run's ``own`` source trains on."""
    if not (isinstance(other, DataSource) and isinstance(own, DataSource)):
        return other
    try:
        return other.without("test", own.identities("train"))
    except InputError as error:
        raise InputError(f"{name} cannot be a test of this run. {error}") from None
