"""Comparing a meta-learned algorithm with baselines, on the same test tasks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.kernels import in_task
from metalearn.core.targets import Target
from metalearn.core.targets.base import (
    BaselineInputs,
    Examples,
)
from metalearn.core.task import Task
from metalearn.core.trees import Batch, Weights
from metalearn.evaluation.estimates import GROUP, Scores, estimate
from metalearn.evaluation.evaluator import Evaluator, batches_of
from metalearn.evaluation.pooled import pooled_baselines
from metalearn.execution.ranks import Report, shared_among_ranks
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import scores_in
from metalearn.learner.placement import evaluating, placed_task
from metalearn.tasks import Table, TaskSource
from metalearn.tasks.tables.format import TableFormat

_TASKS_TO_TUNE_ON = 50
_RATE_FACTORS = (0.1, 1 / 3, 1.0, 3.0, 10.0)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Scores are each test task's ``Target.comparison_score``, in the user's units.

    Attributes:
        test: The meta-learned algorithm's metrics on the test tasks.
    """

    tasks: TaskSource
    test: Scores
    test_tasks: int
    val_tasks: int
    seed: int
    report: Report

    def of_algorithm(self, algorithm: Algorithm, split: str = "test") -> Tensor:
        def score(task: Task) -> Tensor:
            return self._scores(algorithm, lambda own, task: {"": own.adapt_to(task)}, task)[""]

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

        best = min(_RATE_FACTORS, key=lambda factor: self._badness(at_rate(factor, "val")))
        return at_rate(best, "test")

    def with_ablations(self, algorithm: Algorithm) -> tuple[Tensor, dict[str, Tensor]]:
        """The algorithm's scores, and those without adaptation or any other part that it names."""
        own = self.of_algorithm(algorithm)
        score = partial(self._scores, algorithm, lambda own, task: own.ablation_weights(task))
        rows = self._rows(score, "test")
        return own, {name: torch.stack([row[name] for row in rows]).double() for name in rows[0]}

    def of_simple_learners(self) -> dict[str, Tensor]:
        example = self._example()
        if not isinstance(example.support_x, Tensor):
            return {}
        found = self._of_baselines("inputs", lambda task: (task.support_x, task.query_x))
        if isinstance(example.extras, dict) and "order" in example.extras:
            found |= self._of_baselines(
                "order", lambda task: task.extras["order"].tensor_split([len(task.support_y)])
            )
        return found

    def of_pooled_models(self, table: Table) -> dict[str, Tensor]:
        def drawn(split: str, count: int) -> list[Task]:
            return [table.task(split, number, seed=self.seed) for number in range(count)]

        return pooled_baselines(table, drawn("val", self.val_tasks), drawn("test", self.test_tasks))

    def on_frozen_features(self, algorithm: Algorithm, pool: torch.nn.Module) -> dict[str, Tensor]:
        """The baselines on what ``pool`` returns, scaled to length 1."""

        def features(x: Batch) -> Tensor:
            seen: list[Tensor] = []
            hook = pool.register_forward_hook(lambda *call: seen.append(call[-1]))
            with hook, evaluating(algorithm) as evaluated:
                evaluated.predict(x, dict(evaluated.model.named_parameters()))
            return F.normalize(seen[0].flatten(1).cpu().double())

        def both(task: Task) -> tuple[Tensor, Tensor]:
            placed = placed_task(algorithm, task)
            return features(placed.support_x), features(placed.query_x)

        return self._of_baselines("features", both)

    def paired(self, own: Tensor, others: dict[str, Tensor]) -> dict[str, Any]:
        """Each ``difference`` is the meta-learned model's score minus the other's."""
        declared, groups = self.tasks.make_input_format(), self.test.get(GROUP)
        # A column of labels has the scale 1.
        unit = declared.targets[0].scale ** 2 if isinstance(declared, TableFormat) else 1
        extras, scaled = self._example().extras, {n: unit * s for n, s in others.items()}
        return {
            "metric": self._target.comparison_metric,
            "has_shuffled_labels": isinstance(extras, dict) and "classes" in extras,
            **paired_differences(
                unit * own, scaled, groups, is_higher_better=self._is_higher_better()
            ),
        }

    @cached_property
    def _target(self) -> Target:
        return self._example().target.reported(self.test)

    def _is_higher_better(self) -> bool:
        return self._target.is_higher_better

    def _scores(
        self,
        algorithm: Algorithm,
        named_weights: Callable[[Algorithm, Task], dict[str, Weights]],
        task: Task,
    ) -> dict[str, Tensor]:
        task, scores = placed_task(algorithm, task), {}
        with evaluating(algorithm) as algorithm, in_task(task):
            for name, weights in named_weights(algorithm, task).items():
                outputs = scores_in(algorithm.predict(task.query_x, weights))
                scores[name] = task.target.comparison_score(outputs, task.query_y).cpu()
        return scores

    def _of_baselines(
        self, kind: BaselineInputs, inputs_of: Callable[[Task], Sequence[Tensor]]
    ) -> dict[str, Tensor]:
        """The test scores of the target's baselines, each with its best option on validation tasks.

        ``inputs_of`` returns a task's support and query inputs. It may be slow, so it runs once
        for all the baselines and their options.
        """
        y = self._example().support_y
        baselines = self._target.baselines(kind, y) if isinstance(y, Tensor) else {}

        def scores(tried: list[tuple[str, float]], split: str) -> Tensor:
            def row(task: Task) -> Tensor:
                support, query = (x.reshape(len(x), -1).double() for x in inputs_of(task))
                examples = Examples(support, task.support_y, query, task.query_y)
                return torch.stack([baselines[n].score(examples, option) for n, option in tried])

            return self._each(row, split).T if tried else torch.empty(0, 0)

        tried = [(n, o) for n, b in baselines.items() if len(b.options) > 1 for o in b.options]
        badness = dict(zip(tried, map(self._badness, scores(tried, "val")), strict=True))
        best = [
            min(((name, option) for option in b.options), key=lambda pair: badness.get(pair, 0))
            for name, b in baselines.items()
        ]
        return dict(zip(baselines, scores(best, "test"), strict=True))

    def _badness(self, scores: Tensor) -> float:
        sign = -1 if self._is_higher_better() else 1
        return (sign * scores.mean()).nan_to_num(torch.inf).item()

    def _count(self, split: str) -> int:
        wanted = self.test_tasks if split == "test" else min(self.val_tasks, _TASKS_TO_TUNE_ON)
        return self.tasks.count_tasks(split, wanted)

    def _example(self) -> Task:
        return self.tasks.task("test", 0, seed=self.seed)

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


@dataclass(frozen=True, kw_only=True)
class ReturnComparison(Comparison):
    """``tasks`` are environments, and scores are returns after adaptation."""

    def of_algorithm(self, algorithm: Algorithm, split: str = "test") -> Tensor:
        evaluator = Evaluator(
            algorithm, steps=None, execution="loop", chunk_size=None, expected_tasks=1
        )
        source, count = algorithm.bind_tasks(self.tasks), self._count(split)
        scores = evaluator.scores_over_ranks(source, split, count, self.seed, self.report)
        return scores["return"][:, -1]

    def with_ablations(self, algorithm: Algorithm) -> tuple[Tensor, dict[str, Tensor]]:
        returns = self.test["return"]
        return returns[:, -1], {"no_adaptation": returns[:, 0]}

    def paired(self, own: Tensor, others: dict[str, Tensor]) -> dict[str, Any]:
        found = paired_differences(own, others, None, is_higher_better=True)
        return {"metric": "return", "has_shuffled_labels": False, **found}

    def _is_higher_better(self) -> bool:
        return True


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
