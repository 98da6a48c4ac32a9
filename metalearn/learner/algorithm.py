"""``Algorithm``: the base of every method."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from metalearn.core.approximations import is_declared_constant
from metalearn.core.errors import GradientError, InputError, listing, require_each, require_type
from metalearn.core.introspection import (
    Method,
    checking_arguments,
    show_inherited_arguments,
    wrap_method,
)
from metalearn.core.kernels import entered, exact_kernels, in_task
from metalearn.core.modes import (
    NOTHING,
    autograd_enabled,
    usable_by_autograd,
    without_function_modes,
)
from metalearn.core.parameters import (
    Modules,
    masked,
    masks_of,
    matching,
    modules_in,
    parameters_in,
)
from metalearn.core.randomness import rewinding
from metalearn.core.reach import Settings
from metalearn.core.scope import current_scope, wants_graph
from metalearn.core.task import Task, Tasks
from metalearn.core.trees import Batch, Weights, map_tensors
from metalearn.core.wording import worded
from metalearn.learner import normalization
from metalearn.learner.losses import Loss, Objective, Outcome, total
from metalearn.learner.normalization import tracking
from metalearn.learner.problem import Problem
from metalearn.learner.rule_settings import WeightTable
from metalearn.nn.audit import Audit, audit_of, exclusively, forget_audits, origin_of
from metalearn.nn.batch_norm import batch_norms
from metalearn.nn.binding import altered
from metalearn.nn.head import Head
from metalearn.nn.wrappers import unwrapped
from metalearn.tasks import TaskSource
from metalearn.tasks.source import InteractiveSource

_MOST_AUDITED_CHANGES = 8


class Algorithm(torch.nn.Module):
    """Owns the meta-parameters, adapts to a support set, and states its objective for one task.

    A subclass writes ``adapt``. For a method that adapts by gradient steps, subclass
    ``GradientBased`` instead.

    Accuracy is reported for integer labels, if it is clear which axis holds the classes, and
    follows the loss's ``ignore_index``. If the model has more outputs than the task's ``ways``,
    the accuracy and torch's ``cross_entropy`` and ``nll_loss`` take only the first ones.

    Args:
        model: Any torch module.
        loss: ``loss(prediction, y)``, which returns a scalar or a dict of named scalars.
        objective: In place of ``loss``: ``objective(model, x, y, extras)``, where ``model`` has the
            current weights. Each of several losses is logged as ``loss/NAME``. Accuracy is reported
            if it calls ``model`` on ``x`` itself.
        norm: Where batch norm's statistics come from: ``"support"``, ``"transductive"``,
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
    _is_evaluated = False
    #: The names of the model's parameters that ``freeze_parameters`` has frozen.
    _frozen: frozenset[str] = frozenset()

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        loss: Loss | None = None,
        objective: Objective | None = None,
        norm: str | None = None,
    ) -> None:
        super().__init__()
        require_type("model", model, torch.nn.Module, "an instance of torch.nn.Module")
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
        self.is_norm_default = norm is None
        self._loss, self._objective = loss, objective
        self._head: Head | None = None
        self._known_settings = Settings()
        self._pending_buffers = normalization.PendingBuffers()
        normalization.check_norm(model, self.norm)

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        unsupported = vars(cls).get("unsupported_arguments", {})
        checked = partial(checking_arguments, cls, unsupported)
        wrap_method(cls, "__init__", checked, always=bool(unsupported))
        wrap_method(cls, "adapt", _complete_adapt)
        wrap_method(cls, "objective", _complete_objective)
        show_inherited_arguments(cls, unsupported)

    # What a subclass writes or overrides.

    def adapt(
        self, x: Batch, y: Batch, *, steps: int | None = None, ways: int | None = None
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
        for each number of inner steps, in eval mode.

        Args:
            task: One task, without a task axis.
        """
        if self._is_evaluated:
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
                python="MAMLTRPO, MAMLVPG, ProMP or RL2 from ml.rl",
                command="algorithm=maml_trpo, maml_vpg, promp or rl2",
            )
            raise InputError(
                f"{type(self).__name__} learns from examples, but these tasks are environments. "
                f"Use {methods}."
            )
        return source

    # Running it.

    def forward(self, task: Task) -> Tensor:
        """The objective of one task, as a scalar to call ``backward`` on.

        Running statistics and other buffers advance once for each step of the optimizer, by the
        mean over the calls before it. That happens at the first call after the step.

        Args:
            task: One task, without a task axis.
        """
        if not isinstance(task, Task):
            raise InputError(
                f"An algorithm is called with one Task, not a {type(task).__name__}. "
                "Use predict(x, weights) for outputs, and MetaGradient for several tasks."
            )
        self._pending_buffers.apply_after_step(self)
        outcome = self.objective(task)
        if outcome.buffers and self.training and torch.is_grad_enabled():
            self._pending_buffers.add(self, outcome.buffers)
        return total(outcome.losses)

    def adapt_to(self, task: Task, *, steps: int | None = None) -> Weights:
        """``adapt`` on a task's support set, with its classes, its extras and its random key.

        Args:
            task: One task, without a task axis.
            steps: The number of inner steps. ``None`` means ``default_steps()``.
        """
        options = {"ways": task.ways} | ({} if steps is None else {"steps": steps})
        with in_task(task):
            return self.adapt(task.support_x, task.support_y, **options)

    def weights_by_step(self, task: Task, *, steps: int | None = None) -> Iterator[Weights]:
        """Yield the weights after 0, 1, ... ``steps`` inner steps, to pass to ``score_queries``.

        By default it adapts anew for each number. Override it to take the steps only once.

        Args:
            task: One task, without a task axis.
            steps: The number of inner steps. ``None`` means ``default_steps()``.
        """
        *earlier, last = step_counts(self, steps)
        for count in earlier:
            with rewinding():
                yield self.adapt_to(task, steps=count)
        yield self.adapt_to(task, steps=last)

    def predict(self, x: Batch, weights: Mapping[str, Tensor]) -> Any:
        """The model's output for ``x``, with adapted weights.

        Args:
            x: A batch of inputs.
            weights: The model's weights by name, such as ``adapt`` returns, or only some of them.
        """
        return problem_of(self).predict(weights, x)

    def loss(
        self, weights: Mapping[str, Tensor], x: Batch, y: Batch, *, extras: object = None
    ) -> Tensor:
        """The loss of the model with ``weights``; the sum, if there are several.

        Args:
            weights: The model's weights by name, such as ``adapt`` returns, or only some of them.
            x: A batch of inputs.
            y: Its labels or target values.
            extras: For an ``objective``. By default, the ``extras`` of the running task.
        """
        with given(extras):
            if overrides(self, Algorithm, "score"):
                return total(self.score(weights, x, y).losses)
            return total(problem_of(self).score(weights, x, y, with_metrics=False).losses)

    def score(
        self,
        weights: Mapping[str, Tensor],
        x: Batch,
        y: Batch,
        *,
        extras: object = None,
        ways: int | None = None,
    ) -> Outcome:
        """The named losses of the model with ``weights``, and its metrics.

        Args:
            weights: The model's weights by name, such as ``adapt`` returns, or only some of them.
            x: A batch of inputs.
            y: Its labels or target values.
            extras: For an ``objective``. By default, the ``extras`` of the running task.
            ways: The number of classes, if it is not the task's. A cross-entropy leaves out any
                further outputs.
        """
        with given(extras, ways):
            return problem_of(self).score(weights, x, y)

    def score_queries(self, weights: Weights, task: Task, *, update: bool = True) -> Outcome:
        """Return the losses and metrics of a task's query set.

        Args:
            weights: The model's weights by name, such as ``adapt`` returns, or only some of them.
            task: One task, without a task axis.
            update: Also return batch norm's new running statistics, where ``norm`` keeps any.
        """
        with in_task(task):
            weights = with_statistics(self, weights, task.support_x, task.support_y)
            score = partial(self.score, weights, task.query_x, task.query_y)
            if update and self.norm == "tracked":
                return tracking(self.model, weights, score)
            outcome, buffers = score(), update and self.updated_statistics(weights, task)
            return replace(outcome, buffers=buffers) if buffers else outcome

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
        if self._head is None:
            self._head = Head(self.model, type(self).__name__)
        return self._head

    def freeze_parameters(self, patterns: str | Iterable[str]) -> None:
        """Clear ``requires_grad`` on the model's parameters whose names match a pattern.

        Args:
            patterns: One or more shell patterns, such as ``"body.0.*"``.
        """
        own = parameters_in(unwrapped(self.model))
        frozen = {own[name].requires_grad_(False) for name in matching(own, patterns, "freeze")}
        self._frozen |= {name for name, p in self.model.named_parameters() if p in frozen}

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
            weights: The model's weights by name, such as ``adapt`` returns, or only some of them.
            task: The task whose examples give the statistics.
        """
        if self.norm not in normalization.UPDATING or not batch_norms(self.model):
            return {}
        on_queries = self.norm == "tracked"
        examples = (task.query_x, task.query_y) if on_queries else (task.support_x, task.support_y)
        return tracking(self.model, weights, partial(self.score, weights, *examples)).buffers

    def score_as_one_batch(self, weights: Weights, x: Tensor, y: Batch) -> Outcome | None:
        """Score as ordinary training does: normalise by this batch, and update the statistics.

        Returns ``None`` if the algorithm has an ``objective``, which decides on its own batches.

        Args:
            weights: The model's weights by name, such as ``adapt`` returns, or only some of them.
            x: A batch of inputs.
            y: Its labels or target values.
        """
        if self._loss is None:
            return None
        problem = problem_of(self)._replace(norm="transductive")
        return tracking(self.model, weights, partial(problem.score, weights, x, y))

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
        require_each(kind, **arguments)

    def _require_connected(self, weights: Weights) -> None:
        trained = {name: own for name, own in self.model.named_parameters() if own.requires_grad}
        new = {n: w for n, w in weights.items() if n in trained and w is not trained[n]}
        cut = [n for n, w in new.items() if w.is_leaf and not is_declared_constant(w) and w.any()]
        if cut and not self._is_evaluated:
            raise GradientError(
                f"{type(self).__name__}.adapt returned {listing(cut)} without a graph, so no "
                "meta-gradient can reach it. Remove the detach(), .data or no_grad, or pass a "
                "constant that you intend through ml.nn.stop_gradient."
            )


def problem_of(algorithm: Algorithm) -> Problem:
    """It is not cached, since a user may assign to the algorithm's ``model`` or ``norm``."""
    functions, identity = (algorithm._loss, algorithm._objective), origin_of(algorithm)
    return Problem(algorithm.model, algorithm.norm, *functions, algorithm._head, identity)


def with_statistics(algorithm: Algorithm, weights: Weights, x: Batch, y: Batch) -> Weights:
    """With ``norm="support"``, add the support set's statistics if they are not there yet."""
    layers = batch_norms(algorithm.model) if algorithm.norm == "support" else {}
    if not normalization.uses_batch_statistics(layers, "support", weights, algorithm.training):
        return weights
    # Through the objective, which may prepare the input before it calls the model.
    support_pass = partial(Algorithm.loss, algorithm, weights, x, y)
    return weights | normalization.support_statistics(algorithm.model, support_pass)


def evaluated(algorithm: Algorithm, steps: int | None) -> AbstractContextManager[Algorithm]:
    """A view whose ``objective`` takes these steps, and leaves out ``training_objective``."""
    return altered(algorithm, steps=steps, eval_steps=steps, _is_evaluated=True)


def overrides(algorithm: Algorithm, base: type, *methods: str) -> bool:
    """Whether the algorithm replaces any of these methods of ``base``."""
    own, kind = vars(algorithm), type(algorithm)
    return any(name in own or getattr(kind, name) is not getattr(base, name) for name in methods)


def passes_input_unchanged(algorithm: Algorithm) -> bool:
    """Whether scoring is known to call the model once, on the very input that it was given."""
    return algorithm._objective is None and not overrides(algorithm, Algorithm, "score", "loss")


def step_counts(algorithm: Algorithm, steps: int | None) -> list[int | None]:
    """Every count up to ``steps``. A closed-form method has only 0 and its default, ``None``."""
    if steps is None and algorithm.steps is None and algorithm.eval_steps is None:
        return [0, None]
    return list(range(1 + (algorithm.default_steps() if steps is None else steps)))


def given(extras: object, ways: int | None = None) -> AbstractContextManager[None]:
    """Let the running task have these extras and ways, where they are not ``None``."""
    scope = current_scope()
    if extras is None and ways in (None, scope.task and scope.task.ways):
        return NOTHING
    task = scope.task or Task(None, None, None, None)
    with torch.inference_mode(False):
        extras = task.extras if extras is None else map_tensors(usable_by_autograd, extras)
    task = replace(task, extras=extras, ways=ways or task.ways)
    return exact_kernels(scope=scope._replace(task=task))


def _current_audit(algorithm: Algorithm, modules: Modules) -> Audit:
    """The model's audit. It starts again when a value that the algorithm can read changes."""
    audit = audit_of(modules)
    with exclusively(not audit.is_copyable):
        changes = algorithm._known_settings.update(algorithm)
    # Ignore a value that keeps changing, such as a counter, or every call would be audited.
    if changes and min(changes.values()) <= _MOST_AUDITED_CHANGES:
        forget_audits(algorithm, algorithm.model)
        return audit_of(modules)
    return audit


def adapted_weights(
    algorithm: Algorithm, adapt: Method, x: Batch, y: Batch, *, must_connect: bool = False
) -> Weights:
    """Run ``adapt(x, y)`` with autograd on, and complete the weights that it returns.

    They get the model's other parameters, its masks and the support statistics. With
    ``must_connect``, an audited call refuses weights that no meta-gradient can pass.
    """
    outer, keep_graph = current_scope(), wants_graph()
    audit = _current_audit(algorithm, modules := modules_in(algorithm.model))
    calls, masks = audit.calls(origin_of(algorithm), keep_graph, must_connect), masks_of(modules)
    running, is_due = (*outer.running, algorithm), calls.is_due()
    scope = outer._replace(running=running, masks=masks, is_audited=is_due, keep_graph=keep_graph)
    with exclusively(not audit.is_copyable), autograd_enabled(), exact_kernels(scope=scope):
        with without_function_modes():
            x, y = map_tensors(usable_by_autograd, (x, y))
        weights = masked({**parameters_in(modules), **adapt(x, y)}, masks)
        weights = with_statistics(algorithm, weights, x, y)
    if not outer.driver.is_traced:
        if is_due and keep_graph and must_connect:
            algorithm._require_connected(weights)
        calls.count += 1
    # Another algorithm's adapt may start from the result, and reads requires_grad to do so.
    if keep_graph or (outer.running and torch.is_grad_enabled()):
        return weights
    # A caller outside an algorithm may keep the result, so the next outer step must not change it.
    may_keep = outer.keep_graph and not outer.running and outer.writes is None
    own = {p.data_ptr() for p in algorithm.parameters() if p.requires_grad} if may_keep else ()
    return {
        name: weight.detach().clone() if own and weight.data_ptr() in own else weight.detach()
        for name, weight in weights.items()
    }


def _complete_adapt(adapt: Method) -> Method:
    """Wrap a subclass's ``adapt``, so that it needs to contain only the method itself."""

    def wrapped_adapt(
        self: Algorithm, x: Batch, y: Batch, *, extras: object = None, **options: Any
    ) -> Weights:
        scope = current_scope()
        if self in scope.running:  # it was called through super().adapt
            with given(extras):
                return adapt(self, x, y, **options)
        if options.get("steps") is None and self.default_steps() == 0:
            options["steps"] = 0
        run = partial(adapt, self, **options)
        with given(extras, options.get("ways")):
            return adapted_weights(self, run, x, y, must_connect=scope.task is not None)

    return wrapped_adapt


def _complete_objective(objective: Method) -> Method:
    """Wrap ``objective``, so that it enters its task and advances stateful layers' buffers."""

    def wrapped_objective(self: Algorithm, task: Task) -> Outcome:
        scope, writes = entered(task, current_scope()), dict[Tensor, Tensor]()
        with exact_kernels(scope=scope._replace(writes=writes) if scope.writes is None else scope):
            outcome = objective(self, task)
        if not isinstance(outcome, Outcome) or "loss" not in outcome.metrics:
            raise InputError(
                f"{type(self).__name__}.objective must return "
                "Outcome(losses={...}, metrics={'loss': query_loss})."
            )
        if not (writes and self.training):
            return outcome
        advanced = {name: writes[own] for name, own in self.named_buffers() if own in writes}
        return replace(outcome, buffers=advanced | outcome.buffers)

    return wrapped_objective


wrap_method(Algorithm, "adapt", _complete_adapt)
wrap_method(Algorithm, "objective", _complete_objective)
