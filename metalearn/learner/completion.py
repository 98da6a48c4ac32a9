"""What the framework adds around a subclass's ``adapt`` and ``objective``.

``algorithm`` is an ``Algorithm`` throughout. That class imports this module, so it is not named.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from metalearn.core.errors import InputError
from metalearn.core.parameters import masked, masks_of
from metalearn.core.randomness import in_task
from metalearn.core.scope import (
    StatefulCalls,
    autograd_enabled,
    current_scope,
    scope_with,
    usable_by_autograd,
    wants_graph,
    with_extras,
)
from metalearn.core.task import Task, are_labels
from metalearn.core.trees import Weights, map_tensors
from metalearn.learner.layer_state import advanced_buffers
from metalearn.learner.losses import Outcome
from metalearn.learner.normalization import support_statistics, uses_batch_statistics
from metalearn.learner.subclassing import Method


class Adaptation:
    """One outermost call of an algorithm's ``adapt``.

    Attributes:
        options: The keyword arguments to call it with.
    """

    def __init__(self, algorithm: Any, options: dict[str, Any], task: Task | None) -> None:
        takes_no_step = options.get("steps") is None and algorithm.default_steps() == 0
        self.options = options | {"steps": 0} if takes_no_step else options
        self._algorithm, self._task, self._masks = algorithm, task, masks_of(algorithm.model)
        self._outer, self._keep_graph = current_scope(), wants_graph()
        # Another algorithm's adapt may start from the result, and reads requires_grad to do so.
        self._may_adapt_further = bool(self._outer.adapting) and torch.is_grad_enabled()

    @contextmanager
    def running(self, x: Any, y: Any) -> Iterator[tuple[Any, Any]]:
        """Turn autograd on, enter the task, and yield the support set in a form that it can use."""
        adapting = *self._outer.adapting, self._algorithm
        ways = self.options.get("ways") if are_labels(y) else None
        changes = {"adapting": adapting, "masks": self._masks, "keep_graph": self._keep_graph}
        with (
            autograd_enabled(),
            in_task(self._task),
            scope_with(ways=ways, **changes),
        ):
            yield map_tensors(usable_by_autograd, (x, y))

    def complete(self, weights: Weights, x: Any, y: Any) -> Weights:
        """Apply the masks, add support statistics, and drop a graph that nobody wants."""
        weights = with_statistics(self._algorithm, masked(dict(weights), self._masks), x, y)
        if self._keep_graph or self._may_adapt_further:
            return weights
        # A caller outside a task may keep the result, so the next outer step must not change it.
        may_be_kept = self._outer.task is None
        trained = (p for p in self._algorithm.parameters() if p.requires_grad)
        own = {parameter.data_ptr() for parameter in trained} if may_be_kept else set()
        return {
            name: weight.detach().clone() if own and weight.data_ptr() in own else weight.detach()
            for name, weight in weights.items()
        }


def with_statistics(algorithm: Any, weights: Weights, x: Any, y: Any) -> Weights:
    """With ``norm="support"``, add the support set's statistics if they are not there yet."""
    if algorithm.norm != "support" or not uses_batch_statistics(
        algorithm.model, "support", weights
    ):
        return weights
    # Through the objective, which may prepare the input before it calls the model.
    return weights | support_statistics(algorithm.model, partial(algorithm.score, weights, x, y))


def complete_adapt(adapt: Method) -> Method:
    """Make a direct call of ``adapt`` as complete as one through ``adapt_to``."""

    def wrapped_adapt(self: Any, x: Any, y: Any, *, extras: Any = None, **options: Any) -> Weights:
        with with_extras(extras):
            if self in current_scope().adapting:  # through adapt_to, or super().adapt
                return adapt(self, x, y, **options)
            adaptation = Adaptation(self, options, None)
            with adaptation.running(x, y) as (x, y):
                return adaptation.complete(adapt(self, x, y, **adaptation.options), x, y)

    return wrapped_adapt


def complete_objective(objective: Method) -> Method:
    """Make ``objective`` enter its task, and advance the state of the model's layers."""

    def wrapped_objective(self: Any, task: Task) -> Outcome:
        is_outermost = current_scope().stateful_calls is None
        calls: StatefulCalls = {}
        with in_task(task):
            with scope_with(stateful_calls=calls) if is_outermost else nullcontext():
                outcome = objective(self, task)
            if not isinstance(outcome, Outcome) or "loss" not in outcome.metrics:
                raise InputError(
                    f"{type(self).__name__}.objective must return "
                    "Outcome(losses={...}, metrics={'loss': query_loss})."
                )
            if calls and self.training:
                return replace(outcome, buffers=advanced_buffers(self, calls) | outcome.buffers)
        return outcome

    return wrapped_objective
