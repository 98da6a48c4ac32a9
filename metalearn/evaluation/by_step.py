"""One task's metrics after each number of inner steps."""

from collections.abc import Mapping
from functools import partial
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from metalearn.core.kernels import exact_kernels, in_task
from metalearn.core.randomness import rewinding
from metalearn.core.scope import current_scope
from metalearn.core.task import Task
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


@runtime_checkable
class RecordsMetrics(Protocol):
    """An algorithm that measures each step as it gathers a task's data, as rollouts do."""

    def recorded_metrics(self, task: Task, steps: int | None) -> dict[str, Tensor]: ...


def metrics_by_step(algorithm: Algorithm, task: Task, steps: int | None) -> dict[str, Tensor]:
    """Each scalar metric of the last step, with one entry for each step. Missing ones are NaN."""
    if isinstance(algorithm, RecordsMetrics):
        return algorithm.recorded_metrics(task, steps)
    # With autograd on, since an objective may differentiate the model by its input.
    with in_task(task), torch.enable_grad():
        of_objective = _of_own_objective(algorithm, task, steps)
        rows = _of_queries(algorithm, task, steps)
    for row, own in zip(rows, of_objective, strict=False):
        row |= own
    last = {name: m for name, value in rows[-1].items() if (m := as_metric(value)).numel() == 1}
    return {
        name: torch.stack(
            [as_metric(row[name]) if name in row else value * torch.nan for row in rows]
        ).reshape(len(rows))
        for name, value in last.items()
    }


def _of_queries(algorithm: Algorithm, task: Task, steps: int | None) -> list[dict[str, Tensor]]:
    is_reusable = passes_input_unchanged(algorithm)
    trunk, rows = Reuse(algorithm.model), list[dict[str, Tensor]]()
    with exact_kernels(scope=current_scope()._replace(keep_graph=False)):
        for weights in algorithm.weights_by_step(task, steps=steps):
            with rewinding():
                weights = with_statistics(algorithm, weights, task.support_x, task.support_y)
                score = partial(algorithm.score, weights, task.query_x, task.query_y)
                is_first = is_reusable and not rows
                with trunk.first_pass(weights, score) if is_first else trunk.later_pass(weights):
                    rows.append(dict(score().metrics))
                if isinstance(task.extras, Mapping) and "positive_label" in task.extras:
                    scores = scores_in(algorithm.predict(task.query_x, weights))
                    label = task.extras["positive_label"]
                    rows[-1] |= task.target.ranking_metrics(scores, task.query_y, label)
    return rows


def _of_own_objective(
    algorithm: Algorithm, task: Task, steps: int | None
) -> list[dict[str, Tensor]]:
    rows = []
    if overrides(algorithm, Algorithm, "objective"):
        for count in step_counts(algorithm, steps):
            with rewinding(), evaluated(algorithm, count) as stepping:
                metrics = stepping.objective(task).metrics
            rows.append({name: as_metric(value) for name, value in metrics.items()})
    return rows
