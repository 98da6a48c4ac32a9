"""What a statistician would try on a table: pooled models, and a shrunk offset for each task."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.task import Task
from metalearn.tasks.tables.source import Table

#: The weight of the prior that a task's offset is 0, in rows.
_SHRINKAGES = (0.0, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
_BACKFITTING_ROUNDS, _OFFSET_ITERATIONS = 3, 10

#: From inputs to values, or to the logarithms of the classes' probabilities.
Model = Callable[[Tensor], Tensor]


def pooled_baselines(table: Table, val: list[Task], test: list[Task]) -> dict[str, Tensor]:
    """Each test task's accuracy or squared error. ``val`` chooses the shrinkage."""
    if "classes" in test[0].extras:  # its labels are shuffled
        return {}
    (x, y, groups), ways, found = table.training_rows(), test[0].ways, {}
    for kind in ("linear", "boosting"):
        models = [_fitted(kind, x, y, ways)]
        found[f"pooled_{kind}"] = _scores(test, _outputs(models[0], test), None)
        if ways is None:
            models.append(_backfitted(kind, models[0], x, y, groups))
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


def _fitted(kind: str, x: Tensor, y: Tensor, ways: int | None) -> Model:
    from sklearn import ensemble, linear_model  # slow to import

    model: Any
    if ways is None:
        boosting = ensemble.HistGradientBoostingRegressor(early_stopping=True, random_state=0)
        model = linear_model.RidgeCV() if kind == "linear" else boosting
        model.fit(x.numpy(), y.flatten().numpy())
        return lambda rows: torch.from_numpy(model.predict(rows.numpy())).double().unsqueeze(1)
    can_stop = bool(y.bincount()[y].min() > 1) and len(y) >= 20 * ways
    boosting = ensemble.HistGradientBoostingClassifier(early_stopping=can_stop, random_state=0)
    model = linear_model.LogisticRegression(max_iter=1000) if kind == "linear" else boosting
    model.fit(x.numpy(), y.numpy())

    def log_probabilities(rows: Tensor) -> Tensor:
        shares = np.zeros((len(rows), ways))
        shares[:, model.classes_] = model.predict_proba(rows.numpy())
        return torch.from_numpy(shares).clamp(min=1e-9).log()

    return log_probabilities


def _backfitted(kind: str, model: Model, x: Tensor, y: Tensor, groups: Tensor) -> Model:
    """Fit the model and the training tasks' offsets in turn, as a mixed model does."""
    sizes = groups.bincount()
    for _ in range(_BACKFITTING_ROUNDS):
        offsets = groups.bincount((y - model(x)).flatten()) / (sizes + 1)
        model = _fitted(kind, x, y - offsets[groups].unsqueeze(1), None)
    return model


def _outputs(model: Model, tasks: list[Task]) -> list[Tensor]:
    """For each task, on its support rows and then its queries."""
    rows = [torch.cat([task.support_x, task.query_x]).flatten(1) for task in tasks]
    return list(model(torch.cat(rows)).split(list(map(len, rows))))


def _predictions(task: Task, outputs: Tensor, shrinkage: float | None) -> Tensor:
    support, query = outputs.split([len(task.support_y), len(task.query_y)])
    if shrinkage is None:
        return query
    if task.ways is None:
        return query + (task.support_y - support).sum(0) / (len(support) + shrinkage)
    offset, targets = torch.zeros_like(support[0]), F.one_hot(task.support_y, task.ways)
    for _ in range(_OFFSET_ITERATIONS):
        slope = (targets - (support + offset).softmax(1)).sum(0) - shrinkage * offset
        offset = offset + slope / (len(support) / 2 + shrinkage)
    return query + offset


def _loss(tasks: list[Task], outputs: Sequence[Tensor], shrinkage: float) -> float:
    loss = F.mse_loss if tasks[0].ways is None else F.cross_entropy
    pairs = zip(tasks, outputs, strict=True)
    return sum(loss(_predictions(t, o, shrinkage), t.query_y).item() for t, o in pairs)


def _scores(tasks: list[Task], outputs: Sequence[Tensor], shrinkage: float | None) -> Tensor:
    def score(task: Task, output: Tensor) -> Tensor:
        found = _predictions(task, output, shrinkage)
        if task.ways is None:
            return (found - task.query_y).square().mean()
        return (found.argmax(1) == task.query_y).double().mean()

    return torch.stack(list(map(score, tasks, outputs)))


def _last_value(task: Task) -> Tensor:
    """With lags, the model knows the latest of them, and so does this."""
    last = task.extras.get("latest_lag", task.support_y[-1])
    if task.ways is None:
        return (last - task.query_y).double().square().mean()
    return (last == task.query_y).double().mean()
