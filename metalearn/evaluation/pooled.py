"""What a statistician would try on a table: pooled models, and a shrunk offset for each task."""

from collections.abc import Sequence
from typing import get_args

import torch
from torch import Tensor

from metalearn.core.targets.base import (
    PooledKind,
    PooledModel,
)
from metalearn.core.task import Task
from metalearn.tasks.tables.source import Table

#: The weight of the prior that a task's offset is 0, in rows.
_SHRINKAGES = (0.0, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)


def pooled_baselines(table: Table, val: list[Task], test: list[Task]) -> dict[str, Tensor]:
    """Each test task's accuracy or squared error. ``val`` chooses the shrinkage."""
    if "classes" in test[0].extras:  # its labels are shuffled
        return {}
    rows, target, found = table.training_rows(), test[0].target, {}
    for kind in get_args(PooledKind):
        if not (models := target.pooled_models(kind, *rows)):
            continue
        found[f"pooled_{kind}"] = _scores(test, _outputs(models[0], test), None)
        tried = [
            (_loss(val, outputs, shrinkage), place, shrinkage)
            for place, outputs in enumerate(_outputs(model, val) for model in models)
            for shrinkage in _SHRINKAGES
        ]
        _, place, shrinkage = min(tried)
        found[f"{kind}_with_offsets"] = _scores(test, _outputs(models[place], test), shrinkage)
    if "order" in test[0].extras:
        found["last_value"] = torch.stack([_last_value(task) for task in test])
    return found


def _outputs(model: PooledModel, tasks: list[Task]) -> list[Tensor]:
    """For each task, on its support rows and then its queries."""
    rows = [torch.cat([task.support_x, task.query_x]).flatten(1) for task in tasks]
    return list(model(torch.cat(rows)).split(list(map(len, rows))))


def _predictions(task: Task, outputs: Tensor, shrinkage: float | None) -> Tensor:
    support, query = outputs.split([len(task.support_y), len(task.query_y)])
    if shrinkage is None:
        return query
    return query + task.target.fit_offset(support, task.support_y, shrinkage)


def _loss(tasks: list[Task], outputs: Sequence[Tensor], shrinkage: float) -> float:
    pairs = zip(tasks, outputs, strict=True)
    return sum(t.target.loss(_predictions(t, o, shrinkage), t.query_y).item() for t, o in pairs)


def _scores(tasks: list[Task], outputs: Sequence[Tensor], shrinkage: float | None) -> Tensor:
    def score(task: Task, output: Tensor) -> Tensor:
        return task.target.comparison_score(_predictions(task, output, shrinkage), task.query_y)

    return torch.stack(list(map(score, tasks, outputs)))


def _last_value(task: Task) -> Tensor:
    """With lags, the model knows the latest of them, and so does this."""
    last = task.extras.get("latest_lag", task.support_y[-1])
    outputs = task.target.as_matrix(last.expand_as(task.query_y)).double()
    return task.target.comparison_score(outputs, task.query_y)
