"""What the arguments ``rule`` and ``rule_options`` may be."""

import dataclasses
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch

from metalearn.core.errors import InputError, listing, require_choice
from metalearn.inner import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, RMSprop, UpdateRule

_RULES: dict[str, Any] = {
    rule.__name__.lower(): rule for rule in (SGD, Adam, AdamW, RMSprop, Adagrad, Adadelta, Adamax)
}


def is_finished_rule(rule: Any) -> bool:
    """Whether it is an ``UpdateRule`` already, and not a name or a function that makes one."""
    return not inspect.isclass(rule) and hasattr(rule, "init") and hasattr(rule, "update")


def rule_maker(rule: Any, options: Collection[str]) -> Callable[..., UpdateRule]:
    """The function from the rates and the options to an ``UpdateRule``."""
    made = getattr(rule, "func", rule)  # of a functools.partial
    if issubclass(made if inspect.isclass(made) else type(made), torch.optim.Optimizer):
        raise InputError(
            "rule cannot be an optimizer from torch.optim, which changes weights in place and so "
            f"has no meta-gradient. Use one of {listing(_RULES)}, with its settings in "
            "rule_options, or write an ml.inner.UpdateRule.",
            argument="rule",
        )
    if callable(rule):
        return rule
    require_choice("rule", rule, _RULES)
    valid = [field.name for field in dataclasses.fields(_RULES[rule]) if field.name != "lr"]
    for option in options:
        require_choice(f"An option of the rule {rule!r}", option, valid)
    return _RULES[rule]


def default_options(rule: Any) -> dict[str, Any]:
    """The settings of a rule that is given by name."""
    fields = dataclasses.fields(_RULES[rule]) if isinstance(rule, str) else ()
    return {field.name: field.default for field in fields if field.name != "lr"}
