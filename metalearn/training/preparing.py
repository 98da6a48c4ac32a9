"""What happens before a run's first step: fitting the data to the model, and a trial."""

from itertools import chain
from typing import NamedTuple

from metalearn.core.devices import random_state_kept
from metalearn.core.errors import InputError, first_line
from metalearn.core.task import Task
from metalearn.embedding.source import embedded
from metalearn.evaluation.estimates import Evaluation
from metalearn.evaluation.evaluate import evaluate
from metalearn.evaluation.gradient_check.checking import check_quickly
from metalearn.execution import ranks
from metalearn.learner.placement import placed_task
from metalearn.models.pretrained import take_preprocessing
from metalearn.tasks import TaskSource
from metalearn.training.settings import TrainerSettings

_MOST_TASKS_TO_CHECK = 16


class Trial(NamedTuple):
    """A run's sources of tasks, and what running the algorithm on one task of each has shown.

    Attributes:
        tasks: As the backbone expects them, and with cached features where that is possible.
        other_tests: The sources of ``test_on``.
        example: A validation task, on the algorithm's device.
        evaluation: The scores of that task.
    """

    tasks: TaskSource
    other_tests: dict[str, TaskSource]
    example: Task
    evaluation: Evaluation
    loss_names: list[str]


@random_state_kept()
def try_out(settings: TrainerSettings) -> Trial:
    """Let data, a model or a loss that is at fault fail before anything is written."""
    algorithm = settings.algorithm
    take_preprocessing(settings.tasks, algorithm.model)
    tasks = algorithm.bind_tasks(settings.tasks)
    if settings.embed and settings.pruner is None:  # pruning may change frozen weights
        tasks = embedded(tasks, algorithm)
    train = placed_task(algorithm, tasks.task("train", 0, seed=settings.seed))
    val = placed_task(algorithm, tasks.task("val", 0, seed=settings.eval_seed))
    names = list(algorithm.train().objective(train).losses)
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
    return Trial(tasks, others, val, evaluation, names)
