"""Scoring an algorithm on held-out tasks, after each inner step."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from metalearn.core.errors import InputError, first_line
from metalearn.core.scope import current_scope
from metalearn.core.task import Task, Tasks, task_tensors
from metalearn.core.trees import byte_size
from metalearn.embedding.source import EmbedOnce
from metalearn.evaluation.by_step import extras_of, metrics_by_step
from metalearn.evaluation.divergence import report_divergence
from metalearn.evaluation.estimates import GROUP, Evaluation, Scores, joined, summarised
from metalearn.execution.ranks import Report, shared_among_ranks
from metalearn.execution.results import Results
from metalearn.execution.runner import Runner
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import autocasting, evaluating, placed_tasks
from metalearn.tasks import TaskSource
from metalearn.tasks.source import InteractiveSource

#: Is told how many tasks have just been finished.
Advance: TypeAlias = Callable[[int], None]

_TASKS_AT_A_TIME, _BYTES_AT_A_TIME = 100, 2**28
_ENVIRONMENTS_AT_A_TIME = 40


@dataclass(eq=False)
class Evaluator:
    """Scores batches of tasks in eval mode, and keeps what it has traced for the next call.

    Args:
        score: From the algorithm in eval mode and one task to that task's scores.
    """

    algorithm: Algorithm
    score: Callable[[Algorithm, Task], Scores] = metrics_by_step
    expected_tasks: int = 1
    execution: str = "auto"
    chunk_size: int | None = None
    autocast: torch.dtype | None = None

    def __post_init__(self) -> None:
        self._view, self._embed_once = self.algorithm, EmbedOnce()
        calls = math.ceil(self.expected_tasks / _TASKS_AT_A_TIME)
        runner = partial(Runner, execution=self.execution, chunk_size=self.chunk_size, quiet=True)
        self.runner = runner(self._one_task, self.algorithm, expected_calls=calls)

    def scores(self, batches: Iterable[Tasks], advance: Advance = lambda tasks: None) -> Scores:
        parts = []
        self._embed_once.forget()
        with evaluating(self.algorithm) as view, autocasting(view, self.autocast):
            self.runner.module, self.runner.on_progress, self._view = view, advance, view
            for tasks in batches:
                tasks = tasks if self.autocast else self._embed_once(view, tasks)
                listed = self.runner(placed_tasks(view, tasks)).listed
                parts.append({name: rows.cpu().double() for name, rows in listed.items()})
        return joined(parts)

    def summary(
        self, scores: Scores, which_tasks: str, required: Collection[str] = ("loss",)
    ) -> Evaluation:
        """The means. A ``required`` metric that is not finite raises ``NotFiniteError``."""
        report_divergence(scores, which_tasks, required)
        return summarised(scores, transductive=self.algorithm.transductive)

    def _one_task(self, task: Task) -> Results:
        try:
            listed = self.score(self._view, task)
        except Exception as error:
            if not current_scope().driver.is_traced and self._fails_only_in_eval_mode(task):
                raise InputError(
                    f"The algorithm works in training mode, but fails in eval mode: "
                    f"{first_line(error)} If the model returns its losses only in training mode, "
                    "as detectors do, call model.train() at the start of the objective."
                ) from error
            raise
        if (group := extras_of(task).get("group")) is not None:
            listed[GROUP] = torch.as_tensor(group).clone()
        return Results(summed={}, listed=listed)

    def _fails_only_in_eval_mode(self, task: Task) -> bool:
        working = []
        for is_training in (True, False):
            with suppress(Exception), evaluating(self._view) as view, torch.enable_grad():
                own = dict[str, Tensor](view.model.train(is_training).named_parameters())
                view.score_queries(own, task, update=False)
                working.append(is_training)
        return working == [True]


class HeldOutTasks(NamedTuple):
    """The first tasks of a split. Every score of a run is computed through ``scores``."""

    source: TaskSource
    split: str
    wanted: int
    seed: int
    report: Report

    def scores(self, score: Callable[[Iterable[Tasks], Advance], Scores]) -> Scores:
        """Each rank scores its share of the tasks, and gets the scores of all."""

        def score_share(numbers: range, advance: Advance) -> Scores:
            return score(batches_of(self.source, self.split, numbers, self.seed), advance)

        count = self.source.count_tasks(self.split, self.wanted)
        return joined(list(filter(None, shared_among_ranks(score_share, count, self.report))))


def batches_of(source: TaskSource, split: str, numbers: range, seed: int) -> Iterator[Tasks]:
    at_a_time = _ENVIRONMENTS_AT_A_TIME
    if not isinstance(source, InteractiveSource):
        size = max(byte_size(task_tensors(source.task(split, 0, seed=seed))), 1)
        at_a_time = max(min(_TASKS_AT_A_TIME, _BYTES_AT_A_TIME // size), 1)
    for start in range(0, len(numbers), at_a_time):
        yield source.sample(split, numbers[start : start + at_a_time], seed=seed)
