"""Scoring an algorithm on held-out tasks, after each inner step."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import require_count
from metalearn.core.task import Task, Tasks, map_task, task_tensors
from metalearn.core.weights import Weights
from metalearn.evaluation.divergence import warn_of_divergence
from metalearn.evaluation.estimates import Evaluation, Scores, summarised
from metalearn.execution.graph.tracing import Results
from metalearn.execution.ranks import from_every_rank, own_share
from metalearn.execution.runner import Runner
from metalearn.inner.context import requesting, usable_by_autograd, watching_steps
from metalearn.learner.algorithm import Algorithm, inside, with_statistics
from metalearn.nn.trunk import Trunk
from metalearn.tasks import TaskSource

_TASKS_AT_A_TIME, _BYTES_AT_A_TIME = 100, 2**28


def evaluate(
    algorithm: Algorithm,
    tasks: TaskSource | Tasks,
    *,
    count: int = 1000,
    split: str = "test",
    seed: int = 0,
    steps: int | None = None,
    execution: str = "auto",
) -> Evaluation:
    """Adapt to each task in eval mode and score its queries. No state changes.

    Args:
        tasks: A batch or list of tasks, or a source to draw ``count`` from, by ``split`` and
            ``seed``.
        steps: Inner steps. Defaults to the algorithm's ``eval_steps``.
    """
    if isinstance(tasks, TaskSource):
        require_count("count", count)
        evaluator = Evaluator(algorithm, steps=steps, execution=execution, expected_tasks=count)
        return evaluator(batches_of(tasks, split, range(count), seed))
    return Evaluator(algorithm, steps=steps, execution=execution, expected_tasks=1)([tasks])


def batches_of(source: TaskSource, split: str, numbers: range, seed: int) -> Iterator[Tasks]:
    example = source.task(split, 0, seed=seed)
    size = sum(tensor.nbytes for tensor in task_tensors(example))
    at_a_time = max(min(_TASKS_AT_A_TIME, _BYTES_AT_A_TIME // size), 1)
    for start in range(0, len(numbers), at_a_time):
        yield source.sample(split, numbers[start : start + at_a_time], seed=seed)


def placed_task(algorithm: Algorithm, task: Task) -> Task:
    """The task on the algorithm's device and in its precision."""
    like = next(algorithm.parameters())
    return map_task(usable_by_autograd, task.to(like.device, like.dtype))


def placed_for(algorithm: Algorithm, tasks: Tasks) -> Tasks:
    if isinstance(tasks, Task):
        return placed_task(algorithm, tasks)
    return [placed_task(algorithm, task) for task in tasks]


def autocasting(algorithm: Algorithm, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    device = next(algorithm.parameters()).device
    return nullcontext() if dtype is None else torch.autocast(device.type, dtype)


@contextmanager
def evaluating(algorithm: Algorithm) -> Iterator[None]:
    """Eval mode without a graph; each module's own mode returns afterwards."""
    modes = [(module, module.training) for module in algorithm.modules()]
    algorithm.eval()
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode


class Evaluator:
    """``evaluate`` for repeated use: it keeps what it has traced."""

    def __init__(
        self,
        algorithm: Algorithm,
        *,
        steps: int | None,
        execution: str,
        expected_tasks: int,
        autocast: torch.dtype | None = None,
    ) -> None:
        if steps is not None:
            require_count("steps", steps, minimum=0)
        self._algorithm, self._steps = algorithm, steps
        self._precision = partial(autocasting, algorithm, autocast)
        self.runner = Runner(
            self._one_task,
            algorithm,
            execution=execution,
            chunk_size=None,
            expected_calls=math.ceil(expected_tasks / _TASKS_AT_A_TIME),
            quiet=True,
        )

    def __call__(self, batches: Iterable[Tasks]) -> Evaluation:
        scores = self._scores(batches)
        warn_of_divergence(scores, "evaluated")
        return summarised(scores, transductive=self._algorithm.transductive)

    def _scores(self, batches: Iterable[Tasks]) -> Scores:
        rows: dict[str, list[Tensor]] = defaultdict(list)
        with evaluating(self._algorithm), self._precision():
            for tasks in batches:
                for name, values in self.runner(placed_for(self._algorithm, tasks)).listed.items():
                    rows[name].append(values.cpu().double())
        return {name: torch.cat(parts) for name, parts in rows.items()}

    def scores_over_ranks(self, source: TaskSource, split: str, count: int, seed: int) -> Scores:
        own = self._scores(batches_of(source, split, own_share(range(count)), seed))
        shares = [share for share in from_every_rank(own) if share]
        scores = {name: torch.cat([share[name] for share in shares]) for name in shares[0]}
        warn_of_divergence(scores, "validation" if split == "val" else split)
        return scores

    def _one_task(self, task: Task) -> Results:
        with inside(task):
            scores = _scores_by_step(self._algorithm, task, self._steps)
        listed = {name: torch.stack([score[name] for score in scores]) for name in scores[-1]}
        if isinstance(task.extras, Mapping) and "group" in task.extras:
            listed["group"] = torch.as_tensor(task.extras["group"]).clone()
        return Results(summed={}, listed=listed)


def _scores_by_step(algorithm: Algorithm, task: Task, steps: int | None) -> list[dict[str, Tensor]]:
    own, trunk = dict(algorithm.model.named_parameters()), Trunk(algorithm.model, ())

    def adapted(count: int | None) -> Weights:
        return algorithm.adapt(task.support_x, task.support_y, steps=count, ways=task.ways)

    def score(weights: Weights, *, is_first: bool = False) -> dict[str, Tensor]:
        # With autograd on, since an objective may differentiate the model by its input.
        with torch.enable_grad(), trunk.around(weights, is_first=is_first):
            return algorithm.score(weights, task.query_x, task.query_y).metrics

    def score_on_the_way(weights: Weights) -> None:
        nonlocal trunk
        if weights.keys() >= own.keys():
            if not scores and algorithm._loss is not None:
                trunk = Trunk(algorithm.model, [name for name in own if weights[name] is own[name]])
            complete = with_statistics(algorithm, weights, task.support_x, task.support_y)
            scores.append(score(complete, is_first=not scores))

    if steps is None and (algorithm.steps, algorithm.eval_steps) != (None, None):
        steps = algorithm.default_steps()
    scores: list[dict[str, Tensor]] = []
    with watching_steps(score_on_the_way), requesting(copy_unchanged=False):
        final = adapted(steps)
    if not scores or (steps is not None and len(scores) != steps):
        # The algorithm does not unroll the model's weights, so ask it for each count in turn.
        scores = [score(adapted(count)) for count in range(1 if steps is None else steps)]
    return [*scores, score(final)]
