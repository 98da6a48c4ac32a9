"""The simple learners that a run is compared with: which of them apply, and their inputs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.targets import Categories, Target
from metalearn.core.targets.base import Convert
from metalearn.core.task import Task, Tasks, listed
from metalearn.core.trees import tensors_in
from metalearn.evaluation.by_step import extras_of
from metalearn.evaluation.estimates import Scores, joined
from metalearn.evaluation.evaluator import Advance
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.placement import evaluating, placed_task
from metalearn.models.pretrained import backbone_in
from metalearn.nn.binding import Call, intercepting
from metalearn.tasks import Table, TaskSource

#: From a baseline's outputs and the targets of a task's queries to its score.
Measure: TypeAlias = Callable[[Tensor, Tensor], Tensor]
#: From a support set's inputs and targets to the function that gives the queries' outputs.
Learner: TypeAlias = Callable[[Tensor, Tensor], Convert]
#: For each task, a learner's inputs: the rows of its support set, and then those of its queries.
Inputs: TypeAlias = Callable[[list[Task]], Iterable[Tensor]]

#: The weight, in rows, of the prior that a task's offset from a pooled model is 0.
_SHRINKAGES = (0.0, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
_BACKFITTING_ROUNDS = 3


class Variant(NamedTuple):
    """A baseline with one choice of its hyperparameters. Without a learner, its inputs answer."""

    name: str
    inputs: Inputs
    learner: Learner | None = None


def feature_baselines(target: Target, example: Task, algorithm: Algorithm) -> list[Variant]:
    """Those that use the output of a pretrained model's backbone, scaled to length 1."""
    if (backbone := backbone_in(algorithm.model)) is None:
        return []

    def features(task: Task) -> Tensor:
        task, seen = placed_task(algorithm, task), list[Tensor]()

        def keep(pool: torch.nn.Module, call: Call) -> object:
            seen.extend(tensors_in(output := call()))
            return output

        with evaluating(algorithm) as view, intercepting({backbone.pool: keep}):
            for x in (task.support_x, task.query_x):
                view.predict(x, dict(view.model.named_parameters()))
        return F.normalize(torch.cat([seen[0], seen[len(seen) // 2]]).flatten(1).cpu().double())

    return _variants(target, example.query_y, "features", partial(map, features))


def input_baselines(target: Target, example: Task) -> list[Variant]:
    """Those that use the inputs as the model gets them, or a table's order column."""
    y, found = example.query_y, []
    if isinstance(example.query_x, Tensor):
        found += _variants(target, y, "inputs", partial(map, _rows))
    if "order" in extras_of(example):
        found += _variants(target, y, "order", lambda tasks: [t.extras["order"] for t in tasks])
    return found


def table_baselines(target: Target, example: Task, table: TaskSource) -> list[Variant]:
    """What a statistician would try: models of all training rows, with an offset for each task."""
    if not isinstance(table, Table) or "classes" in example.extras:  # with shuffled labels
        return []

    def outputs(model: Convert, tasks: list[Task]) -> Sequence[Tensor]:
        rows = [_rows(task).flatten(1) for task in tasks]  # one call, as each has a high fixed cost
        return model(torch.cat(rows)).split(list(map(len, rows)))

    def with_offset(shrinkage: float, x: Tensor, y: Tensor) -> Convert:
        return target.fit_offset(x, y, shrinkage).add

    def latest(task: Task) -> Tensor:
        """With lags, the model is given the latest of them, so this baseline is too."""
        last = task.extras.get("latest_lag", task.support_y[-1]).expand_as(task.query_y)
        return target.as_matrix(torch.cat([task.support_y, last]))

    found = []
    for kind, penalty in {"linear": 1.0, "boosting": None}.items():
        inputs = [partial(outputs, model) for model in _pooled_models(target, table, penalty)]
        found.append(Variant(f"pooled_{kind}", inputs[0]))
        learners = [partial(with_offset, shrinkage) for shrinkage in _SHRINKAGES]
        found += [Variant(f"{kind}_with_offsets", i, each) for i in inputs for each in learners]
    if "order" in example.extras:
        found.append(Variant("last_value", partial(map, latest)))
    return found


def baseline_scores(
    variants: Mapping[str, Variant], measure: Measure, batches: Iterable[Tasks], advance: Advance
) -> Scores:
    """Each variant's score on each task, under the variant's key."""
    parts = []
    for tasks in ([task.to("cpu") for task in listed(batch)] for batch in batches):
        inputs = {each: list(each(tasks)) for each in {v.inputs for v in variants.values()}}
        for place, task in enumerate(tasks):
            parts.append(row := Scores())
            for key, variant in variants.items():
                x = inputs[variant.inputs][place].double()
                support, queries = x.reshape(len(x), -1).tensor_split([len(task.support_y)])
                if variant.learner:
                    queries = variant.learner(support, task.support_y)(queries)
                row[key] = measure(queries, task.query_y).detach().cpu().double().reshape(1, -1)
            advance(1)
    return joined(parts)


def _variants(target: Target, y: Tensor, kind: str, inputs: Inputs) -> list[Variant]:
    """The learners that are fitted to each task's support set alone."""
    own, found = replace(target, ways=None), []  # tasks may differ in their number of classes

    def nearest(classes: Categories, x: Tensor, y: Tensor) -> Convert:
        weight, bias = classes.nearest_mean(x, y, 1.0)
        return partial(F.linear, weight=weight, bias=bias)

    if isinstance(own, Categories):
        if kind == "order" or not own.has_rows(y):
            return []
        found.append(Variant("nearest_centroid", inputs, partial(nearest, own)))
    if name := target.linear_baselines.get(kind):
        penalties = (0.0,) if kind == "order" else target.penalties
        found += [Variant(name, inputs, partial(own.fit_baseline, penalty=p)) for p in penalties]
    return found


def _pooled_models(target: Target, table: Table, penalty: float | None) -> list[Convert]:
    """A model of all training rows, and for values also a mixed model."""
    x, y, groups = table.training_rows()
    plain = mixed = target.fit_baseline(x, y, penalty)
    if not target.is_continuous:
        return [plain]
    for _ in range(_BACKFITTING_ROUNDS):  # the tasks' offsets and the model are fitted in turn
        offsets = groups.bincount((y - mixed(x)).flatten()) / (groups.bincount() + 1)
        mixed = target.fit_baseline(x, y - offsets[groups].unsqueeze(1), penalty)
    return [plain, mixed]


def _rows(task: Task) -> Tensor:
    return torch.cat([task.support_x, task.query_x])
