"""The inner loop's settings, which all algorithms that adapt by gradient steps share."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from metalearn.core.errors import (
    InputError,
    require_choice,
    require_count,
    require_flag,
    require_number,
)
from metalearn.core.patterns import freeze_matching, matching
from metalearn.core.weights import Weights
from metalearn.inner import SGD, Adam, AdamW, Clipped, RMSprop, UpdateRule, unroll
from metalearn.inner.rules import Rate
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import Loss, Objective, total
from metalearn.learner.rates import RateGroups
from metalearn.nn.trunk import Trunk

_RULES: dict[str, Any] = {"sgd": SGD, "adam": Adam, "adamw": AdamW, "rmsprop": RMSprop}


class Descent(Algorithm):
    """Adapts by gradient steps on the support set.

    Args:
        lr: The inner learning rate. It may be assigned to at any time.
        steps: Inner steps in training mode.
        eval_steps: Inner steps in eval mode. Defaults to ``steps``.
        first_order: Treat the inner gradients as constants.
        truncate: Differentiate through only so many last steps; those before are first order.
        rule: ``"sgd"``, ``"adam"``, ``"adamw"``, ``"rmsprop"``, or a function from the rates by
            name to an ``UpdateRule``. ``rule_options`` are its further arguments.
        clip_norm, clip_value: Bounds on each inner gradient's norm and on its entries.
        rates: Other rates than ``lr``, by name pattern. The first that matches counts.
        learn_rates: Meta-learn the rate of each group, or of those listed: a pattern of
            ``rates``, or ``"lr"`` for the rest.
        adapt: Patterns of the parameters that adapt. The others train only in the outer loop.
        freeze: Patterns of those that train in neither. It clears their ``requires_grad``.
        support_loss, support_objective: What the inner loop descends, if not the query's loss. A
            module's parameters are meta-learned.

    The other arguments are ``Algorithm``'s.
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
        rule: str | Callable[..., UpdateRule] = "sgd",
        rule_options: Mapping[str, Any] | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        rates: Mapping[str, float] | None = None,
        learn_rates: bool | Sequence[str] = False,
        adapt: Sequence[str] | None = None,
        freeze: Sequence[str] = (),
        support_loss: Loss | None = None,
        support_objective: Objective | None = None,
    ) -> None:
        super().__init__(model, loss=loss, objective=objective, norm=norm)
        if not isinstance(lr, Tensor):
            require_number("lr", lr)
        require_count("steps", steps, minimum=0)
        for name, count in (("eval_steps", eval_steps), ("truncate", truncate)):
            if count is not None:
                require_count(name, count, minimum=0)
        require_flag("first_order", first_order)
        self.lr, self.steps, self.eval_steps = lr, steps, eval_steps
        self.first_order, self.truncate = first_order, truncate
        self.support_loss, self.support_objective = support_loss, support_objective
        _check_support_loss(support_loss, support_objective, is_cut=first_order or truncate == 0)
        self._rule_options = dict(rule_options or {})
        self._make_rule = _rule_maker(rule, self._rule_options)
        self._bounds = {"norm": clip_norm, "value": clip_value}
        self._clipped(self._rule({}))  # refuses bad options now
        parameters = dict(model.named_parameters())
        if not parameters:
            raise InputError("The model has no parameters to adapt.")
        self._chosen = self._choose(
            parameters if adapt is None else matching(parameters, adapt, "adapt")
        )
        like = next(iter(parameters.values()))
        self.rate_groups = RateGroups(self._chosen, rates or {}, learn_rates, like)
        freeze_matching(model, freeze)

    def adapt(
        self, x: Any, y: Any, *, steps: int | None = None, ways: int | None = None
    ) -> Weights:
        return self._descend(x, y, steps)

    def rates(self) -> dict[str, Rate]:
        """The inner learning rate of each parameter that may adapt, as it is now."""
        return self.rate_groups(self.lr)

    def _choose(self, names: Collection[str]) -> list[str]:
        """Of the parameters that the user lets adapt, those that the method does."""
        return list(names)

    def _adapting(self) -> Weights:
        parameters = dict(self.model.named_parameters())
        return {name: parameters[name] for name in self._chosen if parameters[name].requires_grad}

    def _rule(self, rates: Mapping[str, Rate]) -> UpdateRule:
        return self._make_rule(rates, **self._rule_options)

    def _clipped(self, rule: UpdateRule) -> UpdateRule:
        is_bounded = any(bound is not None for bound in self._bounds.values())
        return Clipped(rule, **self._bounds) if is_bounded else rule

    def _support_loss(self, weights: Weights, x: Any, y: Any) -> Tensor:
        if self.support_loss is None and self.support_objective is None:
            return self.loss(weights, x, y)
        return total(
            self._score_by(self.support_loss, self.support_objective, weights, x, y).losses
        )

    def _trunk(self, replaced: Collection[str]) -> Trunk:
        if self._objective is not None or self.support_objective is not None:
            return Trunk(self.model, ())  # it may give the model another input at each step
        changing = {*replaced, *self._adapting()}
        return Trunk(self.model, dict(self.model.named_parameters()).keys() - changing)

    def _descend(
        self,
        x: Any,
        y: Any,
        steps: int | None,
        *,
        start: Weights | None = None,
        rule: UpdateRule | None = None,
        loss_at: Callable[[Weights, int], Tensor] | None = None,
        trunk: Trunk | None = None,
    ) -> Weights:
        """Step from the model's weights, with ``start`` in the place of some.

        A ``trunk`` that is given has made its first pass.
        """
        steps, start = self.default_steps() if steps is None else steps, start or {}
        shared = trunk or (self._trunk(start) if steps > 1 else Trunk(self.model, ()))

        def on_support(weights: Weights, step: int) -> Tensor:
            with shared.around(weights, is_first=step == 0 and trunk is None):
                return self._support_loss(weights, x, y)

        return unroll(
            loss_at or on_support,
            {**dict(self.model.named_parameters()), **start},
            self._clipped(rule or self._rule(self.rates())),
            steps,
            first_order=self.first_order,
            adapt=self._chosen,
            truncate=self.truncate,
        )


def refuse_options(method: str, options: Mapping[str, Any], *names: str, because: str) -> None:
    for name in names:
        if name in options:
            raise InputError(
                f"{name} does not apply to {method}, which {because}. Leave it out.", argument=name
            )


def _rule_maker(rule: Any, options: Collection[str]) -> Callable[..., UpdateRule]:
    if callable(rule):
        return rule
    require_choice("rule", rule, _RULES)
    valid = [field.name for field in dataclasses.fields(_RULES[rule]) if field.name != "lr"]
    for option in options:
        require_choice(f"An option of the rule {rule!r}", option, valid)
    return _RULES[rule]


def _check_support_loss(loss: Any, objective: Any, *, is_cut: bool) -> None:
    given = [function for function in (loss, objective) if function is not None]
    if len(given) > 1 or not all(map(callable, given)):
        raise InputError(
            "Give at most one function: support_loss=fn(prediction, y) or "
            "support_objective=fn(model, x, y, extras)."
        )
    modules = [function for function in given if isinstance(function, torch.nn.Module)]
    if is_cut and any(p.requires_grad for module in modules for p in module.parameters()):
        raise InputError(
            "A support loss is learnt through the second-order term, which this method leaves "
            "out. Use a second-order one, or freeze the loss's parameters."
        )
