"""What happens before a run's first step: fitting the data to the model, and a trial."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from tqdm import tqdm

from metalearn.core.devices import random_state_kept
from metalearn.core.errors import InputError, first_line
from metalearn.core.task import Task
from metalearn.core.trees import byte_size
from metalearn.embedding.source import embedded
from metalearn.evaluation.estimates import Evaluation
from metalearn.evaluation.evaluator import evaluate
from metalearn.evaluation.gradient_check.checking import check_quickly
from metalearn.execution import ranks
from metalearn.learner.placement import real_parameter
from metalearn.models.pretrained import take_preprocessing
from metalearn.storage.loading import keep_stored_settings
from metalearn.storage.run_folder import RunFolder
from metalearn.tasks import TaskSource
from metalearn.training.callbacks.progress import say
from metalearn.training.settings import Settings

log = logging.getLogger(__name__)

Result = TypeVar("Result")

#: Quicker tasks gain so much from batching that their time in the loop predicts nothing.
_LEAST_SECONDS_A_TASK = 0.1
_LONG_RUN_SECONDS = 120
_MOST_FROZEN_BYTES = 2**26


def prepared_tasks(settings: Settings, folder: RunFolder) -> TaskSource:
    """The tasks as the backbone expects them, and with cached features where that is possible."""
    algorithm = settings.algorithm
    keep_stored_settings(algorithm, folder)
    take_preprocessing(settings.tasks, algorithm.model)
    tasks = algorithm.bind_tasks(settings.tasks)
    if not settings.embed or settings.pruner is not None:  # pruning may change frozen weights
        return tasks
    return embedded(tasks, algorithm)


def other_test_sources(settings: Settings) -> dict[str, TaskSource]:
    """Those of ``test_on``. One that does not fit the model fails now, and not after training."""
    algorithm, sources = settings.algorithm, {}
    for name, tasks in settings.test_on.items():
        take_preprocessing(tasks, algorithm.model)
        sources[name] = algorithm.bind_tasks(tasks)
        try:
            with random_state_kept():
                evaluate(algorithm, [sources[name].task("test", 0)], execution="loop")
        except (RuntimeError, InputError) as error:
            raise InputError(
                f"The tasks of {name!r} in test_on do not fit the model ({first_line(error)}). "
                "Give their inputs the same form as in training."
            ) from error
    return sources


def try_out(settings: Settings, train: Task, val: Task) -> tuple[list[str], Evaluation, float]:
    """Let data that does not fit the model or the loss fail before anything is written.

    Returns the names of the losses, an evaluation of one task, and the seconds of one outer step.
    """
    algorithm = settings.algorithm
    with random_state_kept():
        names, seconds = _timed(lambda: list(algorithm.train().objective(train).losses))
        example = evaluate(algorithm, [val], execution="loop")
        frozen = byte_size([p for p in algorithm.parameters() if not p.requires_grad])
        if settings.check == "warn" and real_parameter(algorithm).is_mps:
            log.info("The meta-gradient is not checked, since this device has no float64.")
        elif settings.check == "warn" and frozen > _MOST_FROZEN_BYTES:
            log.info("Skipping the gradient check, since it would copy the frozen weights.")
        elif settings.steps and settings.check != "skip":
            must_pass = settings.check == "error"
            ranks.on_first_rank(lambda: check_quickly(algorithm, train, must_pass=must_pass))
    return names, example, seconds


def announce_duration(settings: Settings, step: int, seconds_a_task: float) -> None:
    """``seconds_a_task`` is for the objective alone, whose backward pass takes about as long."""
    steps = max(settings.steps - step, 0)
    trained = (steps + settings.steps * settings.final_fit) * settings.meta_batch
    scored = settings.val_tasks * (steps // settings.validate_every + 1)
    scored += settings.test_tasks * (4 if settings.compare else 1)
    training, scoring = (n * seconds_a_task / ranks.rank_count() for n in (2 * trained, scored))
    if seconds_a_task >= _LEAST_SECONDS_A_TASK and training + scoring >= _LONG_RUN_SECONDS:
        whole, *parts = map(tqdm.format_interval, (training + scoring, training, scoring))
        say(
            f"At the speed of its first task, this run takes about {whole}: {parts[0]} to train, "
            f"and {parts[1]} to validate and test."
        )


def _timed(function: Callable[[], Result]) -> tuple[Result, float]:
    """A middling time is taken again, since it may be mostly torch's start-up."""
    for _ in range(2):
        started = time.perf_counter()
        result = function()
        if not _LEAST_SECONDS_A_TASK <= (seconds := time.perf_counter() - started) <= 10:
            break
    return result, seconds
