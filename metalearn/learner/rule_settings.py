"""The settings of the inner update rule: which rule, its rates and its options, fixed or learnt."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing, require_choice, require_number, require_type
from metalearn.core.parameters import matching
from metalearn.core.trees import tensors_in
from metalearn.inner import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, Muon, RMSprop, UpdateRule
from metalearn.inner.rules import Rate, TensorByTensor

_RULES: dict[str, type[TensorByTensor]] = {
    rule.__name__.lower(): rule
    for rule in (SGD, Adam, AdamW, RMSprop, Adagrad, Adadelta, Adamax, Muon)
}


def rule_maker(rule: Any, options: Collection[str]) -> Callable[..., UpdateRule]:
    """The function from the rates and the options to an ``UpdateRule``."""
    made = rule.func if isinstance(rule, partial) else rule
    if issubclass(made if inspect.isclass(made) else type(made), torch.optim.Optimizer):
        raise InputError(
            "rule cannot be an optimizer from torch.optim, which changes weights in place and so "
            f"has no meta-gradient. Use one of {listing(_RULES)}, with its settings in "
            "rule_options, or write an ml.inner.UpdateRule."
        )
    if callable(rule):
        return rule
    require_choice("rule", rule, _RULES)
    for option in options:
        require_choice(f"An option of the rule {rule!r}", option, default_options(rule))
    return _RULES[rule]


def default_options(rule: object) -> dict[str, object]:
    """The settings of a rule that is given by name."""
    fields = dataclasses.fields(_RULES[rule]) if isinstance(rule, str) else ()
    return {field.name: field.default for field in fields if field.name != "lr"}


_THE_REST = "lr"


class RateGroups(torch.nn.Module):
    """A parameter belongs to the first pattern that it matches, else to the group ``"lr"``.

    A learnt rate is its setting plus an offset, so a new setting always takes effect.
    """

    def __init__(self, names: list[str], rates: Mapping[str, float], learn: Any, like: Tensor):
        super().__init__()
        require_type("rates", rates, Mapping, "a dict from name patterns to numbers")
        self._settings, self._groups = dict(rates), dict.fromkeys(names, _THE_REST)
        for pattern, rate in reversed(self._settings.items()):  # so that the first one counts
            require_number(f"The rate of {pattern!r}", rate)
            self._groups |= dict.fromkeys(matching(names, [pattern], "rates"), pattern)
        groups = list(dict.fromkeys(self._groups.values()))
        if empty := [pattern for pattern in rates if pattern not in groups]:
            raise InputError(
                f"rates has {empty[0]!r}, but earlier patterns take all that it matches. Put it "
                "first."
            )
        if isinstance(learn, bool):
            learn = groups if learn else []
        is_list = isinstance(learn, Sequence) and not isinstance(learn, str)
        self._learnt = list(learn) if is_list else [learn]
        for group in self._learnt:
            require_choice("learn_rates", group, groups)
        self.offsets = torch.nn.Parameter(like.new_zeros(len(self._learnt))) if learn else None

    def rates(self, lr: Rate) -> dict[str, Rate]:
        rates: dict[str, Rate] = {**self._settings, _THE_REST: lr}
        if self.offsets is not None:
            for group, offset in zip(self._learnt, self.offsets, strict=True):
                rates[group] = rates[group] + offset
        return {name: rates[group] for name, group in self._groups.items()}


_SHARES = ("momentum", "dampening", "betas", "alpha", "rho")


class LearntOptions(torch.nn.Module):
    """Each is learnt as an offset to its logit or its logarithm, so that it stays in its range."""

    def __init__(self, names: Sequence[str], settings: Mapping[str, Any], like: Tensor) -> None:
        super().__init__()
        numeric = [name for name, value in settings.items() if not isinstance(value, bool)]
        self._starts: dict[str, list[float]] = {}
        for name in [names] if isinstance(names, str) else names:
            require_choice("learn_options", name, numeric)
            values = list(settings[name]) if name == "betas" else [settings[name]]
            limit = 1 if name in _SHARES else math.inf
            if not all(isinstance(value, int | float) and 0 < value < limit for value in values):
                raise InputError(
                    f"learn_options needs {name} to start above 0{' and below 1' * (limit == 1)}, "
                    f"not at {settings[name]!r}. Set it in rule_options."
                )
            self._starts[name] = [math.log(v / (1 - v) if limit == 1 else v) for v in values]
            self.register_parameter(name, torch.nn.Parameter(like.new_zeros(len(values))))

    def forward(self) -> dict[str, object]:
        options: dict[str, object] = {}
        for name, starts in self._starts.items():
            inverse = torch.sigmoid if name in _SHARES else torch.exp
            offsets = self.get_parameter(name)
            values = tuple(inverse(start + offsets[place]) for place, start in enumerate(starts))
            options[name] = values if name == "betas" else values[0]
        return options


def parameters_among(rule: object, options: Mapping[str, object]) -> list[torch.nn.Parameter]:
    """The ``Parameter`` objects in a built-in rule's settings, which belong to the algorithm."""
    if isinstance(rule, TensorByTensor):
        options = vars(rule)
    elif not isinstance(rule, str):
        return []
    values = [list(v) if isinstance(v, torch.nn.ParameterList) else v for v in options.values()]
    return [tensor for tensor in tensors_in(values) if isinstance(tensor, torch.nn.Parameter)]


class WeightTable(torch.nn.Module):
    """Parameters or buffers under the model's names. State dicts spell their dots as slashes."""

    def __init__(self, tensors: Mapping[str, Tensor], *, learnt: bool = True) -> None:
        super().__init__()
        kind = torch.nn.Parameter if learnt else torch.nn.Buffer
        for name, tensor in tensors.items():
            setattr(self, name.replace(".", "/"), kind(tensor))

    def tensors(self) -> dict[str, Tensor]:
        held = *self.named_parameters(), *self.named_buffers()
        return {name.replace("/", "."): tensor for name, tensor in held}
