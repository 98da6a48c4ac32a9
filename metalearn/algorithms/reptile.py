"""Reptile (Nichol, Achiam and Schulman, 2018; arXiv:1803.02999)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import require_count
from metalearn.core.randomness import keyed, next_key
from metalearn.core.task import Task
from metalearn.core.trees import map_tensors, tensors_in
from metalearn.core.weights import Weights
from metalearn.learner.gradient_based import Descent, refuse_options
from metalearn.learner.outcome import Outcome
from metalearn.learner.surrogate import adapted_without_graph, with_gradient


class Reptile(Descent):
    """Moves the initial weights towards the adapted ones: the meta-gradient is their difference.

    The queries serve only for the logged loss. The inner rule starts afresh for each task.

    Args:
        rule: By default Adam without momentum, as in the paper.
        batch_size: Take each step on so many support examples, without replacement.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        lr: float = 0.001,
        steps: int = 5,
        rule: Any = "adam",
        rule_options: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> None:
        unused = "first_order", "truncate", "learn_rates"
        refuse_options("Reptile", options, *unused, because="differentiates no step")
        only_moves = "learns only what adapts; freeze keeps weights out of both loops"
        refuse_options("Reptile", options, "adapt", because=only_moves)
        if batch_size is not None:
            require_count("batch_size", batch_size)
        if rule == "adam":
            rule_options = {"betas": (0.0, 0.999), **(rule_options or {})}
        options |= {"lr": lr, "steps": steps, "rule": rule, "rule_options": rule_options}
        super().__init__(model, first_order=True, **options)
        self.batch_size = batch_size

    def adapt(
        self, x: Any, y: Any, *, steps: int | None = None, ways: int | None = None
    ) -> Weights:
        example = next(tensors_in((x, y)))
        if self.batch_size is None or self.batch_size >= len(example):
            return self._descend(x, y, steps)
        steps = self.default_steps() if steps is None else steps
        batches = _batches(len(example), self.batch_size, steps, example.device)

        def on_batch(weights: Weights, step: int) -> Tensor:
            return self._support_loss(weights, *map_tensors(lambda t: t[batches[step]], (x, y)))

        return self._descend(x, y, steps, loss_at=on_batch)

    def objective(self, task: Task) -> Outcome:
        start, end = self._adapting(), adapted_without_graph(self, task)
        difference = {name: start[name] - end[name] for name in start}
        return Outcome(
            losses={"loss": with_gradient(start, difference, "Reptile")},
            metrics=self.score(end, task.query_x, task.query_y).metrics,
            buffers=self._running_statistics(end, task),
        )


def _batches(count: int, size: int, steps: int, device: torch.device) -> list[Tensor]:
    batches: list[Tensor] = []
    key = next_key()
    with keyed(0 if key is None else key):
        while len(batches) < steps:
            order = torch.rand(count, device=device).argsort(stable=True)
            # Copies, since a view would carry its place into each step's compiled code.
            batches += [batch.clone() for batch in order.split(size)[: count // size]]
    return batches
