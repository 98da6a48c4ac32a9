"""What happens before a run's first step: fitting the data to the model, and a trial."""

import time
from itertools import chain
from typing import NamedTuple

from tqdm import tqdm

from metalearn.core.devices import random_state_kept
from metalearn.core.errors import InputError, first_line
from metalearn.core.task import Task
from metalearn.embedding.source import embedded
from metalearn.evaluation.estimates import Evaluation
from metalearn.evaluation.evaluator import evaluate
from metalearn.evaluation.gradient_check.checking import check_quickly
from metalearn.execution import ranks
from metalearn.learner.placement import placed_task
from metalearn.models.pretrained import take_preprocessing
from metalearn.tasks import TaskSource
from metalearn.training.settings import Settings

#: Quicker tasks gain so much from batching that their time in the loop predicts nothing.
_LEAST_SECONDS_A_TASK = 0.1
_LONG_RUN_SECONDS, _MOST_TASKS_TO_CHECK = 120, 16


class Trial(NamedTuple):
    """A run's sources of tasks, and what running the algorithm on one task of each has shown.

    Attributes:
        tasks: As the backbone expects them, and with cached features where that is possible.
        other_tests: The sources of ``test_on``.
        example: A validation task, on the algorithm's device.
        evaluation: The scores of that task.
        seconds: The time of one task's objective.
    """

    tasks: TaskSource
    other_tests: dict[str, TaskSource]
    example: Task
    evaluation: Evaluation
    loss_names: list[str]
    seconds: float


@random_state_kept()
def try_out(settings: Settings) -> Trial:
    """Let data, a model or a loss that is at fault fail before anything is written."""
    algorithm = settings.algorithm
    take_preprocessing(settings.tasks, algorithm.model)
    tasks = algorithm.bind_tasks(settings.tasks)
    if settings.embed and settings.pruner is None:  # pruning may change frozen weights
        tasks = embedded(tasks, algorithm)
    train = placed_task(algorithm, tasks.task("train", 0, seed=settings.seed))
    val = placed_task(algorithm, tasks.task("val", 0, seed=settings.eval_seed))
    for _ in range(2):  # a middling time is taken again, since it may be mostly torch's start-up
        started = time.perf_counter()
        names = list(algorithm.train().objective(train).losses)
        if not _LEAST_SECONDS_A_TASK <= (seconds := time.perf_counter() - started) <= 10:
            break
    evaluation = evaluate(algorithm, [val], execution="loop")
    if settings.steps and settings.check != "skip":
        more = (tasks.task("train", n, seed=settings.seed) for n in range(1, _MOST_TASKS_TO_CHECK))
        ranks.on_first_rank(lambda: check_quickly(algorithm, chain([train], more), settings.check))
    others = {}
    for name, source in settings.test_on.items():
        take_preprocessing(source, algorithm.model)
        others[name] = algorithm.bind_tasks(source)
        try:
            evaluate(algorithm, [others[name].task("test", 0)], execution="loop")
        except (RuntimeError, InputError) as error:
            raise InputError(
                f"The tasks of {name!r} in test_on do not fit the model ({first_line(error)}). "
                "Give their inputs the same form as in training."
            ) from error
    return Trial(tasks, others, val, evaluation, names, seconds)


def duration_notice(settings: Settings, step: int, seconds_a_task: float) -> str | None:
    """For a long run. A task's backward pass is taken to last as long as its objective."""
    steps = max(settings.steps - step, 0)
    trained = (steps + settings.steps * settings.final_fit) * settings.meta_batch
    scored = settings.val_tasks * (steps // settings.validate_every + 1)
    scored += settings.test_tasks * (3 if settings.compare else 1)
    training, scoring = (n * seconds_a_task / ranks.rank_count() for n in (2 * trained, scored))
    if seconds_a_task < _LEAST_SECONDS_A_TASK or training + scoring < _LONG_RUN_SECONDS:
        return None
    whole, *parts = map(tqdm.format_interval, (training + scoring, training, scoring))
    return (
        f"At the speed of its first task, this run takes about {whole}: {parts[0]} to train, "
        f"and {parts[1]} to validate and test."
    )
