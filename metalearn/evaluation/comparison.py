"""Comparing a meta-learned algorithm with other learners, on the same test tasks."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import inf, isfinite, isnan, nan
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.kernels import in_task
from metalearn.core.targets import Categories, Target, Values
from metalearn.core.task import Task
from metalearn.core.trees import Weights
from metalearn.evaluation.baselines import (
    Measure,
    Variant,
    baseline_scores,
    feature_baselines,
    input_baselines,
    table_baselines,
)
from metalearn.evaluation.by_step import RecordsMetrics, extras_of
from metalearn.evaluation.estimates import GROUP, Scores, estimate
from metalearn.evaluation.evaluator import Evaluator, HeldOutTasks
from metalearn.learner.algorithm import (
    Algorithm,
    passes_input_unchanged,
    problem_of,
    with_statistics,
)
from metalearn.learner.losses import Loss, named_losses, scores_in, total
from metalearn.learner.placement import evaluating, in_precision, real_parameter
from metalearn.nn.binding import altered
from metalearn.tasks import Table, TaskSource
from metalearn.tasks.source import InteractiveSource
from metalearn.tasks.tables.format import TableFormat

_TASKS_TO_TUNE_ON = 50
_RATE_FACTORS = (0.1, 1 / 3, 1.0, 3.0, 10.0)
_LOWER_IS_BETTER = ("loss", "squared_error", "mase")
#: The entry ``comparison`` of ``results.json``, or a part of it.
Report: TypeAlias = dict[str, Any]
#: Starts the names of the entries that ``Comparison.observe`` adds to the test's scores.
OBSERVED = "(comparison) "
#: With fewer held-out classes there is no interval, since their scores depend on one another.
_FEWEST_CLASSES = 5
#: So many of a task's classes, which come in random order, are scored one by one.
_CLASSES_OF_A_TASK = 50


@dataclass
class Comparison:
    """Scores other learners by the run's own accuracy, return or loss.

    A learner has a row for each task: its score, and where possible that on each of its classes.

    Args:
        algorithm: The meta-learned one.
        tasks: The source as the user gave it.
        val: The tasks on which the others' hyperparameters are chosen.
        test: The tasks of the run's test.
        example: One task on the algorithm's device.
        metrics: The names of the metrics that the algorithm reports.
        make_evaluator: ``Evaluator``, with the run's execution.
    """

    algorithm: Algorithm
    tasks: TaskSource
    val: HeldOutTasks
    test: HeldOutTasks
    example: Task
    metrics: Collection[str]
    make_evaluator: Callable[..., Evaluator]

    def __post_init__(self) -> None:
        if not isinstance(self.tasks, Table):  # whose baselines are cheap
            self.val = self.val._replace(wanted=min(self.val.wanted, _TASKS_TO_TUNE_ON))
        self._is_played, self._on_features = isinstance(self.tasks, InteractiveSource), False
        own = "return" if self._is_played else self.example.target.comparison_metric
        self._metric = self._name = own if own in self.metrics else "loss"
        self._others: Scores = {}
        has_classes = self._metric == own and _classes_of(self.example) is not None
        self._is_by_class = has_classes and passes_input_unchanged(self.algorithm)

    def observe(self, algorithm: Algorithm, task: Task, weights: Weights) -> Scores:
        """For the test's own pass: the scores with parts of the adaptation left out, and more."""
        ablations = algorithm.ablation_weights(task).items()
        found = {name: self._score(algorithm, task, each) for name, each in ablations}
        if isinstance(self.tasks, Table) and "scale" in task.extras:
            found["(scale)"] = task.extras["scale"].clone()
        if (classes := _classes_of(task)) is not None:
            found["(classes)"] = _filled_up(classes)
            found["(own)"] = self._score(algorithm, task, weights)
        return {OBSERVED + name: each for name, each in found.items()}

    def add_algorithm(self, name: str, algorithm: Algorithm) -> None:
        """Score it at the inner rate that suits it best on the validation tasks."""

        def score(view: Algorithm, task: Task) -> Scores:
            if isinstance(view, RecordsMetrics):
                return {name: view.recorded_metrics(task, None)[self._metric][-1:]}
            with in_task(task):
                return {name: self._score(view, task, view.adapt_to(task))}

        def scores(tasks: HeldOutTasks, **attributes: float) -> Tensor:
            with altered(algorithm, **attributes) as view:
                if self._is_played:  # it plays its own episodes
                    tasks = tasks._replace(source=view.bind_tasks(self.tasks))
                evaluator = self.make_evaluator(view, score, expected_tasks=tasks.wanted)
                return tasks.scores(evaluator.scores)[name]

        rate, best = vars(algorithm).get("lr"), {}
        if isinstance(rate, int | float) and (algorithm.steps != 0 or algorithm.eval_steps):
            means = {rate * f: scores(self.val, lr=rate * f)[:, 0].mean() for f in _RATE_FACTORS}
            best["lr"] = min(means, key=lambda lr: _badness(self._name, means[lr]))
        self._others[name] = scores(self.test, **best)

    def add_baselines(self) -> None:
        """Score the simple learners, each with its best hyperparameters on validation tasks."""
        if (measured := self._measure()) is None:
            return
        (target, measure), example = measured, self.example
        variants = feature_baselines(target, example, self.algorithm)
        self._on_features = bool(variants)
        variants = variants or input_baselines(target, example)
        variants += table_baselines(target, example, self.tasks)

        def row(outputs: Tensor, y: Tensor) -> Tensor:
            return self._with_classes(measure(outputs, y).reshape(1), outputs, y)

        def scores(tasks: HeldOutTasks, keyed: dict[str, Variant]) -> Scores:
            return tasks.scores(partial(baseline_scores, keyed, row)) if keyed else {}

        keyed = {str(place): variant for place, variant in enumerate(variants)}
        tried = {
            k: _badness(self._name, s[:, 0].mean()) for k, s in scores(self.val, keyed).items()
        }
        best = {variant.name: variant for variant in variants}
        best |= {keyed[key].name: keyed[key] for key in sorted(tried, key=tried.__getitem__)[::-1]}
        self._others |= scores(self.test, best)

    def results(self, test: Scores) -> Report:
        """The entry of ``results.json``, given the scores from the test's own pass."""
        by_step, declared = test[self._metric], self.tasks.make_input_format()
        seen = {n.removeprefix(OBSERVED): s for n, s in test.items() if n.startswith(OBSERVED)}
        scale = declared.targets[0].scale if isinstance(declared, TableFormat) else 1
        scale, classes = seen.pop("(scale)", by_step.new_tensor(scale)), seen.pop("(classes)", None)
        unit = scale.reshape(-1, 1) ** 2 if self._name == "squared_error" else 1
        own = torch.cat([by_step[:, -1:], seen.pop("(own)", by_step[:, :1])[:, 1:]], 1)
        others = {"no_adaptation": by_step[:, :1]} | seen | self._others
        others = {name: unit * scores for name, scores in others.items()}
        found = paired_differences(unit * own, others, test.get(GROUP), self._name, classes)
        found["has_shuffled_labels"] = "classes" in extras_of(self.example)
        return found | ({"on_frozen_features": True} if self._on_features else {})

    @torch.enable_grad()  # an objective may differentiate the model by its input
    def _score(self, algorithm: Algorithm, task: Task, weights: Weights) -> Tensor:
        own, theirs = problem_of(self.algorithm), problem_of(algorithm)
        if theirs.identity is not own.identity and self._metric == "loss":
            theirs = theirs._replace(loss=own.loss, objective=own.objective)  # a rival's may differ
            return theirs.score(weights, task.query_x, task.query_y).metrics["loss"].reshape(1)
        weights = with_statistics(algorithm, weights, task.support_x, task.support_y)
        metrics = algorithm.score_queries(weights, task, update=False).metrics
        score = metrics.get(self._metric, metrics["loss"] * nan).reshape(1)
        if not self._is_by_class:
            return score
        outputs = scores_in(algorithm.predict(task.query_x, weights)).detach()
        return self._with_classes(score, outputs[:, : task.ways], task.query_y)

    def _with_classes(self, score: Tensor, outputs: Tensor, y: Tensor) -> Tensor:
        target = self.example.target
        if not (self._is_by_class and isinstance(target, Categories) and target.has_rows(y)):
            return score
        return torch.cat([score, _filled_up(target.scores_by_class(outputs, y)).to(score)])

    def _measure(self) -> tuple[Target, Measure] | None:
        """What baselines predict and how they are scored, or ``None`` if the loss rules them out.

        They predict the targets themselves, so the loss must be 0 for a perfect prediction. A loss
        of logits or of a distribution's parameters is not.
        """
        task, y, values = self.example, self.example.query_y, Values()
        if self._is_played or not isinstance(y, Tensor):
            return None
        if self._metric != "loss":
            return task.target, task.target.comparison_score
        loss, like = problem_of(self.algorithm).loss, real_parameter(self.algorithm)

        def measure(loss: Loss, outputs: Tensor, y: Tensor) -> Tensor:
            y = in_precision(y.to(like.device), like.dtype)
            return total(named_losses(loss(outputs.reshape(y.shape).to(like), y)))

        # The user's code may raise anything on inputs that it was not written for.
        with suppress(Exception), evaluating(self.algorithm) as view, in_task(task):
            weights = view.adapt_to(task, steps=0)
            squared = values.comparison_score(scores_in(view.predict(task.query_x, weights)), y)
            if self._score(view, task, weights)[0].isclose(squared):
                self._name = values.comparison_metric
                return values, values.comparison_score
            if loss and abs(measure(loss, y, y)) <= measure(loss, y - y.max() - 1, y) / 1000 < inf:
                return values, partial(measure, loss)
        return None


