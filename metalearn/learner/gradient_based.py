"""``GradientBased``: the base of the methods that adapt by gradient steps."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing, require_count, require_flag, require_number
from metalearn.core.kernels import entered, exact_kernels
from metalearn.core.modes import autograd_enabled, usable_by_autograd, without_function_modes
from metalearn.core.parameters import masks_of, matching, parameters_in
from metalearn.core.randomness import rewinding
from metalearn.core.scope import current_scope, wants_graph
from metalearn.core.task import Task
from metalearn.core.trees import Batch, Weights, map_tensors
from metalearn.inner import Clipped, State, UpdateRule, start
from metalearn.inner.loop import InnerLoop, require_state
from metalearn.inner.rules import Rate, is_rule
from metalearn.learner.algorithm import (
    Algorithm,
    adapted_weights,
    given,
    overrides,
    passes_input_unchanged,
    problem_of,
    with_statistics,
)
from metalearn.learner.losses import Loss, Objective, total
from metalearn.learner.normalization import without_support_statistics
from metalearn.learner.rule_settings import (
    LearntOptions,
    RateGroups,
    default_options,
    parameters_among,
    rule_maker,
)
from metalearn.learner.support_set import SupportSet
from metalearn.nn.trunk import Reuse


class GradientBased(Algorithm):
    """Adapts by gradient steps on the support set.

    A method overrides some of four hooks: ``choose_adapting``, ``starting_weights``,
    ``loss_at_step`` and ``make_update_rule``. Without any of them it is MAML.

    Args:
        lr: The inner learning rate. It may be assigned to at any time. A ``Parameter`` is learnt.
        steps: Inner steps in training mode.
        eval_steps: Inner steps in eval mode. Defaults to ``steps``.
        first_order: Treat the inner gradients as constants.
        truncate: Differentiate through only this many last steps. Earlier ones are first order.
        rule: ``"sgd"``, ``"adam"``, ``"adamw"``, ``"adamax"``, ``"rmsprop"``, ``"adagrad"``,
            ``"adadelta"`` or ``"muon"``; a function from the rates by name to an ``UpdateRule``; or
            an ``UpdateRule`` itself, which has its own rate. If it is a module, its parameters are
            meta-learned.
        rule_options: The rule's further arguments, such as ``{"momentum": 0.9}``. A ``Parameter``
            among them is meta-learned as it is.
        clip_norm: Scale each inner gradient down to at most this norm.
        clip_value: Clamp each entry of an inner gradient to at most this size.
        rates: Other rates than ``lr``, by name pattern. The first pattern that matches counts.
        learn_rates: Meta-learn the rate of each group, or of those listed: a pattern of ``rates``,
            or ``"lr"`` for the rest.
        adapt: Patterns of the parameters that adapt. The others train only in the outer loop.
        freeze: Patterns of the parameters that train in neither loop. It clears their
            ``requires_grad``.
        support_loss: Another ``loss`` for the inner loop than for the queries. If it is a module,
            its parameters are meta-learned.
        support_objective: The same in the form of an ``objective``.
        batch_size: Take each step on this many support examples, drawn without replacement.
        learn_options: Those of the rule's arguments to meta-learn within their range, such as
            ``["momentum"]``.

    Examples:
        >>> class BiasOnly(GradientBased):
        ...     def choose_adapting(self, names):
        ...         return [name for name in names if name.endswith("bias")]
        >>> list(BiasOnly(torch.nn.Linear(1, 1), loss=torch.nn.MSELoss()).adapting_parameters())
        ['bias']
    """

    scheduled: ClassVar[tuple[str, ...]] = ("lr",)

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        loss: Loss | None = None,
        objective: Objective | None = None,
        norm: str | None = None,
        lr: Rate = 0.01,
        steps: int = 1,
        eval_steps: int | None = None,
        first_order: bool = False,
        truncate: int | None = None,
        rule: str | UpdateRule | Callable[..., UpdateRule] = "sgd",
        rule_options: Mapping[str, object] | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        rates: Mapping[str, float] | None = None,
        learn_rates: bool | Sequence[str] = False,
        adapt: Sequence[str] | None = None,
        freeze: Sequence[str] = (),
        support_loss: Loss | None = None,
        support_objective: Objective | None = None,
        batch_size: int | None = None,
        learn_options: Sequence[str] = (),
    ) -> None:
        super().__init__(model, loss=loss, objective=objective, norm=norm)
        require_number("lr", 0 if isinstance(lr, Tensor) else lr)
        require_count("steps", steps, minimum=0)
        require_count("eval_steps", eval_steps, minimum=0, optional=True)
        require_count("truncate", truncate, minimum=0, optional=True)
        require_count("batch_size", batch_size, optional=True)
        require_flag("first_order", first_order)
        self.lr, self.steps, self.eval_steps = lr, steps, eval_steps
        self.first_order, self.truncate = first_order, truncate
        # Private, since a subclass may already keep a batch_size of its own.
        self._batch_size = batch_size
        self.support_loss, self.support_objective = support_loss, support_objective
        _check_support_loss(support_loss, support_objective, is_cut=first_order or truncate == 0)
        self._rule_options, self._bounds = dict(rule_options or {}), (clip_norm, clip_value)
        self.finished_rule = rule if is_rule(rule) else None
        if self.finished_rule is None:
            self._make_rule = rule_maker(rule, self._rule_options)
        elif rule_options or rates or learn_rates or overrides(self, GradientBased, "rates"):
            raise InputError(
                "rule is a finished UpdateRule, so the algorithm's rates and rule_options cannot "
                "reach it. Pass a function from the rates to the rule."
            )
        parameters = dict(model.named_parameters())
        if not parameters:
            raise InputError("The model has no parameters to adapt.")
        allowed = list(parameters) if adapt is None else matching(parameters, adapt, "adapt")
        self._chosen = list(self.choose_adapting(allowed))
        like = next(iter(parameters.values())).real
        self.learnt_options: LearntOptions | None = None
        self._clipped(self.rule_with_rates({}))  # refuses bad options now
        if learn_options:
            settings = default_options(rule) | self._rule_options
            self.learnt_options = LearntOptions(learn_options, settings, like)
        if held := parameters_among(rule, self._rule_options):
            self.rule_parameters = torch.nn.ParameterList(held)
        self.rate_groups = RateGroups(self._chosen, rates or {}, learn_rates, like)
        self.freeze_parameters(freeze)

    # The hooks.

    def choose_adapting(self, names: list[str]) -> list[str]:
        """Return the names of the parameters that this method adapts.

        The constructor calls it once, when ``self.model`` is set.

        Args:
            names: The parameters that ``adapt=`` allows.
        """
        return names

    def starting_weights(self, support: SupportSet) -> Weights:
        """Return all the model's weights before the first step. Those that adapt require grad.

        Args:
            support: The examples of this adaptation.
        """
        return parameters_in(self.model)

    def loss_at_step(self, support: SupportSet, weights: Weights, step: int) -> Tensor:
        """Return the scalar that an inner step minimises.

        Args:
            support: The examples of this adaptation.
            weights: All the model's weights before the step.
            step: The step's number, counted from 0.
        """
        return support.loss(weights, step)

    def make_update_rule(self) -> UpdateRule:
        """Return the rule that turns gradients into new weights, for one adaptation."""
        return self.rule_with_rates(self.rates())

    # Parts for the hooks.

    def rates(self) -> dict[str, Rate]:
        """The inner learning rate of each parameter that may adapt, as it is now."""
        return self.rate_groups.rates(self.lr)

    def rule_with_rates(self, rates: Mapping[str, Rate]) -> UpdateRule:
        """The rule that ``rule`` and ``rule_options`` describe, with these rates.

        Args:
            rates: A number or a tensor for each adapting parameter, by name.
        """
        if self.finished_rule is not None:
            return self.finished_rule
        learnt = {} if self.learnt_options is None else self.learnt_options()
        return self._make_rule(rates, **self._rule_options | learnt)

    def adapting_parameters(self) -> Weights:
        """The model's parameters that adapt, by name.

        One that does not require grad is left out, unless none does. Then the start is frozen, and
        all adapt apart from those that ``freeze`` names.
        """
        own = parameters_in(self.model)
        trained = {name: own[name] for name in self._chosen if own[name].requires_grad}
        return trained or {name: own[name] for name in self._chosen if name not in self._frozen}

    def make_support_set(
        self,
        x: Batch,
        y: Batch,
        *,
        steps: int | None = None,
        ways: int | None = None,
        state: State | None = None,
    ) -> SupportSet:
        """The object that the hooks receive, for the arguments of ``adapt``.

        Args:
            x: The support set's inputs, with a row for each example.
            y: Its labels or target values.
            steps: The number of inner steps. ``None`` means ``default_steps()``.
            ways: The number of classes, or ``None`` in regression.
            state: The state that ``advance`` continues from, if it does.
        """
        has_own_loss = self.support_loss is not None or self.support_objective is not None
        is_reusable = self.support_objective is None and passes_input_unchanged(self)
        steps = self.default_steps() if steps is None else steps
        require_count("steps", steps, minimum=0)
        loss = self._own_support_loss if has_own_loss else self.loss
        trunk = Reuse(self.model, self._chosen) if is_reusable else None
        first, key = (0, None) if state is None else (state.step, state.batch_key)
        return SupportSet(x, y, ways, steps, loss, trunk, first, self._batch_size, key)

    # The inner loop.

    def adapt(
        self, x: Batch, y: Batch, *, steps: int | None = None, ways: int | None = None
    ) -> Weights:
        support = self.make_support_set(x, y, steps=steps, ways=ways)
        return self._inner_loop(support).last_state().weights

    def advance(
        self,
        x: Batch,
        y: Batch,
        state: State | None = None,
        *,
        steps: int | None = None,
        ways: int | None = None,
        extras: object = None,
    ) -> State:
        """Take inner steps on ``x, y``, and return a state that a later call can continue from.

        Two calls on the same examples equal one long call. ``state.weights`` is what ``predict``
        takes. It uses the four hooks, so a subclass whose ``adapt`` is not built on ``advance``
        must override this too.

        Args:
            x: The inputs for these steps, with a row for each example.
            y: Their labels or target values.
            state: What an earlier call returned. It is not changed. Without it, the steps begin at
                ``starting_weights``.
            steps: The number of further steps. ``None`` means ``default_steps()``.
            ways: The number of classes, or ``None`` in regression.
            extras: For an ``objective``. By default, the ``extras`` of the running task.

        Examples:
            >>> method = GradientBased(torch.nn.Linear(1, 1), loss=torch.nn.MSELoss(), rule="adam")
            >>> x, y = torch.randn(2, 8, 1)
            >>> state = method.advance(x, y, method.advance(x, y, steps=2), steps=3)
            >>> torch.equal(state.weights["bias"], method.adapt(x, y, steps=5)["bias"])
            True
        """
        self._require_continuable()

        def take_steps(x: Batch, y: Batch) -> Weights:
            nonlocal state
            state = None if state is None else self._resumed(state, steps)
            support = self.make_support_set(x, y, steps=steps, ways=ways, state=state)
            state = self._inner_loop(support, state).last_state()
            own = [n for n, p in parameters_in(self.model).items() if state.weights.get(n) is p]
            shared = tuple(name for name in own if name not in state.adapting)
            state = replace(state, batch_key=support.batch_key, shared=shared)
            with rewinding():  # so that later dropout does not depend on the number of calls
                return with_statistics(self, self.apply_masks(state.weights), x, y)

        with given(extras, ways):
            weights = adapted_weights(self, take_steps, x, y)
        assert state is not None
        return replace(state, weights=weights)

    def weights_by_step(self, task: Task, *, steps: int | None = None) -> Iterator[Weights]:
        if overrides(self, GradientBased, "adapt"):  # which may do more than take the steps
            return super().weights_by_step(task, steps=steps)
        scope = entered(task, current_scope())._replace(masks=masks_of(self.model))
        with exact_kernels(scope=scope._replace(keep_graph=wants_graph())), autograd_enabled():
            x, y = task.support_x, task.support_y
            return self._inner_loop(self.make_support_set(x, y, steps=steps, ways=task.ways)).path()

    def _inner_loop(self, support: SupportSet, state: State | None = None) -> InnerLoop:
        """The support set's steps, from the state or else from the starting weights."""
        weights = self.starting_weights(support) if state is None else state.weights
        rule, loss_at = self._clipped(self.make_update_rule()), partial(self.loss_at_step, support)
        with without_function_modes():
            adapting = [name for name in self._chosen if weights[name].requires_grad]
        state = state or start(weights, rule, adapt=adapting or list(self.adapting_parameters()))
        return InnerLoop(loss_at, state, rule, support.steps, self.first_order, self.truncate)

    def _require_continuable(self) -> None:
        """``advance`` would silently leave out whatever an overriding ``adapt`` adds."""
        if (
            overrides(self, GradientBased, "adapt")
            and not overrides(self, GradientBased, "advance")
            and self not in current_scope().running
            and "advance" not in inspect.unwrap(type(self).adapt).__code__.co_names
        ):
            raise InputError(
                f"{type(self).__name__} overrides adapt, which advance does not call, so the two "
                "would be different methods. Move the change into a hook such as loss_at_step, or "
                "override advance too. If the hooks are enough, it can just call super().advance."
            )

    def _resumed(self, state: State, steps: int | None) -> State:
        require_state(state)
        own = parameters_in(self.model)
        if missing := [name for name in own if name not in state.weights]:
            raise InputError(f"state is of another model: it has no weight {listing(missing)}.")
        if steps is None and self.default_steps() == 0:
            raise InputError(
                f"This {type(self).__name__} takes no inner steps, so further examples would not "
                "change the state. Pass steps=, or adapt to all the examples at once."
            )
        weights, memory = map_tensors(usable_by_autograd, (state.weights, state.memory))
        weights = without_support_statistics(self.model, self.norm, weights)
        shared = {name: weight for name, weight in own.items() if name in state.shared}
        return replace(state, weights=weights | shared, memory=memory)

    def _clipped(self, rule: UpdateRule) -> UpdateRule:
        norm, value = self._bounds
        return rule if norm is None and value is None else Clipped(rule, norm=norm, value=value)

    def _own_support_loss(self, weights: Weights, x: Batch, y: Batch) -> Tensor:
        own = problem_of(self)._replace(loss=self.support_loss, objective=self.support_objective)
        return total(own.score(weights, x, y, with_metrics=False).losses)


def _check_support_loss(loss: object, objective: object, *, is_cut: bool) -> None:
    function = objective if loss is None else loss
    if function is not None and (None not in (loss, objective) or not callable(function)):
        raise InputError(
            "Give at most one function: support_loss=fn(prediction, y) or "
            "support_objective=fn(model, x, y, extras)."
        )
    modules = [each for each in (loss, objective) if isinstance(each, torch.nn.Module)]
    if is_cut and any(p.requires_grad for module in modules for p in module.parameters()):
        raise InputError(
            "A support loss is learnt through the second-order term, which this method leaves "
            "out. Use a second-order method, or freeze the loss's parameters."
        )
