"""``evaluate``: scoring an algorithm in one call."""

from functools import partial

from torch.utils.data import DataLoader

from metalearn.core.errors import require_count
from metalearn.core.task import Tasks
from metalearn.embedding.source import embedded
from metalearn.evaluation.backtest import with_mase
from metalearn.evaluation.by_step import metrics_by_step
from metalearn.evaluation.estimates import Evaluation
from metalearn.evaluation.evaluator import Evaluator, batches_of
from metalearn.learner.algorithm import Algorithm
from metalearn.models.pretrained import take_preprocessing
from metalearn.tasks import TaskSource
from metalearn.tasks.fixed import as_source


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
    """Adapt to each task in eval mode and score its queries. The algorithm stays as it is.

    The test split of a ``tasks.Series`` also gets the metric ``mase``, unless ``steps`` is given.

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
    require_count("steps", 0 if steps is None else steps, minimum=0)
    tasks = as_source(tasks, split) if isinstance(tasks, DataLoader) else tasks
    if isinstance(tasks, TaskSource):
        require_count("count", count)
        take_preprocessing(tasks, algorithm.model)
        source = embedded(algorithm.bind_tasks(tasks, steps=steps), algorithm)
        batches = batches_of(source, split, range(tasks.count_tasks(split, count)), seed)
    else:
        batches, count = iter([tasks]), 1
    make = partial(Evaluator, execution=execution, chunk_size=chunk_size, expected_tasks=count)
    evaluator = make(algorithm, partial(metrics_by_step, steps=steps))
    found = evaluator.summary(evaluator.scores(batches), "evaluated", required=())
    return with_mase(found, algorithm, tasks) if split == "test" and steps is None else found
