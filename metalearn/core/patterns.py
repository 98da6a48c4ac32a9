"""Choosing parameters by shell patterns over their names."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

import torch

from metalearn.core.errors import InputError, suggestion


def matching(names: Collection[str], patterns: str | Iterable[str], argument: str) -> list[str]:
    """The names that match any pattern, in their own order. Each pattern must match one."""
    if not isinstance(patterns, Iterable):
        raise InputError(
            f"{argument} must be a list of name patterns, not {patterns!r}.", argument=argument
        )
    found: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else map(str, patterns):
        matches = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
        if not matches:
            is_module = any(name.startswith(f"{pattern}.") for name in names)
            hint = f"Did you mean '{pattern}.*'?" if is_module else suggestion(pattern, names)
            raise InputError(
                f"{argument} has {pattern!r}, which matches no parameter. {hint}", argument=argument
            )
        found.update(matches)
    return [name for name in names if name in found]


def freeze_matching(model: torch.nn.Module, patterns: str | Iterable[str]) -> None:
    parameters = dict(model.named_parameters())
    for name in matching(parameters, patterns, "freeze"):
        parameters[name].requires_grad_(False)