def _classes_of(task: Task) -> Tensor | None:
    """The data set's numbers of a task's classes, unless it is a table's, whose unit is a group."""
    classes = extras_of(task).get("classes")
    return classes if isinstance(classes, Tensor) and "group" not in task.extras else None


def _filled_up(by_class: Tensor) -> Tensor:
    return F.pad(by_class, (0, _CLASSES_OF_A_TASK - len(by_class)), value=-1)


def paired_differences(
    own: Tensor, others: Scores, groups: Tensor | None, metric: str, classes: Tensor | None = None
) -> Report:
    """Each ``difference`` is the meta-learned model's score minus the other's.

    Tasks that share ``classes`` are not independent evidence about new classes, so an interval is
    then at least as wide as that over the classes' own scores.
    """
    count = None if classes is None else len(classes[classes >= 0].unique())

    def summary(scores: Tensor) -> Report:
        rows = scores.reshape(len(scores), -1)
        found = estimate(rows[:, :1], groups)
        if found.ci95 is None or (count and count < _FEWEST_CLASSES):
            return {"mean": found.mean, "ci95": None}
        if classes is None or rows.shape[1] == 1:
            return {"mean": found.mean, "ci95": found.ci95}
        by_class = estimate(rows[:, 1:][classes >= 0].unsqueeze(1), classes[classes >= 0])
        return {"mean": found.mean, "ci95": max(found.ci95, by_class.ci95 or 0)}

    against = {n: summary(s) | {"difference": summary(own - s)} for n, s in others.items()}
    best = min(against, key=lambda name: _badness(metric, against[name]["mean"]))
    found = {"metric": metric, "meta_learned": summary(own), "best_other": best, "against": against}
    return found | ({"classes": count} if count else {})


