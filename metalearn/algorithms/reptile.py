"""Reptile (Nichol, Achiam and Schulman, 2018; arXiv:1803.02999)."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from metalearn import GradientBased, Outcome, Task
from metalearn.nn import stop_gradient

_constant = partial(stop_gradient, name="Reptile")


class Reptile(GradientBased):
    """Moves the initial weights towards the adapted ones: the meta-gradient is their difference.

    The queries serve only for the logged loss. The inner rule starts afresh for each task, and is
    by default Adam without momentum, as in the paper. ``algorithm=reptile`` has a rate of 0.01 and
    tests with 10 steps, where the paper has 0.001 and 50.
    """

    unsupported_arguments = dict.fromkeys(
        ("first_order", "truncate", "learn_rates", "learn_options"),
        "it does not differentiate through the steps",
    ) | {"adapt": "it learns only the weights that adapt; freeze keeps weights out of both loops"}

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        lr: float = 0.001,
        steps: int = 5,
        rule: object = "adam",
        rule_options: Mapping[str, object] | None = None,
        **options: Any,
    ) -> None:
        if rule == "adam":
            rule_options = {"betas": (0.0, 0.999), **(rule_options or {})}
        options |= {"lr": lr, "steps": steps, "rule": rule, "rule_options": rule_options}
        super().__init__(model, first_order=True, **options)

    def training_objective(self, task: Task) -> Outcome:
        with torch.no_grad():
            end = self.adapt_to(task)
        outcome = self.score_queries(end, task)
        # The value is the query loss. Each term adds zero to it, and start - end to its gradient.
        objective = _constant(outcome.metrics["loss"])
        for name, start in self.adapting_parameters().items():
            difference = _constant(start - end[name])
            objective = objective + ((start - _constant(start)) * difference.conj()).sum().real
        return replace(outcome, losses={"loss": objective})
