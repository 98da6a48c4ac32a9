"""What happens before a run's first step: fitting the data to the model, and a trial."""

from itertools import chain

from metalearn.core.devices import random_state_kept
from metalearn.core.errors import InputError, first_line
from metalearn.embedding.source import embedded
from metalearn.evaluation.evaluate import evaluate
from metalearn.evaluation.gradient_check.checking import check_quickly
from metalearn.execution.ranks import on_first_rank
from metalearn.learner.placement import placed_task
from metalearn.models.pretrained import take_preprocessing
from metalearn.training.settings import TrainerSettings

_MOST_TASKS_TO_CHECK = 16


class Trial:
    """Runs one task of each source, so that faulty data or code fails before anything is written.

    Attributes:
        tasks: As the backbone expects them, and with cached features where that is possible.
        other_tests: The sources of ``test_on``.
        example: A validation task, on the algorithm's device.
        evaluation: The scores of that task.
    """

    @random_state_kept()
    def __init__(self, settings: TrainerSettings) -> None:
        algorithm, seed = settings.algorithm, settings.seed
        for source in (settings.tasks, *settings.test_on.values()):
            take_preprocessing(source, algorithm.model)
        self.tasks = algorithm.bind_tasks(settings.tasks)
        if settings.embed and settings.pruner is None:  # pruning may change frozen weights
            self.tasks = embedded(self.tasks, algorithm)
        first = placed_task(algorithm, self.tasks.task("train", 0, seed=seed))
        self.example = placed_task(algorithm, self.tasks.task("val", 0, seed=settings.eval_seed))
        self.loss_names = list(algorithm.train().objective(first).losses)
        self.evaluation = evaluate(algorithm, [self.example], execution="loop")
        if settings.steps and settings.check != "skip":
            more = (self.tasks.task("train", n, seed=seed) for n in range(1, _MOST_TASKS_TO_CHECK))
            on_first_rank(lambda: check_quickly(algorithm, chain([first], more), settings.check))
        self.other_tests = {name: algorithm.bind_tasks(s) for name, s in settings.test_on.items()}
        for name, source in self.other_tests.items():
            try:
                evaluate(algorithm, [source.task("test", 0)], execution="loop")
            except (RuntimeError, InputError) as error:
                raise InputError(
                    f"The tasks of {name!r} in test_on do not fit the model ({first_line(error)}). "
                    "Give their inputs the same form as in training."
                ) from error
