"""What every algorithm shares."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from metalearn.core.context_variables import setting
from metalearn.core.errors import GradientError, InputError, listing
from metalearn.core.masks import masked, masks_of
from metalearn.core.randomness import keyed
from metalearn.core.task import Task
from metalearn.core.trees import map_tensors
from metalearn.core.weights import Weights
from metalearn.inner.context import autograd_enabled, requesting, requests, usable_by_autograd
from metalearn.learner import normalization
from metalearn.learner.bound_model import BoundModel
from metalearn.learner.heads import Head
from metalearn.learner.losses import (
    Loss,
    Objective,
    RefuseBroadcast,
    require_score_for_each_class,
    scores_in,
    total,
)
from metalearn.learner.outcome import Outcome, outcome_of
from metalearn.nn.batch_norm import batch_norms, recording_inputs

_task: ContextVar[Task | None] = ContextVar("task", default=None)
_adapting: ContextVar[bool] = ContextVar("adapting", default=False)


class Algorithm(torch.nn.Module):
    """Owns the meta-parameters, adapts to a support set, and states its objective for one task.

    A subclass writes ``adapt``. It may override ``objective`` and ``set_progress``.

    Args:
        model: Any torch module.
        loss: ``loss(prediction, y)``.
        objective: In place of ``loss``: ``objective(model, x, y, extras)``, where ``model`` is
            bound to the current weights. Either returns a scalar, or a dict of named scalars.
        norm: Where batch norm's statistics come from: ``"transductive"`` (the default),
            ``"support"``, ``"tracked"``, ``"running"`` or ``"frozen"``.
    """

    #: Attributes that hold numbers which may change in a run without a new compilation.
    scheduled: ClassVar[tuple[str, ...]] = ()
    #: Inner steps in training mode and in eval mode; ``None`` for a closed-form method.
    steps: int | None = None
    eval_steps: int | None = None
    #: Set by the methods that treat the head apart.
    _head: Head

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        loss: Loss | None = None,
        objective: Objective | None = None,
        norm: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, torch.nn.Module):
            raise InputError(f"model must be an instance of torch.nn.Module, not {model!r}.")
        if lazy := [name for name, p in model.named_parameters() if is_lazy(p)]:
            raise InputError(
                f"{listing(lazy)} have no shape yet, as their layers are lazy. Call the model once "
                "on an input where you build it, or give those layers their sizes."
            )
        if (loss is None) == (objective is None) or not callable(loss or objective):
            raise InputError(
                "Give one function: loss=fn(prediction, y) or objective=fn(model, x, y, extras)."
            )
        self.model = model
        self.norm = "transductive" if norm is None else norm
        self._loss, self._objective = loss, objective
        normalization.check_norm(model, self.norm)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name, wrap in (("adapt", _complete_adapt), ("objective", _inside_task)):
            if name in vars(cls):
                setattr(cls, name, wrap(vars(cls)[name]))

    def adapt(
        self, x: Any, y: Any, *, steps: int | None = None, ways: int | None = None
    ) -> Weights:
        """Weights for ``self.model`` that fit the support set ``x, y``.

        A subclass writes only the method itself. Its ``adapt`` then also works under ``no_grad``,
        takes ``extras=`` for the objective, and adds support statistics where ``norm`` asks.
        """
        raise NotImplementedError(f"{type(self).__name__} must define adapt(x, y, steps, ways).")

    def predict(self, x: Any, weights: Mapping[str, Tensor]) -> Any:
        """The model's output for ``x``, with adapted weights."""
        return normalization.run_model(self.model, self.norm, weights, x)

    def loss(self, weights: Mapping[str, Tensor], x: Any, y: Any) -> Tensor:
        """The loss of the model with ``weights``; the sum, if there are several."""
        return total(self.score(weights, x, y).losses)

    def score(self, weights: Mapping[str, Tensor], x: Any, y: Any) -> Outcome:
        """The named losses of the model with ``weights``, and its metrics."""
        return self._score_by(self._loss, self._objective, weights, x, y)

    def objective(self, task: Task) -> Outcome:
        """Adapt on the support set and score the query set."""
        with inside(task):
            weights = self.adapt(task.support_x, task.support_y, ways=task.ways)
            if torch.is_grad_enabled():
                self._require_connected(weights)
            return self._on_queries(weights, task)

    def set_progress(self, step: int, total: int) -> None:
        """Called before outer step ``step`` of ``total``, for annealing."""

    def forward(self, task: Task) -> Tensor:
        """The objective of one task, as a scalar to call ``backward`` on."""
        if not isinstance(task, Task):
            raise InputError(
                f"An algorithm is called with one Task, not a {type(task).__name__}. "
                "Use predict(x, weights) for outputs, and MetaGradient for several tasks."
            )
        outcome = self.objective(task)
        if outcome.buffers and self.training:
            warnings.warn(
                "Calling an algorithm leaves its running statistics unchanged. Use MetaGradient, "
                "which updates them once for each outer step.",
                stacklevel=4,
            )
        return total(outcome.losses)

    def default_steps(self) -> int:
        """The inner steps that ``adapt`` takes, in the current mode, when it is given none."""
        steps = self.steps if self.training or self.eval_steps is None else self.eval_steps
        return 1 if steps is None else steps

    @property
    def transductive(self) -> bool:
        """Whether the prediction for one query depends on the other queries."""
        return self.norm == "transductive" and bool(batch_norms(self.model))

    def _score_by(
        self,
        loss: Loss | None,
        objective: Objective | None,
        weights: Mapping[str, Tensor],
        x: Any,
        y: Any,
    ) -> Outcome:
        task = _task.get()
        right_head = self._head.verified(self.model) if "_head" in vars(self) else nullcontext()
        with right_head, BoundModel(self.model, self.norm, weights, x) as model:
            if loss is not None:
                prediction = model(x)
                require_score_for_each_class(scores_in(prediction), task.ways if task else None)
                with RefuseBroadcast(y):
                    result = loss(prediction, y)
            elif objective is not None:
                with RefuseBroadcast(y):
                    result = objective(model, x, y, task.extras if task else {})
        return outcome_of(result, scores_in(model.prediction), y)

    def _on_queries(self, weights: Weights, task: Task) -> Outcome:
        """The score of the queries, with the buffers as this task leaves them."""
        if self.norm != "tracked":
            outcome = self.score(weights, task.query_x, task.query_y)
            return replace(outcome, buffers=self._running_statistics(weights, task))
        with recording_inputs(batch_norms(self.model)) as inputs:
            outcome = self.score(weights, task.query_x, task.query_y)
        return replace(outcome, buffers=normalization.updated_buffers(self.model, inputs, weights))

    def _running_statistics(self, weights: Weights, task: Task) -> Weights:
        """The buffers after they have seen this task."""
        if self.norm not in normalization.UPDATING:
            return {}
        on_queries = self.norm == "tracked"
        examples = (task.query_x, task.query_y) if on_queries else (task.support_x, task.support_y)
        model_pass = functools.partial(self.score, weights, *examples)
        inputs = normalization.layer_inputs(self.model, model_pass)
        return normalization.updated_buffers(self.model, inputs, weights)

    def _require_connected(self, weights: Weights) -> None:
        cut = [
            name
            for name, own in self.model.named_parameters()
            if own.requires_grad and weights.get(name, own) is not own and weights[name].is_leaf
        ]
        if cut:
            raise GradientError(
                f"{type(self).__name__}.adapt returned {listing(cut)} without a graph, so no "
                "meta-gradient can reach it. Remove the detach(), .data or no_grad."
            )


