"""Drawing held-out tasks in batches, and sharing them among ranks with reports of progress."""

from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

from metalearn.core.task import Tasks, task_tensors
from metalearn.core.trees import byte_size
from metalearn.execution.ranks import from_every_rank, own_share
from metalearn.tasks import TaskSource
from metalearn.tasks.source import InteractiveSource

Value = TypeVar("Value")
#: ``report(done, total)`` hears of finished tasks. It may raise ``Interrupted`` to end the work.
Report: TypeAlias = Callable[[int, int], None]

TASKS_AT_A_TIME, _BYTES_AT_A_TIME = 100, 2**28
_ENVIRONMENTS_AT_A_TIME = 40


class Interrupted(KeyboardInterrupt):
    """Some rank was told to stop while tasks were being scored."""


def batches_of(source: TaskSource, split: str, numbers: range, seed: int) -> Iterator[Tasks]:
    at_a_time = _ENVIRONMENTS_AT_A_TIME
    if not isinstance(source, InteractiveSource):
        size = max(byte_size(task_tensors(source.task(split, 0, seed=seed))), 1)
        at_a_time = max(min(TASKS_AT_A_TIME, _BYTES_AT_A_TIME // size), 1)
    for start in range(0, len(numbers), at_a_time):
        yield source.sample(split, numbers[start : start + at_a_time], seed=seed)


def shared_among_ranks(
    work: Callable[[range, Callable[[int], None]], Value], count: int, report: Report
) -> list[Value]:
    """Call ``work(numbers, advance)`` with this rank's share, and return every rank's result.

    If one rank is interrupted, they all raise ``Interrupted``.
    """
    numbers, done = own_share(range(count)), 0

    def advance(tasks: int) -> None:
        nonlocal done
        done = min(done + tasks, len(numbers))
        report(done * count // len(numbers) if numbers else count, count)

    try:
        advance(0)
        own = [work(numbers, advance)]
    except Interrupted:
        own = []
    shares = from_every_rank(own)
    if not all(shares):
        raise Interrupted
    return [share for (share,) in shares]
