"""Was meta-learning worth it? The same test tasks, scored by other means too."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.algorithms.protomaml import ProtoMAML
from metalearn.core.task import Task
from metalearn.core.weights import Weights
from metalearn.evaluation import baselines
from metalearn.evaluation.estimates import Scores, estimate
from metalearn.evaluation.evaluator import batches_of, evaluating, placed_task
from metalearn.execution.ranks import from_every_rank, own_share
from metalearn.learner.algorithm import Algorithm, inside
from metalearn.learner.heads import Head
from metalearn.learner.losses import accuracy, scores_in
from metalearn.tasks import TaskSource

_TASKS_TO_TUNE_ON = 50
_RIDGES = (1e-3, 1e-2, 1e-1, 1.0, 10.0, 100.0)
_RATE_FACTORS = (0.1, 1 / 3, 1.0, 3.0, 10.0)


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Scores are accuracies, or squared errors in the target's own units."""

    tasks: TaskSource
    test_tasks: int
    val_tasks: int
    seed: int

    def of_algorithm(self, algorithm: Algorithm, split: str = "test") -> Tensor:
        def adapted(task: Task) -> Weights:
            return algorithm.adapt(task.support_x, task.support_y, ways=task.ways)

        return self._each(partial(_score, algorithm, adapted), split)

    def with_best_rate(self, algorithm: Any) -> Tensor:
        """A baseline gets the inner rate that suits it best on validation tasks."""
        if not isinstance(getattr(algorithm, "lr", None), int | float):
            return self.of_algorithm(algorithm)
        own = algorithm.lr

        def at_rate(factor: float, split: str) -> Tensor:
            algorithm.lr = own * factor
            try:
                return self.of_algorithm(algorithm, split)
            finally:
                algorithm.lr = own

        return self._tuned(at_rate, _RATE_FACTORS)

    def without_adaptation(self, algorithm: Algorithm) -> dict[str, Tensor]:
        def at_step_0(task: Task) -> Weights:
            return algorithm.adapt(task.support_x, task.support_y, ways=task.ways, steps=0)

        def with_blank_head(task: Task) -> Weights:
            return at_step_0(task) | Head.of(algorithm.model, "ProtoMAML").zeros(task.ways or 1)

        starts = {"no_adaptation": at_step_0}
        if isinstance(algorithm, ProtoMAML):  # its step 0 has seen the support set
            starts = {"no_adaptation": with_blank_head, "no_inner_steps": at_step_0}
        return {
            name: self._each(partial(_score, algorithm, start)) for name, start in starts.items()
        }

    def of_simple_learners(self) -> dict[str, Tensor]:
        example = self._example()
        if not (isinstance(example.support_x, Tensor) and isinstance(example.support_y, Tensor)):
            return {}
        if example.ways is not None:
            return {"nearest_centroid": self._each(baselines.nearest_centroid)}

        def ridge(strength: float, split: str) -> Tensor:
            return self._each(partial(baselines.ridge, strength=strength), split)

        found = {"ridge": self._tuned(ridge, _RIDGES)}
        if isinstance(example.extras, dict) and "order" in example.extras:
            found["straight_line"] = self._each(baselines.straight_line)
        return found

    def paired(self, own: Tensor, others: dict[str, Tensor], test: Scores) -> dict[str, Any]:
        """Each ``difference`` is the meta-learned model's score minus the other's."""
        has_classes, groups = self._example().ways is not None, test.get("group")
        declared = self.tasks.make_input_format()
        unit = 1 if declared is None or has_classes else declared.target_scale**2

        def summary(scores: Tensor) -> dict[str, Any]:
            found = estimate(unit * scores.unsqueeze(1), groups)
            return {"mean": found.mean, "ci95": found.ci95}

        return {
            "metric": "accuracy" if has_classes else "squared_error",
            "meta_learned": summary(own),
            "against": {
                n: summary(s) | {"difference": summary(own - s)} for n, s in others.items()
            },
        }

    def _example(self) -> Task:
        return self.tasks.task("test", 0, seed=self.seed)

    def _tuned(
        self, scores_at: Callable[[float, str], Tensor], options: tuple[float, ...]
    ) -> Tensor:
        sign = 1 if self._example().ways is None else -1
        badness = [(sign * scores_at(o, "val").mean()).nan_to_num(torch.inf) for o in options]
        return scores_at(options[int(torch.stack(badness).argmin())], "test")

    def _each(self, score: Callable[[Task], Tensor], split: str = "test") -> Tensor:
        shares = from_every_rank([score(task).item() for task in self._own_tasks(split)])
        return torch.tensor([value for share in shares for value in share], dtype=torch.float64)

    def _own_tasks(self, split: str) -> Iterator[Task]:
        count = self.test_tasks if split == "test" else min(self.val_tasks, _TASKS_TO_TUNE_ON)
        for batch in batches_of(self.tasks, split, own_share(range(count)), self.seed):
            yield from batch.unbind() if isinstance(batch, Task) else batch


def _score(algorithm: Algorithm, weights_for: Callable[[Task], Weights], task: Task) -> Tensor:
    task = placed_task(algorithm, task)
    with evaluating(algorithm), inside(task):
        prediction = scores_in(algorithm.predict(task.query_x, weights_for(task)))
    share = accuracy(prediction, task.query_y)
    return F.mse_loss(prediction, task.query_y) if share is None else share


def as_text(comparison: dict[str, Any]) -> str:
    is_accuracy = comparison["metric"] == "accuracy"
    form = ".1%" if is_accuracy else ".4g"

    def figure(found: dict[str, Any], sign: str = "") -> str:
        interval = "" if found["ci95"] is None else f" +/- {found['ci95']:{form.replace('4', '3')}}"
        return f"{found['mean']:{sign}{form}}{interval}"

    def verdict(difference: dict[str, Any]) -> str:
        if not math.isfinite(difference["mean"]):
            return "one of the two diverged"
        if difference["ci95"] is None or not abs(difference["mean"]) > difference["ci95"]:
            return "no clear difference"
        return (
            f"meta-learning is {'better' if (difference['mean'] > 0) == is_accuracy else 'worse'}"
        )

    lines = [
        f"{'On the same test tasks':<24}{comparison['metric'].replace('_', ' '):<22}"
        "meta-learned minus this (95% interval)",
        f"{'meta-learned':<24}{figure(comparison['meta_learned'])}",
    ]
    for name, other in comparison["against"].items():
        difference = f"{figure(other['difference'], '+'):<22}{verdict(other['difference'])}"
        lines.append(f"{name.replace('_', ' '):<24}{figure(other):<22}{difference}")
    return "\n".join(lines)
