"""One task's metrics after each number of inner steps."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from metalearn.core.randomness import in_task, rewinding
from metalearn.core.scope import scope_with
from metalearn.core.task import Task
from metalearn.learner.algorithm import (
    Algorithm,
    overrides,
    passes_input_unchanged,
    step_counts,
)
from metalearn.learner.completion import with_statistics
from metalearn.learner.losses import as_metric, scores_in
from metalearn.nn.trunk import Trunk


def metrics_by_step(algorithm: Algorithm, task: Task, steps: int | None) -> dict[str, Tensor]:
    """Each scalar metric of the last step, with one entry for each step. Missing ones are NaN."""
    if (recorded := algorithm._recorded_metrics(task, steps)) is not None:
        return recorded
    # With autograd on, since an objective may differentiate the model by its input.
    with in_task(task), scope_with(is_evaluating=True), torch.enable_grad():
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
    trunk, rows = Trunk(algorithm.model), list[dict[str, Tensor]]()
    with scope_with(keep_graph=False):
        for weights in algorithm.weights_by_step(task, steps=steps):
            with rewinding():
                weights = with_statistics(algorithm, weights, task.support_x, task.support_y)
                with trunk.around(weights, is_first=not rows) if is_reusable else nullcontext():
                    rows.append(dict(algorithm.score(weights, task.query_x, task.query_y).metrics))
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
            with rewinding(), _taking_steps(algorithm, count):
                metrics = algorithm.objective(task).metrics
            rows.append({name: as_metric(value) for name, value in metrics.items()})
    return rows


@contextmanager
def _taking_steps(algorithm: Algorithm, count: int | None) -> Iterator[None]:
    """``objective`` has no argument for the number of steps, so it is set on the algorithm."""
    own = vars(algorithm)
    before: dict[str, int] = {name: own[name] for name in ("steps", "eval_steps") if name in own}
    own.update(steps=count, eval_steps=count)
    try:
        yield
    finally:
        del own["steps"], own["eval_steps"]
        own.update(before)
