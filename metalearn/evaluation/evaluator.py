"""Scoring an algorithm on held-out tasks, after each inner step."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

import torch
from torch.utils.data import DataLoader

from metalearn.core.errors import InputError, first_line, require_count
from metalearn.core.kernels import in_task
from metalearn.core.scope import current_scope
from metalearn.core.task import Task, Tasks, task_tensors
from metalearn.core.trees import byte_size
from metalearn.embedding.once import EmbedOnce
from metalearn.embedding.source import embedded
from metalearn.evaluation.by_step import metrics_by_step
from metalearn.evaluation.divergence import warn_of_divergence
from metalearn.evaluation.estimates import GROUP, Evaluation, Scores, summarised
from metalearn.execution.ranks import Report, shared_among_ranks
from metalearn.execution.results import Results
from metalearn.execution.runner import Runner
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import autocasting, evaluating, placed_tasks
from metalearn.models.pretrained import take_preprocessing
from metalearn.tasks import TaskSource
from metalearn.tasks.fixed import as_source
from metalearn.tasks.source import InteractiveSource

TASKS_AT_A_TIME, _BYTES_AT_A_TIME = 100, 2**28
_ENVIRONMENTS_AT_A_TIME = 40


def evaluate(
    algorithm: Algorithm,
    tasks: TaskSource | Tasks | DataLoader,
    *,
    count: int = 1000,
    split: str = "test",
    seed: int = 0,
    steps: int | None = None,
    execution: str = "auto",
    chunk_size: int | None = None,
) -> Evaluation:
    """Adapt to each task in eval mode and score its queries. No state changes.

    Args:
        algorithm: The algorithm to score.
        tasks: A batch or list of tasks, a ``DataLoader`` of them, or a source.
        count: The number of tasks to draw from a source.
        split: The source's ``"train"``, ``"val"`` or ``"test"``.
        seed: Another seed draws other tasks of that split.
        steps: Inner steps. Defaults to the algorithm's ``eval_steps``.
        execution: ``"loop"``, ``"batched"``, ``"compiled"`` or ``"auto"``. They give the same
            answer.
        chunk_size: The most tasks that run together. By default it follows from a task's size.

    Examples:
        >>> import torch
        >>> import metalearn as ml
        >>> maml = ml.MAML(ml.models.MLP(1, 1), loss=torch.nn.functional.mse_loss)
        >>> result = evaluate(maml, ml.tasks.Sinusoids(), count=4, steps=2)
        >>> len(result.loss.by_step), result.per_task["loss"].shape
        (3, torch.Size([4, 3]))
    """
    batches: Iterable[Tasks]
    if isinstance(tasks, DataLoader):
        tasks = as_source(tasks, split)
    if isinstance(tasks, TaskSource):
        require_count("count", count)
        take_preprocessing(tasks, algorithm.model)
        source = embedded(algorithm.bind_tasks(tasks, steps=steps), algorithm)
        batches = batches_of(source, split, range(tasks.count_tasks(split, count)), seed)
    else:
        batches, count = [tasks], 1
    evaluator = Evaluator(
        algorithm, steps=steps, execution=execution, chunk_size=chunk_size, expected_tasks=count
    )
    return evaluator.summary(evaluator.scores(batches), "evaluated")


class Evaluator:
    """``evaluate`` for repeated use: it keeps what it has traced."""

    def __init__(
        self,
        algorithm: Algorithm,
        *,
        steps: int | None,
        execution: str,
        chunk_size: int | None,
        expected_tasks: int,
        autocast: torch.dtype | None = None,
    ) -> None:
        if steps is not None:
            require_count("steps", steps, minimum=0)
        self._algorithm, self._steps, self._autocast = algorithm, steps, autocast
        self._view = algorithm
        self._embed_once = EmbedOnce()
        self.runner = Runner(
            self._one_task,
            algorithm,
            execution=execution,
            chunk_size=chunk_size,
            expected_calls=math.ceil(expected_tasks / TASKS_AT_A_TIME),
            quiet=True,
        )

    def scores(self, batches: Iterable[Tasks]) -> Scores:
        parts = []
        self._embed_once.forget()
        with evaluating(self._algorithm) as view, autocasting(view, self._autocast):
            self.runner.module = self._view = view
            for tasks in batches:
                tasks = tasks if self._autocast else self._embed_once(view, tasks)
                listed = self.runner(placed_tasks(self._algorithm, tasks)).listed
                parts.append({name: rows.cpu().double() for name, rows in listed.items()})
        return _joined(parts)

    def scores_over_ranks(
        self, source: TaskSource, split: str, count: int, seed: int, report: Report
    ) -> Scores:
        """Each rank scores its share of the tasks, and gets the scores of all."""

        def score_share(numbers: range, advance: Callable[[int], None]) -> Scores:
            self.runner.on_progress = advance
            return self.scores(batches_of(source, split, numbers, seed))

        count = source.count_tasks(split, count)
        return _joined([share for share in shared_among_ranks(score_share, count, report) if share])

    def summary(self, scores: Scores, which_tasks: str) -> Evaluation:
        warn_of_divergence(scores["loss"], which_tasks)
        return summarised(scores, transductive=self._algorithm.transductive)

    def _one_task(self, task: Task) -> Results:
        try:
            listed = metrics_by_step(self._view, task, self._steps)
        except Exception as error:
            if not current_scope().driver.is_traced and self._works_in_training_mode(task):
                raise InputError(
                    f"The algorithm works in training mode, but fails in eval mode: "
                    f"{first_line(error)} If the model returns its losses only in training mode, "
                    "as detectors do, call model.train() at the start of the objective."
                ) from error
            raise
        if isinstance(task.extras, Mapping) and "group" in task.extras:
            listed[GROUP] = torch.as_tensor(task.extras["group"]).clone()
        return Results(summed={}, listed=listed)

    def _works_in_training_mode(self, task: Task) -> bool:
        """Whether the model's mode alone makes one pass fail."""
        outcomes = []
        for is_training in (True, False):
            with (
                suppress(Exception),
                evaluating(self._view) as algorithm,
                torch.enable_grad(),
                in_task(task),
            ):
                algorithm.model.train(is_training)
                own = dict(algorithm.model.named_parameters())
                algorithm.score(own, task.support_x, task.support_y)
                outcomes.append(is_training)
        return outcomes == [True]


def _joined(parts: list[Scores]) -> Scores:
    """A metric that only some tasks report is left out."""
    names = [name for name in parts[0] if all(name in part for part in parts)] if parts else []
    return {name: torch.cat([part[name] for part in parts]) for name in names}


def batches_of(source: TaskSource, split: str, numbers: range, seed: int) -> Iterator[Tasks]:
    at_a_time = _ENVIRONMENTS_AT_A_TIME
    if not isinstance(source, InteractiveSource):
        size = max(byte_size(task_tensors(source.task(split, 0, seed=seed))), 1)
        at_a_time = max(min(TASKS_AT_A_TIME, _BYTES_AT_A_TIME // size), 1)
    for start in range(0, len(numbers), at_a_time):
        yield source.sample(split, numbers[start : start + at_a_time], seed=seed)
