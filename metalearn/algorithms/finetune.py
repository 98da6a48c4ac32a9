"""The baseline without meta-learning: ordinary training, and then fine-tuning.

Chen and others (2019; arXiv:1904.04232) train in this way too, but their baseline then freezes the
body and fits only a new head. Here every weight is fine-tuned, unless ``adapt`` names fewer.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from metalearn import GradientBased, InputError, Outcome, SupportSet, Task


class FineTune(GradientBased):
    """Trains in the ordinary way, on all examples of all tasks, and fine-tunes on a support set.

    In training mode, ``steps`` serve only for the logged loss.

    Args:
        classes: The number of classes in the data set. Training tells them all apart, by the ids
            in a task's ``extras["classes"]``, and fine-tuning starts from a new head of zeros.
            Without it, the model's own head is trained on the targets as they are.
    """

    unsupported_arguments: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("first_order", "truncate", "learn_rates", "learn_options"),
        "it does not differentiate through the steps",
    )

    def __init__(
        self, model: torch.nn.Module, *, classes: int | None = None, **options: Any
    ) -> None:
        super().__init__(model, first_order=True, **options)
        self.classifier = None
        if classes is not None:
            self.require_arguments("count", classes=classes)
            if classes < 2:
                raise InputError(f"classes must be 2 or more, not {classes}.")
            head = self.find_head()
            head.require_linear(with_bias=False)
            self.classifier = torch.nn.Linear(head.layer.in_features, classes).to(head.layer.weight)

    def starting_weights(self, support: SupportSet) -> dict[str, Tensor]:
        weights = super().starting_weights(support)
        if self.classifier is None:
            return weights
        head = self.find_head()
        zeros = head.zeros(head.count_classes(support.y, support.ways))
        return weights | {name: weight.requires_grad_() for name, weight in zeros.items()}

    def training_objective(self, task: Task) -> Outcome:
        with torch.no_grad():
            tuned = self.adapt_to(task)
        weights: dict[str, Tensor] = dict(self.model.named_parameters())
        ids = task.extras.get("classes") if isinstance(task.extras, Mapping) else None
        support_y, query_y, options = task.support_y, task.query_y, dict[str, Any]()
        if self.classifier is not None:
            if ids is None:
                raise InputError(
                    "FineTune with classes needs extras['classes'] in each task: the data set's id "
                    "for each label. Add it, or leave classes out if all tasks share their labels."
                )
            rows, support_y = task.target.in_shared_head(support_y, ids)
            query_y = task.target.in_shared_head(query_y, ids)[1]
            weight, bias = (parameter[rows] for parameter in self.classifier.parameters())
            if weight.shape == self.find_head().layer.weight.shape:
                options["ways"] = len(weight)  # or it would be cut to the ways
            weights |= self.find_head().weights(weight, bias)
        elif ids is not None and task.target.has_probabilities:
            raise InputError(
                "These tasks shuffle their labels, so ordinary training needs the data set's "
                "own. Set FineTune's argument classes to the number of classes in the data set."
            )
        support, query = (
            self.score(weights, x, y, **options).losses
            for x, y in ((task.support_x, support_y), (task.query_x, query_y))
        )
        return Outcome(
            losses={name: (support[name] + query[name]) / 2 for name in query},
            metrics=self.score(tuned, task.query_x, task.query_y).metrics,
            buffers=self.updated_statistics(weights, task),
        )
