"""Prototypical networks (Snell, Swersky and Zemel, 2017; arXiv:1703.05175)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.patterns import freeze_matching
from metalearn.core.task import Task
from metalearn.core.weights import Weights
from metalearn.learner import normalization
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.heads import Head, Scale, class_count, prototype_head
from metalearn.learner.losses import scores_in
from metalearn.learner.outcome import Outcome, outcome_of
from metalearn.nn.batch_norm import batch_norms, recording_inputs


class ProtoNet(Algorithm):
    """Scores a query by its squared distance from the mean features of each class.

    That is a linear head, with a row for each of the task's classes. With ``norm="tracked"`` or
    ``"running"`` the objective normalises a whole episode together, as in the paper, while
    evaluation uses the running statistics.

    Args:
        scale, learn_scale: A factor on the distances. The paper has none.
        freeze: Patterns of parameters that do not train.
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
        self._head = Head.of(model, "ProtoNet", with_bias=True)
        self.scale = Scale(scale, learn_scale, self._head.layer.weight)
        freeze_matching(model, freeze)

    def adapt(
        self, x: Any, y: Any, *, steps: int | None = None, ways: int | None = None
    ) -> Weights:
        ways = class_count(y, ways, "ProtoNet")
        blank = dict(self.model.named_parameters()) | self._head.zeros(ways)
        if steps == 0:
            return blank
        features = self._head.features(lambda: self.loss(blank, x, y))
        return blank | self._head.weights(*prototype_head(features, y, ways, self.scale()))

    def objective(self, task: Task) -> Outcome:
        is_plain = isinstance(task.support_x, Tensor) and self._loss is not None
        if self.norm in normalization.UPDATING and is_plain:
            return self._on_whole_episode(task)
        return super().objective(task)

    def _on_whole_episode(self, task: Task) -> Outcome:
        assert self._loss is not None
        y, ways = task.support_y, class_count(task.support_y, task.ways, "ProtoNet")
        own = dict(self.model.named_parameters())
        episode = torch.cat([task.support_x, task.query_x])

        def by_prototypes(layer: torch.nn.Module, args: Any, output: Tensor) -> Tensor:
            support, queries = (
                args[0].to(self._head.layer.weight.dtype).split([len(y), len(args[0]) - len(y)])
            )
            return F.linear(queries, *prototype_head(support, y, ways, self.scale()))

        with (
            self._head.layer.register_forward_hook(by_prototypes),
            recording_inputs(batch_norms(self.model)) as inputs,
        ):
            output = normalization.run_model(self.model, "transductive", own, episode)
        outcome = outcome_of(self._loss(output, task.query_y), scores_in(output), task.query_y)
        return replace(outcome, buffers=normalization.updated_buffers(self.model, inputs, own))
