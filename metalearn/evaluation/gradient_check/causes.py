"""Establishing, by experiment, why a gradient differs from finite differences."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from metalearn.core.devices import random_state_kept
from metalearn.core.task import Task
from metalearn.evaluation.gradient_check.differences import Differences
from metalearn.inner.second_order import nodes_behind
from metalearn.learner.algorithm import Algorithm

_MOST_CUTS_TO_TRY = 16


def established_causes(
    algorithm: Algorithm, task: Task, differences: Differences, names: Sequence[str]
) -> list[str]:
    """The cuts and custom functions that are shown to make the gradient of ``names`` wrong."""
    return _harmful_cuts(algorithm, task, differences, names) + _wrong_backwards(
        algorithm, task, differences
    )


def _harmful_cuts(
    algorithm: Algorithm, task: Task, differences: Differences, names: Sequence[str]
) -> list[str]:
    def agrees_holding(places: list[str]) -> bool:
        return not Differences(algorithm, task, held=places).compare(names).is_wrong

    needed = list(differences.cuts)
    if not needed or len(needed) > _MOST_CUTS_TO_TRY or not agrees_holding(needed):
        return []
    for place in list(needed):
        others = [other for other in needed if other != place]
        if others and agrees_holding(others):
            needed = others
    return needed


def _wrong_backwards(algorithm: Algorithm, task: Task, differences: Differences) -> list[str]:
    """Test each custom ``autograd.Function`` alone, on the inputs that it got in this task."""
    functions = {getattr(node, "_forward_cls", None) for node in nodes_behind(differences.root, ())}
    inputs: dict[Any, tuple[Any, ...]] = {}

    def forward(function: Any, original: Any, *args: Any) -> Any:
        has_context = function.setup_context is torch.autograd.Function.setup_context
        inputs.setdefault(function, tuple(map(_as_leaf, args[has_context:])))
        return original(*args)

    with ExitStack() as restore:
        for function in filter(None, functions):
            restore.callback(setattr, function, "forward", staticmethod(function.forward))
            function.forward = staticmethod(partial(forward, function, function.forward))
        algorithm.objective(task)
    return sorted(f"{f.__name__}.backward" for f, args in inputs.items() if _is_wrong(f, args))


def _as_leaf(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)


def _is_wrong(function: Any, inputs: tuple[Any, ...]) -> bool:
    options: dict[str, Any] = {"raise_exception": False, "fast_mode": True}
    options["check_undefined_grad"] = False
    with warnings.catch_warnings(action="ignore"), random_state_kept():
        try:
            return not (
                torch.autograd.gradcheck(function.apply, inputs, **options)
                and torch.autograd.gradgradcheck(function.apply, inputs, **options)
            )
        except (RuntimeError, ValueError):  # it cannot be tested alone, which shows nothing
            return False