@contextmanager
def inside(task: Task) -> Iterator[None]:
    """Give the objective this task's extras, and dropout its key."""
    with keyed(None if _task.get() is task else task.key), setting(_task, task):
        yield


def with_statistics(algorithm: Algorithm, weights: Weights, x: Any, y: Any) -> Weights:
    if algorithm.norm != "support":
        return weights
    # Through the objective, which may prepare the input before it calls the model.
    support_pass = functools.partial(algorithm.score, weights, x, y)
    return weights | normalization.support_statistics(algorithm.model, support_pass)


def _inside_task(objective: Callable[..., Outcome]) -> Callable[..., Outcome]:
    @functools.wraps(objective)
    def run(self: Algorithm, task: Task) -> Outcome:
        with inside(task):
            outcome = objective(self, task)
        if not isinstance(outcome, Outcome) or "loss" not in outcome.metrics:
            raise InputError(
                f"{type(self).__name__}.objective must return "
                "Outcome(losses={...}, metrics={'loss': query_loss})."
            )
        return outcome

    return run


def _complete_adapt(adapt: Callable[..., Weights]) -> Callable[..., Weights]:
    @functools.wraps(adapt)
    def run(self: Algorithm, x: Any, y: Any, *, extras: Any = None, **options: Any) -> Weights:
        if _adapting.get():  # a subclass is calling super().adapt
            return adapt(self, x, y, **options)
        with autograd_enabled() as keep_graph, setting(_adapting, True):
            x, y, extras = map_tensors(usable_by_autograd, (x, y, extras))
            task = _task.get() if extras is None else Task(x, y, None, None, extras=extras)
            masks = masks_of(self.model)
            with setting(_task, task), requesting(masks=masks):
                # Masked here too, for a method that does not unroll.
                weights = with_statistics(
                    self, masked(dict(adapt(self, x, y, **options)), masks), x, y
                )
        if keep_graph:
            return weights
        # A copy, so that the next outer step cannot change weights that did not adapt.
        own = {p.data_ptr() for p in self.parameters() if requests().copy_unchanged}
        return {
            name: weight.detach().clone() if weight.data_ptr() in own else weight.detach()
            for name, weight in weights.items()
        }

    return run
