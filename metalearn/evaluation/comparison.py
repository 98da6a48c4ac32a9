"""Comparing a meta-learned algorithm with other learners, on the same test tasks."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import inf, nan
from typing import cast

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
from metalearn.evaluation.estimates import GROUP, Scores
from metalearn.evaluation.evaluator import Evaluator, HeldOutTasks
from metalearn.evaluation.verdicts import Report, badness, paired_differences
from metalearn.learner.algorithm import (
    Algorithm,
    overrides,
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
#: Starts the names of the entries that ``Comparison.observe`` adds to the test's scores.
OBSERVED = "(comparison) "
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
        scores_itself = overrides(self.algorithm, Algorithm, "score_queries", "objective")
        is_plain = passes_input_unchanged(self.algorithm) and not scores_itself
        self._is_by_class = has_classes and is_plain

    def observe(self, algorithm: Algorithm, task: Task, weights: Weights) -> Scores:
        """For the test's own pass: the scores with parts of the adaptation left out, and more."""
        ablations = algorithm.ablation_weights(task).items()
        found = {name: self._score(algorithm, task, each) for name, each in ablations}
        if isinstance(self.tasks, Table) and "scale" in task.extras:
            found["(scale)"] = task.extras["scale"].clone()
        if (classes := _classes_of(task)) is not None:
            found["(classes)"] = _filled_up(classes)
        if self._is_by_class:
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
            rates = [rate * factor for factor in _RATE_FACTORS]
            best["lr"] = min(rates, key=lambda lr: self._badness(scores(self.val, lr=lr)))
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

        def scores(tasks: HeldOutTasks, keyed: dict[str, Variant]) -> Scores:
            return tasks.scores(partial(baseline_scores, keyed, measure)) if keyed else {}

        keyed = {str(place): variant for place, variant in enumerate(variants)}
        tried, best = scores(self.val, keyed), {variant.name: variant for variant in variants}
        for key in sorted(keyed, key=lambda key: self._badness(tried[key]))[::-1]:
            best[keyed[key].name] = keyed[key]
        self._others |= scores(self.test, best)

    def results(self, test: Scores) -> Report:
        """The entry of ``results.json``, given the scores from the test's own pass."""
        by_step, declared = test[self._metric], self.tasks.make_input_format()
        seen = {n.removeprefix(OBSERVED): s for n, s in test.items() if n.startswith(OBSERVED)}
        usual = declared.targets[0].scale if isinstance(declared, TableFormat) else 1
        scale, classes = seen.pop("(scale)", by_step.new_tensor(usual)), seen.pop("(classes)", None)
        unit = scale.reshape(-1, 1) ** 2 if self._name == "squared_error" else 1
        own = seen.pop("(own)", by_step[:, -1:])
        others = {"no_adaptation": by_step[:, :1]} | seen | self._others
        others = {name: unit * scores for name, scores in others.items()}
        found = paired_differences(unit * own, others, test.get(GROUP), self._name, classes)
        found["has_shuffled_labels"] = "classes" in extras_of(self.example)
        return found | ({"on_frozen_features": True} if self._on_features else {})

    def _badness(self, rows: Tensor) -> float:
        return badness(self._name, rows[:, 0].mean().item())

    @torch.enable_grad()  # an objective may differentiate the model by its input
    def _score(self, algorithm: Algorithm, task: Task, weights: Weights) -> Tensor:
        if self._is_by_class:
            weights = with_statistics(algorithm, weights, task.support_x, task.support_y)
            outputs = scores_in(algorithm.predict(task.query_x, weights)).detach().float()
            return self._by_class(outputs[:, : task.ways], task.query_y)
        own, theirs = problem_of(self.algorithm), problem_of(algorithm)
        if theirs.identity is not own.identity and self._metric == "loss":
            theirs = theirs._replace(loss=own.loss, objective=own.objective)  # a rival's may differ
            return theirs.score(weights, task.query_x, task.query_y).metrics["loss"].reshape(1)
        metrics = algorithm.score_queries(weights, task, update=False).metrics
        return metrics.get(self._metric, metrics["loss"] * nan).reshape(1)

    def _by_class(self, outputs: Tensor, y: Tensor) -> Tensor:
        target = cast(Categories, self.example.target)
        by_class = _filled_up(target.scores_by_class(outputs, y))
        return torch.cat([target.comparison_score(outputs, y).reshape(1), by_class.to(outputs)])

    def _measure(self) -> tuple[Target, Measure] | None:
        """What baselines predict and how they are scored, or ``None`` if the loss rules them out.

        They predict the targets themselves, so the loss must be 0 for a perfect prediction. A loss
        of logits or of a distribution's parameters is not.
        """
        task, y, values = self.example, self.example.query_y, Values()
        if self._is_played or not isinstance(y, Tensor):
            return None
        if self._metric != "loss":
            score = self._by_class if self._is_by_class else task.target.comparison_score
            return task.target, score
        loss, like = problem_of(self.algorithm).loss, real_parameter(self.algorithm)

        def measure(loss: Loss, outputs: Tensor, y: Tensor) -> Tensor:
            y = in_precision(y.to(like.device), like.dtype)
            return total(named_losses(loss(outputs.reshape(y.shape).to(like), y)))

        # The user's code may raise anything on inputs that it was not written for.
        with suppress(Exception), evaluating(self.algorithm) as view, in_task(task):
            weights = view.adapt_to(task, steps=0)
            squared = values.comparison_score(scores_in(view.predict(task.query_x, weights)), y)
            if self._score(view, task, weights).isclose(squared):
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
