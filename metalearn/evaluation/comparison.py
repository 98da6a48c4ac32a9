"""Comparing a meta-learned algorithm with baselines, on the same test tasks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.randomness import in_task
from metalearn.core.task import Task, are_labels
from metalearn.core.trees import Weights
from metalearn.evaluation import baselines
from metalearn.evaluation.estimates import GROUP, Scores, estimate
from metalearn.evaluation.pooled import pooled_baselines
from metalearn.execution.sharing import Report, batches_of, shared_among_ranks
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import scores_in
from metalearn.learner.placement import evaluating, placed_task
from metalearn.tasks import Table, TaskSource
from metalearn.tasks.tables.format import TableFormat

_TASKS_TO_TUNE_ON = 50
_RIDGES = (1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
#: scikit-learn's C, for features of length 1.
_INVERSE_PENALTIES = (1.0, 10.0, 100.0, 1000.0)
_RATE_FACTORS = (0.1, 1 / 3, 1.0, 3.0, 10.0)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Scores are accuracies, or squared errors in the target's own units."""

    tasks: TaskSource
    test_tasks: int
    val_tasks: int
    seed: int
    report: Report

    def of_algorithm(self, algorithm: Algorithm, split: str = "test") -> Tensor:
        def score(task: Task) -> Tensor:
            return _scores(algorithm, lambda task: {"": algorithm.adapt_to(task)}, task)[""]

        return self._each(score, split)

    def with_best_rate(self, algorithm: Any) -> Tensor:
        """A baseline gets the inner rate that suits it best on validation tasks."""
        takes_no_step = algorithm.steps == 0 and not algorithm.eval_steps
        if takes_no_step or not isinstance(getattr(algorithm, "lr", None), int | float):
            return self.of_algorithm(algorithm)
        own = algorithm.lr

        def at_rate(factor: float, split: str) -> Tensor:
            algorithm.lr = own * factor
            try:
                return self.of_algorithm(algorithm, split)
            finally:
                algorithm.lr = own

        return self._tuned_on_validation(at_rate, _RATE_FACTORS)

    def with_ablations(
        self, algorithm: Algorithm, test: Scores
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The algorithm's scores, and those without adaptation or any other part that it names."""
        own = self.of_algorithm(algorithm)
        rows = self._rows(partial(_scores, algorithm, algorithm.ablation_weights), "test")
        return own, {name: torch.stack([row[name] for row in rows]).double() for name in rows[0]}

    def of_simple_learners(self) -> dict[str, Tensor]:
        example = self._example()
        if not (isinstance(example.support_x, Tensor) and isinstance(example.support_y, Tensor)):
            return {}
        if example.ways is not None:
            return {"nearest_centroid": self._each(baselines.nearest_centroid)}

        def ridge(strength: float, split: str) -> Tensor:
            return self._each(partial(baselines.ridge, strength=strength), split)

        found = {"ridge": self._tuned_on_validation(ridge, _RIDGES)}
        if isinstance(example.extras, dict) and "order" in example.extras:
            found["straight_line"] = self._each(baselines.straight_line)
        return found

    def of_pooled_models(self, table: Table) -> dict[str, Tensor]:
        def drawn(split: str, count: int) -> list[Task]:
            return [table.task(split, number, seed=self.seed) for number in range(count)]

        return pooled_baselines(table, drawn("val", self.val_tasks), drawn("test", self.test_tasks))

    def on_frozen_features(self, algorithm: Algorithm, pool: torch.nn.Module) -> dict[str, Tensor]:
        """Class means and logistic regression on what ``pool`` returns, scaled to length 1."""
        if self._example().ways is None:
            return {}

        def features(x: Any) -> Tensor:
            seen: list[Tensor] = []
            with pool.register_forward_hook(lambda *call: seen.append(call[-1])):
                algorithm.predict(x, dict(algorithm.model.named_parameters()))
            return F.normalize(seen[0].flatten(1).cpu().double())

        def both(task: Task, options: tuple[float, ...]) -> Tensor:
            placed = placed_task(algorithm, task)
            with evaluating(algorithm):
                support, query = features(placed.support_x), features(placed.query_x)
            task = replace(task, support_x=support, query_x=query)
            regressions = (baselines.logistic_regression(task, option) for option in options)
            return torch.stack([baselines.nearest_centroid(task), *regressions])

        tried = self._each(partial(both, options=_INVERSE_PENALTIES), "val").mean(0)[1:]
        means, regression = self._each(
            partial(both, options=(_INVERSE_PENALTIES[tried.argmax()],))
        ).T
        return {"nearest_centroid": means, "logistic_regression": regression}

    def paired(self, own: Tensor, others: dict[str, Tensor], test: Scores) -> dict[str, Any]:
        """Each ``difference`` is the meta-learned model's score minus the other's."""
        has_classes, groups = self._example().ways is not None, test.get(GROUP)
        declared = self.tasks.make_input_format()
        unit = declared.targets[0].scale ** 2 if isinstance(declared, TableFormat) else 1
        extras, scaled = self._example().extras, {n: unit * s for n, s in others.items()}
        return {
            "metric": "accuracy" if has_classes else "squared_error",
            "has_shuffled_labels": isinstance(extras, dict) and "classes" in extras,
            **paired_differences(unit * own, scaled, groups, is_higher_better=has_classes),
        }

    def _is_higher_better(self) -> bool:
        return self._example().ways is not None

    def _count(self, split: str) -> int:
        wanted = self.test_tasks if split == "test" else min(self.val_tasks, _TASKS_TO_TUNE_ON)
        return self.tasks.count_tasks(split, wanted)

    def _example(self) -> Task:
        return self.tasks.task("test", 0, seed=self.seed)

    def _tuned_on_validation(
        self, scores_at: Callable[[float, str], Tensor], options: tuple[float, ...]
    ) -> Tensor:
        sign = -1 if self._is_higher_better() else 1
        badness = [(sign * scores_at(o, "val").mean()).nan_to_num(torch.inf) for o in options]
        return scores_at(options[int(torch.stack(badness).argmin())], "test")

    def _each(self, score: Callable[[Task], Tensor], split: str = "test") -> Tensor:
        return torch.stack(self._rows(score, split)).double()

    def _rows(self, score: Callable[[Task], Any], split: str) -> list[Any]:
        def score_share(numbers: range, advance: Callable[[int], None]) -> list[Any]:
            rows = []
            for batch in batches_of(self.tasks, split, numbers, self.seed):
                for task in batch.unbind() if isinstance(batch, Task) else batch:
                    rows.append(score(task))
                    advance(1)
            return rows

        shares = shared_among_ranks(score_share, self._count(split), self.report)
        return [row for share in shares for row in share]


def paired_differences(
    own: Tensor, others: dict[str, Tensor], groups: Tensor | None, *, is_higher_better: bool
) -> dict[str, Any]:
    def summary(scores: Tensor) -> dict[str, Any]:
        found = estimate(scores.unsqueeze(1), groups)
        return {"mean": found.mean, "ci95": found.ci95}

    def merit(name: str) -> float:
        mean: Any = against[name]["mean"]  # over the groups, as it is shown
        return -math.inf if math.isnan(mean) else mean if is_higher_better else -mean

    against = {n: summary(s) | {"difference": summary(own - s)} for n, s in others.items()}
    return {"meta_learned": summary(own), "best_other": max(against, key=merit), "against": against}


def _scores(
    algorithm: Algorithm, named_weights: Callable[[Task], dict[str, Weights]], task: Task
) -> dict[str, Tensor]:
    task, scores = placed_task(algorithm, task), {}
    with evaluating(algorithm), in_task(task):
        for name, weights in named_weights(task).items():
            prediction = scores_in(algorithm.predict(task.query_x, weights))
            if task.ways and are_labels(task.query_y) and task.support_y.max() < task.ways:
                prediction = prediction[:, : task.ways]
            share = task.target.metrics(prediction, task.query_y).get("accuracy")
            scores[name] = (F.mse_loss(prediction, task.query_y) if share is None else share).cpu()
    return scores


def as_text(comparison: dict[str, Any]) -> str:
    is_higher_better = comparison["metric"] != "squared_error"
    form = ".1%" if comparison["metric"] == "accuracy" else ".4g"

    def figure(found: dict[str, Any], sign: str = "") -> str:
        interval = "" if found["ci95"] is None else f" +/- {found['ci95']:{form.replace('4', '3')}}"
        return f"{found['mean']:{sign}{form}}{interval}"

    def verdict(difference: dict[str, Any]) -> str:
        if not math.isfinite(difference["mean"]):
            return "one of the two diverged"
        if difference["ci95"] is None or not abs(difference["mean"]) > difference["ci95"]:
            return "no clear difference"
        is_better = (difference["mean"] > 0) == is_higher_better
        return f"meta-learning is {'better' if is_better else 'worse'}"

    metric = comparison["metric"].replace("_", " ")
    rows = [("meta-learned", figure(comparison["meta_learned"]), "", "")]
    names = {name: name.replace("_", " ") for name in comparison["against"]}
    if comparison.get("on_frozen_features"):
        names["nearest_centroid"] = "class means"
    for name, other in comparison["against"].items():
        # A task's labels are arbitrary, so a model that has not seen them can only guess.
        is_chance = name == "no_adaptation" and comparison["has_shuffled_labels"]
        outcome = "this is chance" if is_chance else verdict(other["difference"])
        difference = figure(other["difference"], "+")
        rows.append((names[name], figure(other), difference, outcome))
    width = max(22, *(len(cell) + 2 for row in rows for cell in row[1:3]))
    lines = [
        f"{'On the same test tasks':<24}{metric:<{width}}meta-learned minus this (95% interval)",
        *(f"{a:<24}{b:<{width}}{c:<{width}}{d}".rstrip() for a, b, c, d in rows),
    ]
    best = comparison["best_other"]
    lines.append(
        f"Against the best of the others, {names[best]}: "
        f"{verdict(comparison['against'][best]['difference'])}."
    )
    return "\n".join(lines)
