"""``Algorithm``: the base of every method."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from metalearn.core.approximations import is_declared_constant
from metalearn.core.errors import GradientError, InputError, listing, require_kind
from metalearn.core.introspection import show_inherited_arguments
from metalearn.core.modes import without_function_modes
from metalearn.core.parameters import freeze_matching, masked, masks_of
from metalearn.core.randomness import in_task, rewinding
from metalearn.core.scope import (
    current_scope,
    scope_with,
    wants_graph,
    with_extras,
)
from metalearn.core.task import Task, Tasks
from metalearn.core.trees import Weights
from metalearn.core.wording import worded
from metalearn.learner import normalization
from metalearn.learner.completion import (
    Adaptation,
    complete_adapt,
    complete_objective,
    with_statistics,
)
from metalearn.learner.losses import Loss, Objective, Outcome, total
from metalearn.learner.rule_settings import WeightTable
from metalearn.learner.scoring import Scorer
from metalearn.learner.subclassing import (
    checking_arguments,
    wrap_method,
)
from metalearn.nn.batch_norm import batch_norms, recording_inputs
from metalearn.nn.head import Head
from metalearn.nn.module import call_model
from metalearn.nn.wrappers import unwrapped
from metalearn.tasks import TaskSource
from metalearn.tasks.source import InteractiveSource


class Algorithm(torch.nn.Module):
    """Owns the meta-parameters, adapts to a support set, and states its objective for one task.

    A subclass writes ``adapt``. For a method that adapts by gradient steps, subclass
    ``GradientBased`` instead.

    Args:
        model: Any torch module.
        loss: ``loss(prediction, y)``, which returns a scalar or a dict of named scalars.
        objective: In place of ``loss``: ``objective(model, x, y, extras)``, where ``model`` has the
            current weights.
        norm: Where batch norm's statistics come from: ``"transductive"``, ``"support"``,
            ``"tracked"``, ``"running"`` or ``"frozen"``. The default is the first, or the last for
            a model with a ``Pretrained`` backbone.

    Attributes:
        steps: The inner steps in training mode, or ``None`` for a closed-form method.
        eval_steps: The inner steps in eval mode, if they differ.
        scheduled: A subclass lists here its attributes whose numbers may change in a run without a
            new compilation.
        unsupported_arguments: A subclass maps here each argument of its base that it refuses to the
            reason.

    Examples:
        >>> class BiasFromMean(Algorithm):
        ...     def adapt(self, x, y, *, steps=None, ways=None):
        ...         weights = dict(self.model.named_parameters())
        ...         residual = (y - self.predict(x, weights)).mean(0)
        ...         return weights if steps == 0 else weights | {"bias": weights["bias"] + residual}
        >>> method = BiasFromMean(torch.nn.Linear(1, 1), loss=torch.nn.functional.mse_loss)
        >>> x, y = torch.ones(4, 1), torch.full((4, 1), 3.0)
        >>> torch.allclose(method.predict(x, method.adapt(x, y)), y)
        True
    """

    scheduled: ClassVar[tuple[str, ...]] = ()
    unsupported_arguments: ClassVar[Mapping[str, str]] = {}
    steps: int | None = None
    eval_steps: int | None = None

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
        self.norm = normalization.default_norm(model) if norm is None else norm
        self._is_norm_default = norm is None
        self._loss, self._objective, self._scorer = loss, objective, Scorer()
        normalization.check_norm(model, self.norm)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        unsupported = vars(cls).get("unsupported_arguments", {})
        checked = partial(checking_arguments, cls, unsupported)
        wrap_method(cls, "__init__", checked, always=bool(unsupported))
        wrap_method(cls, "adapt", complete_adapt)
        wrap_method(cls, "objective", complete_objective)
        show_inherited_arguments(cls, unsupported)

    # What a subclass writes or overrides.

    def adapt(
        self, x: Any, y: Any, *, steps: int | None = None, ways: int | None = None
    ) -> Weights:
        """Return weights for ``self.model`` that fit the support set ``x, y``.

        A subclass writes only the method itself. Its ``adapt`` then also works under ``no_grad``,
        takes ``extras=`` for the objective, keeps pruned entries at zero, and adds support
        statistics where ``norm`` asks for them.

        Args:
            x: The support set's inputs, with a row for each example.
            y: Its labels or target values.
            steps: Inner steps. ``None`` means ``default_steps()``, and 0 means no adaptation.
            ways: The number of classes, or ``None`` in regression.
        """
        raise NotImplementedError(f"{type(self).__name__} must define adapt(x, y, steps, ways).")

    def objective(self, task: Task) -> Outcome:
        """Adapt on the support set and score the queries.

        If you override this, validation and the test also report its metrics. They call it once
        for each number of inner steps.

        Args:
            task: One task, without a task axis.
        """
        if current_scope().is_evaluating:
            return self.score_queries(self.adapt_to(task), task)
        return self.training_objective(task)

    def training_objective(self, task: Task) -> Outcome:
        """The objective in training. Override this to change only what the outer loop minimises.

        Args:
            task: One task, without a task axis.
        """
        return self.score_queries(self.adapt_to(task), task)

    def set_progress(self, step: int, total: int) -> None:
        """Override this to anneal something. ``Trainer`` calls it before each outer step.

        Args:
            step: The number of outer steps that are finished.
            total: The number of outer steps in the run.
        """

    def ablation_weights(self, task: Task) -> dict[str, Weights]:
        """The weights with parts of the adaptation left out, by their name in a comparison.

        Args:
            task: One task, without a task axis.
        """
        return {"no_adaptation": self.adapt_to(task, steps=0)}

    def take_outer_step(
        self, tasks: Tasks, meta_gradient: Any, optimizer: torch.optim.Optimizer, **options: Any
    ) -> dict[str, Tensor]:
        """Update the meta-parameters on one batch of tasks, and return its metrics.

        Args:
            tasks: A batch or a list of tasks.
            meta_gradient: A ``MetaGradient`` of this algorithm.
            optimizer: The outer optimizer.
            options: Further arguments for the optimizer's ``step``.
        """
        attempts = []

        # A closure, since L-BFGS asks for the gradient several times.
        def closure() -> Any:
            optimizer.zero_grad()
            attempts.append(meta_gradient(tasks))
            return attempts[-1]["loss"]

        optimizer.step(closure, **options)
        return attempts[0]

    def bind_tasks(self, source: TaskSource, *, steps: int | None = None) -> TaskSource:
        """The source of the tasks that ``objective`` takes. It is ``source`` itself by default.

        A method that gathers its own data, such as rollouts, returns a source that does so.

        Args:
            source: The tasks as the user gave them.
            steps: The inner steps to gather data for, in place of the algorithm's own.
        """
        if isinstance(source, InteractiveSource):
            methods = worded(
                python="MAMLTRPO, MAMLVPG or ProMP from ml.rl",
                command="algorithm=maml_trpo, maml_vpg or promp",
            )
            raise InputError(
                f"{type(self).__name__} learns from examples, but these tasks are environments. "
                f"Use {methods}."
            )
        return source

    def _recorded_metrics(self, task: Task, steps: int | None) -> dict[str, Tensor] | None:
        """Each metric after 0, 1, ... inner steps, if gathering the task's data has measured it."""
        return None

    # Running it.

    def forward(self, task: Task) -> Tensor:
        """The objective of one task, as a scalar to call ``backward`` on.

        Args:
            task: One task, without a task axis.
        """
        if not isinstance(task, Task):
            raise InputError(
                f"An algorithm is called with one Task, not a {type(task).__name__}. "
                "Use predict(x, weights) for outputs, and MetaGradient for several tasks."
            )
        outcome = self.objective(task)
        if outcome.buffers and self.training:
            warnings.warn(
                "Calling an algorithm leaves its running statistics and other buffers unchanged. "
                "Use MetaGradient, which updates them once for each outer step.",
                stacklevel=4,
            )
        return total(outcome.losses)

    def adapt_to(self, task: Task, *, steps: int | None = None) -> Weights:
        """``adapt`` on a task's support set, with its classes, its extras and its random key.

        Args:
            task: One task, without a task axis.
            steps: The number of inner steps. ``None`` means ``default_steps()``.
        """
        options = {"ways": task.ways} | ({} if steps is None else {"steps": steps})
        adaptation = Adaptation(self, options, task)
        with adaptation.running(task.support_x, task.support_y) as (x, y):
            weights = adaptation.complete(self.adapt(x, y, **adaptation.options), x, y)
        if wants_graph() and not current_scope().is_traced:
            with without_function_modes():
                self._require_connected(weights)
        return weights

    def weights_by_step(self, task: Task, *, steps: int | None = None) -> Iterator[Weights]:
        """Yield the weights after 0, 1, ... ``steps`` inner steps, to pass to ``score_queries``.

        Args:
            task: One task, without a task axis.
            steps: The number of inner steps. ``None`` means ``default_steps()``.
        """
        *earlier, last = step_counts(self, steps)
        for count in earlier:
            with rewinding():
                yield self.adapt_to(task, steps=count)
        yield self.adapt_to(task, steps=last)

    def predict(self, x: Any, weights: Mapping[str, Tensor]) -> Any:
        """The model's output for ``x``, with adapted weights.

        Args:
            x: A batch of inputs.
            weights: All of the model's weights by name, such as ``adapt`` returns.
        """
        call = partial(call_model, self.model, x)
        return normalization.run_with_weights(self.model, self.norm, weights, call)

    def loss(self, weights: Mapping[str, Tensor], x: Any, y: Any, *, extras: Any = None) -> Tensor:
        """The loss of the model with ``weights``; the sum, if there are several.

        Args:
            weights: All of the model's weights by name, such as ``adapt`` returns.
            x: A batch of inputs.
            y: Its labels or target values.
            extras: For an ``objective``. By default, the ``extras`` of the running task.
        """
        with with_extras(extras):
            if overrides(self, Algorithm, "score"):
                return total(self.score(weights, x, y).losses)
            arguments = self.model, self.norm, (self._loss, self._objective), weights, x, y
            return total(self._scorer.score(*arguments, with_accuracy=False).losses)

    def score(
        self,
        weights: Mapping[str, Tensor],
        x: Any,
        y: Any,
        *,
        extras: Any = None,
        ways: int | None = None,
    ) -> Outcome:
        """The named losses of the model with ``weights``, and its metrics.

        Args:
            weights: All of the model's weights by name, such as ``adapt`` returns.
            x: A batch of inputs.
            y: Its labels or target values.
            extras: For an ``objective``. By default, the ``extras`` of the running task.
            ways: The number of classes, if it is not the task's. A cross-entropy leaves out any
                further outputs.
        """
        with with_extras(extras), nullcontext() if ways is None else scope_with(ways=ways):
            functions = self._loss, self._objective
            return self._scorer.score(self.model, self.norm, functions, weights, x, y)

    def score_queries(self, weights: Weights, task: Task, *, update: bool = True) -> Outcome:
        """Return the losses and metrics of a task's query set.

        Args:
            weights: All of the model's weights by name, such as ``adapt`` returns.
            task: One task, without a task axis.
            update: Also return batch norm's new running statistics, where ``norm`` keeps any.
        """
        with in_task(task):
            weights = with_statistics(self, weights, task.support_x, task.support_y)
            score = partial(self.score, weights, task.query_x, task.query_y)
            if not update:
                return score()
            if self.norm == "tracked":
                return self._with_new_statistics(score, weights)
            return replace(score(), buffers=self.updated_statistics(weights, task))

    def default_steps(self) -> int:
        """The inner steps that ``adapt`` takes, in the current mode, when it is given none."""
        steps = self.steps if self.training or self.eval_steps is None else self.eval_steps
        return 1 if steps is None else steps

    @property
    def transductive(self) -> bool:
        """Whether the prediction for one query depends on the other queries."""
        return self.norm == "transductive" and bool(batch_norms(self.model))

    def extra_repr(self) -> str:
        names = (*self.scheduled, "steps", "eval_steps", "norm")
        values = {name: getattr(self, name, None) for name in names}
        return ", ".join(f"{name}={value!r}" for name, value in values.items() if value is not None)

    # Parts to build a method from.

    def find_head(self) -> Head:
        """The model's output layer, with methods that make new weights for it."""
        if self._scorer.head is None:
            self._scorer.head = Head(self.model, type(self).__name__)
        return self._scorer.head

    def freeze_parameters(self, patterns: str | Iterable[str]) -> None:
        """Clear ``requires_grad`` on the model's parameters whose names match a pattern.

        Args:
            patterns: One or more shell patterns, such as ``"body.0.*"``.
        """
        freeze_matching(unwrapped(self.model), patterns)

    def apply_masks(self, tensors: Weights) -> Weights:
        """Return the tensors with their pruned entries set to zero.

        Args:
            tensors: Weights or gradients, under the names of the model's parameters.
        """
        return masked(tensors, masks_of(self.model))

    def batch_norm_tensors(self) -> Weights:
        """The parameters and buffers of the model's batch-norm layers, by name."""
        return {
            prefix + name: tensor
            for prefix, layer in batch_norms(self.model).items()
            for name, tensor in (*layer.named_parameters(), *layer.named_buffers())
        }

    def updated_statistics(self, weights: Weights, task: Task) -> Weights:
        """Batch norm's running statistics after this task, for ``Outcome.buffers``.

        Args:
            weights: All of the model's weights by name, such as ``adapt`` returns.
            task: The task whose examples give the statistics.
        """
        if self.norm not in normalization.UPDATING or not batch_norms(self.model):
            return {}
        on_queries = self.norm == "tracked"
        examples = (task.query_x, task.query_y) if on_queries else (task.support_x, task.support_y)
        return self._with_new_statistics(partial(self.score, weights, *examples), weights).buffers

    def score_as_one_batch(self, weights: Weights, x: Tensor, y: Any) -> Outcome | None:
        """Score as ordinary training does: normalise by this batch, and update the statistics.

        Returns ``None`` if the algorithm has an ``objective``, which decides on its own batches.

        Args:
            weights: All of the model's weights by name, such as ``adapt`` returns.
            x: A batch of inputs.
            y: Its labels or target values.
        """
        if self._loss is None:
            return None
        arguments = self.model, "transductive", (self._loss, None), weights, x, y
        return self._with_new_statistics(partial(self._scorer.score, *arguments), weights)

    @staticmethod
    def make_weight_table(tensors: Mapping[str, Tensor], *, learnt: bool = True) -> WeightTable:
        """A module that keeps a tensor for each weight's name. Its ``tensors()`` returns them.

        Args:
            tensors: The initial values, by name.
            learnt: Keep them as parameters, which the outer loop trains, and not as buffers.
        """
        return WeightTable(tensors, learnt=learnt)

    @staticmethod
    def require_arguments(kind: str, **arguments: object) -> None:
        """Raise an ``InputError`` that names the first argument that is not of this kind.

        Args:
            kind: ``"flag"``, ``"share"`` (0 to 1), ``"count"``, ``"positive count"``, ``"number"``
                (0 or more) or ``"positive number"``.
            arguments: The values to check, by name.
        """
        for name, value in arguments.items():
            require_kind(kind, name, value)

    def _with_new_statistics(self, score: Callable[[], Outcome], weights: Weights) -> Outcome:
        with recording_inputs(batch_norms(self.model)) as inputs:
            outcome = score()
        return replace(outcome, buffers=normalization.updated_buffers(self.model, inputs, weights))

    def _require_connected(self, weights: Weights) -> None:
        cut = [
            name
            for name, own in self.model.named_parameters()
            if own.requires_grad
            and (weight := weights.get(name, own)) is not own
            and weight.is_leaf
            and not is_declared_constant(weight)
            and weight.any()
        ]
        if cut and not current_scope().is_evaluating:
            raise GradientError(
                f"{type(self).__name__}.adapt returned {listing(cut)} without a graph, so no "
                "meta-gradient can reach it. Remove the detach(), .data or no_grad, or pass a "
                "constant that you intend through ml.nn.stop_gradient."
            )


def overrides(algorithm: Algorithm, base: type, *methods: str) -> bool:
    """Whether the algorithm replaces any of these methods of ``base``."""
    return any(
        getattr(getattr(algorithm, name), "__func__", None) is not getattr(base, name)
        for name in methods
    )


def passes_input_unchanged(algorithm: Algorithm) -> bool:
    """Whether scoring is known to call the model once, on the very input that it was given."""
    return algorithm._objective is None and not overrides(algorithm, Algorithm, "score", "loss")


def step_counts(algorithm: Algorithm, steps: int | None) -> list[int | None]:
    """Every count up to ``steps``. A closed-form method has only 0 and its default, ``None``."""
    if steps is None and algorithm.steps is None and algorithm.eval_steps is None:
        return [0, None]
    return list(range(1 + (algorithm.default_steps() if steps is None else steps)))


wrap_method(Algorithm, "adapt", complete_adapt)
wrap_method(Algorithm, "objective", complete_objective)
