"""Prototypical networks (Snell, Swersky and Zemel, 2017; arXiv:1703.05175)."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn import Algorithm, Outcome, Task


class ProtoNet(Algorithm):
    """Scores a query by its squared distance from the mean features of each class.

    That is a linear head, with a row for each of the task's classes. With ``norm="tracked"`` or
    ``"running"``, training normalises a whole episode together, as in the paper, while evaluation
    uses the running statistics.

    Args:
        scale: A factor on the distances. The paper has none.
        learn_scale: Meta-learn that factor.
        freeze: Patterns of the parameters that do not train.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        scale: float = 1.0,
        learn_scale: bool = False,
        freeze: Sequence[str] = (),
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.find_head().require_linear(with_bias=True)
        self.scale = self.find_head().make_scale(scale, learn_scale)
        self.freeze_parameters(freeze)

    def adapt(
        self, x: Any, y: Any, *, steps: int | None = None, ways: int | None = None
    ) -> dict[str, Tensor]:
        head = self.find_head()
        ways = head.count_classes(y, ways)
        blank = dict(self.model.named_parameters()) | head.zeros(ways)
        if steps == 0:
            return blank
        features = head.features(lambda: self.loss(blank, x, y))
        return blank | head.nearest_mean(features, y, ways, self.scale())

    def training_objective(self, task: Task) -> Outcome:
        # The single pass bypasses adapt, so a subclass with its own adapt cannot use it.
        is_plain = isinstance(task.support_x, Tensor) and type(self).adapt is ProtoNet.adapt
        if self.norm not in ("running", "tracked") or not is_plain:
            return super().training_objective(task)
        head, y = self.find_head(), task.support_y
        ways = head.count_classes(y, task.ways)

        def score_by_prototypes(features: Tensor) -> Tensor:
            features = features.to(head.layer.weight.dtype)
            support, queries = features.split([len(y), len(features) - len(y)])
            return F.linear(queries, *head.nearest_mean(support, y, ways, self.scale()).values())

        episode = torch.cat([task.support_x, task.query_x])
        with head.replaced_by(score_by_prototypes):
            own = dict[str, Tensor](self.model.named_parameters())
            outcome = self.score_as_one_batch(own, episode, task.query_y)
        return outcome or super().training_objective(task)
