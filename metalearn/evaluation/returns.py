"""Comparing policies by their returns, each from its own episodes on the same test tasks."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from metalearn.evaluation.comparison import Comparison, paired_differences
from metalearn.evaluation.estimates import Scores
from metalearn.evaluation.evaluator import Evaluator
from metalearn.learner.algorithm import Algorithm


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

    def with_ablations(
        self, algorithm: Algorithm, test: Scores
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return test["return"][:, -1], {"no_adaptation": test["return"][:, 0]}

    def paired(self, own: Tensor, others: dict[str, Tensor], test: Scores) -> dict[str, Any]:
        found = paired_differences(own, others, None, is_higher_better=True)
        return {"metric": "return", "has_shuffled_labels": False, **found}

    def _is_higher_better(self) -> bool:
        return True
