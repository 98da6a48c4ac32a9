"""One task's metrics after each number of inner steps."""

from collections.abc import Mapping
from functools import partial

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


def metrics_by_step(algorithm: Algorithm, task: Task, steps: int | None) -> dict[str, Tensor]:
    """Each scalar metric of the last step, with one entry for each step. Missing ones are NaN."""
    if (recorded := algorithm._recorded_metrics(task, steps)) is not None:
        return recorded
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
                    rows[-1]["delta_auprc"] = _delta_auprc(scores, task)
    return rows


def _delta_auprc(scores: Tensor, task: Task) -> Tensor:
    """The average precision minus the share of positive queries. Tied scores count together."""
    label = task.extras["positive_label"]
    is_positive = (task.query_y == label).to(scores.dtype)
    is_own = torch.arange(scores.shape[1], device=scores.device) == label
    odds = (scores * is_own).sum(1) - scores.masked_fill(is_own, -torch.inf).logsumexp(1)
    ordered, order = odds.sort()
    below = torch.searchsorted(ordered, odds)
    positive_from = is_positive[order].flip(0).cumsum(0).flip(0)
    precisions = positive_from[below.clamp(max=len(odds) - 1)] / (len(odds) - below)
    return precisions @ is_positive / is_positive.sum().clamp(min=1) - is_positive.mean()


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
