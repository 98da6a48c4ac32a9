"""One task's metrics after each number of inner steps."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol, TypeAlias, runtime_checkable

import torch
from torch import Tensor

from metalearn.core.kernels import exact_kernels, in_task
from metalearn.core.randomness import rewinding
from metalearn.core.scope import current_scope
from metalearn.core.task import Task
from metalearn.core.trees import Weights
from metalearn.learner.algorithm import (
    Algorithm,
    evaluated,
    overrides,
    passes_input_unchanged,
    step_counts,
    with_statistics,
)
from metalearn.learner.losses import as_metric, scores_in
from metalearn.nn.trunk import Reuse

#: Computes further scores from one task's adapted weights, so that it need not adapt again.
Observer: TypeAlias = Callable[[Algorithm, Task, Weights], dict[str, Tensor]]


@runtime_checkable
class RecordsMetrics(Protocol):
    """An algorithm that measures each step as it gathers a task's data, as rollouts do."""

    def recorded_metrics(self, task: Task, steps: int | None) -> dict[str, Tensor]: ...


def metrics_by_step(
    algorithm: Algorithm, task: Task, steps: int | None = None, observers: Sequence[Observer] = ()
) -> dict[str, Tensor]:
    """Each scalar metric of the last step, with one entry for each step. Missing ones are NaN."""
    if isinstance(algorithm, RecordsMetrics):
        return algorithm.recorded_metrics(task, steps)
    # With autograd on, since an objective may differentiate the model by its input.
    with in_task(task), torch.enable_grad():
        own, found = [], dict[str, Tensor]()
        if overrides(algorithm, Algorithm, "objective"):
            for count in step_counts(algorithm, steps):
                with rewinding(), evaluated(algorithm, count) as stepping:
                    own.append(stepping.objective(task).metrics)
        with exact_kernels(scope=current_scope()._replace(keep_graph=False)):
            rows, weights = _score_each_step(algorithm, task, steps)
            for observe in observers:
                found |= {n: each.detach() for n, each in observe(algorithm, task, weights).items()}
    for row, metrics in zip(rows, own, strict=False):
        row |= metrics
    for name, value in rows[-1].items():
        if (last := as_metric(value)).numel() == 1:
            column = [as_metric(row[name]) if name in row else last * torch.nan for row in rows]
            found[name] = torch.stack(column).reshape(len(rows))
    return found


def _score_each_step(
    algorithm: Algorithm, task: Task, steps: int | None
) -> tuple[list[dict[str, Tensor]], Weights]:
    """The queries' metrics after each step, and the weights after the last."""
    trunk, rows = Reuse(algorithm.model), list[dict[str, Tensor]]()
    for weights in algorithm.weights_by_step(task, steps=steps):
        with rewinding():
            weights = with_statistics(algorithm, weights, task.support_x, task.support_y)
            score = partial(algorithm.score, weights, task.query_x, task.query_y)
            is_first = not rows and passes_input_unchanged(algorithm)
            with trunk.first_pass(weights, score) if is_first else trunk.later_pass(weights):
                rows.append(dict(score().metrics))
            if (label := extras_of(task).get("positive_label")) is not None:
                scores = scores_in(algorithm.predict(task.query_x, weights))
                rows[-1] |= task.target.ranking_metrics(scores, task.query_y, label)
    return rows, weights


def extras_of(task: Task) -> Mapping[str, Tensor]:
    """The entries that built-in sources put into ``extras``. A user's may be of any type."""
    return task.extras if isinstance(task.extras, Mapping) else {}
