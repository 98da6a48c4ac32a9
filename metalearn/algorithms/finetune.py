"""The baseline without meta-learning (as in Chen and others, 2019; arXiv:1904.04232)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_count
from metalearn.core.task import Task
from metalearn.core.weights import Weights
from metalearn.learner.gradient_based import Descent, refuse_options
from metalearn.learner.heads import Head, class_count, has_classes
from metalearn.learner.outcome import Outcome
from metalearn.learner.surrogate import adapted_without_graph


class FineTune(Descent):
    """Trains in the ordinary way, on all examples of all tasks, and fine-tunes on a support set.

    In training mode, ``steps`` serve only for the logged loss.

    Args:
        classes: The number of classes in the data set. Training tells them all apart, by the ids
            in a task's ``extras["classes"]``, and fine-tuning starts from a new head of zeros.
            Without it, the model's own head is trained on the targets as they are.
    """

    def __init__(
        self, model: torch.nn.Module, *, classes: int | None = None, **options: Any
    ) -> None:
        unused = "first_order", "truncate", "learn_rates"
        refuse_options("FineTune", options, *unused, because="differentiates no step")
        super().__init__(model, first_order=True, **options)
        self.classifier = None
        if classes is not None:
            require_count("classes", classes, minimum=2)
            self._head = Head.of(model, "FineTune")
            layer = self._head.layer
            self.classifier = torch.nn.Linear(layer.in_features, classes).to(layer.weight)

    def adapt(
        self, x: Any, y: Any, *, steps: int | None = None, ways: int | None = None
    ) -> Weights:
        if self.classifier is None:
            return self._descend(x, y, steps)
        head = self._head.zeros(class_count(y, ways, "FineTune with classes"))
        return self._descend(x, y, steps, start={n: w.requires_grad_() for n, w in head.items()})

    def objective(self, task: Task) -> Outcome:
        tuned, own = adapted_without_graph(self, task), dict(self.model.named_parameters())
        ids = self._class_ids(task)
        head = {} if self.classifier is None else self._head.weights(*self.classifier.parameters())
        support, query = (
            self.score(own | head, x, y if ids is None else ids[y]).losses
            for x, y in ((task.support_x, task.support_y), (task.query_x, task.query_y))
        )
        return Outcome(
            losses={name: (support[name] + query[name]) / 2 for name in query},
            metrics=self.score(tuned, task.query_x, task.query_y).metrics,
            buffers=self._running_statistics(own | head, task),
        )

    def _class_ids(self, task: Task) -> Tensor | None:
        ids = task.extras.get("classes") if isinstance(task.extras, Mapping) else None
        if self.classifier is None and ids is not None and has_classes(task.support_y):
            raise InputError(
                "These tasks shuffle their labels, so ordinary training needs the data set's own. "
                "Give FineTune classes=, the number of classes in the data set."
            )
        if self.classifier is not None and ids is None:
            raise InputError(
                "FineTune with classes needs extras['classes'] in each task: the data set's id for "
                "each label. Add it, or leave classes out if a label means the same in all tasks."
            )
        return None if self.classifier is None else ids