def _badness(metric: str, mean: float | Tensor) -> float:
    """Lower for a better score. One that has diverged comes last."""
    return inf if isnan(mean) else float(mean if metric in _LOWER_IS_BETTER else -mean)


def as_text(comparison: Report) -> str:
    form = ".1%" if comparison["metric"] == "accuracy" else ".4g"

    def figure(found: Report, sign: str = "") -> str:
        interval = "" if found["ci95"] is None else f" +/- {found['ci95']:{form.replace('4', '3')}}"
        return f"{found['mean']:{sign}{form}}{interval}"

    def verdict(difference: Report) -> str:
        if not isfinite(difference["mean"]):
            return "one of the two diverged"
        if difference["ci95"] is None:
            return f"too few held-out {'classes' if 'classes' in comparison else 'tasks'} to tell"
        if not abs(difference["mean"]) > difference["ci95"]:
            return "no clear difference"
        is_better = _badness(comparison["metric"], difference["mean"]) < 0
        return f"meta-learning is {'better' if is_better else 'worse'}"

    against, best = comparison["against"], comparison["best_other"]
    names = {name: name.replace("_", " ") for name in against}
    names |= {"nearest_centroid": "class means"} if comparison.get("on_frozen_features") else {}
    heading = comparison["metric"].replace("_", " "), "meta-learned minus this (95% interval)", ""
    rows = [("meta-learned", figure(comparison["meta_learned"]), "", "")]
    for name, other in against.items():
        # A task's labels are arbitrary, so a model that has not seen them can only guess.
        is_chance = name == "no_adaptation" and comparison.get("has_shuffled_labels")
        outcome = "this is chance" if is_chance else verdict(other["difference"])
        rows.append((names[name], figure(other), figure(other["difference"], "+"), outcome))
    width = max(22, *(len(cell) + 2 for row in rows for cell in row[1:3]))
    rows.insert(0, ("On the same test tasks", *heading))
    lines = [f"{a:<24}{b:<{width}}{c:<{width}}{d}".rstrip() for a, b, c, d in rows]
    if (count := comparison.get("classes", inf)) < _FEWEST_CLASSES:
        lines.append(f"The test has {count} classes, and a verdict needs {_FEWEST_CLASSES}.")
    outcome = verdict(against[best]["difference"])
    return "\n".join([*lines, f"Against the best of the others, {names[best]}: {outcome}."])
