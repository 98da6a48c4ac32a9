"""Pieces that the built-in models share."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor

from metalearn import nn
from metalearn.core.errors import InputError, require_choice, require_count
from metalearn.core.trees import Weights

Init = TypeVar("Init", bound=Callable[..., None])


def described(init: Init) -> Init:
    """Keep a built-in model's arguments, from which a predictor builds it again."""

    @functools.wraps(init)
    def keeping(model: torch.nn.Module, *args: object, **kwargs: object) -> None:
        init(model, *args, **kwargs)
        if type(model).__module__ == init.__module__:  # a subclass is the user's own
            _, *given = inspect.signature(init).bind(model, *args, **kwargs).arguments.items()
            plain = {k: v if isinstance(v, int | float | str) else list(v) for k, v in given}
            target = f"metalearn.models.{type(model).__name__}"
            vars(model)["description"] = {"_target_": target, **plain}

    return cast(Init, keeping)


class BodyAndHead(nn.Module):
    def __init__(self, body: Sequence[torch.nn.Module], features: int, outputs: int) -> None:
        super().__init__()
        require_count("outputs", outputs)
        self.body = nn.Sequential(*body)
        self.head = nn.Linear(features, outputs)

    def forward(self, x: Tensor, *, weights: Weights | None = None) -> Tensor:  # type: ignore[override]
        return self.head(self.body(x)) if weights is None else self(x, weights=weights)


class SpatialMean(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((-2, -1))


def norm_layer(norm: str, channels: int, *, images: bool) -> torch.nn.Module:
    require_choice("norm", norm, ("batch", "layer", "group", "none"))
    if norm == "batch":
        return nn.BatchNorm2d(channels) if images else nn.BatchNorm1d(channels)
    if norm == "layer":
        return nn.GroupNorm(1, channels) if images else nn.LayerNorm(channels)
    if norm == "group":
        # At most eight groups, of four channels or more: a group of one value is always zero.
        groups = max(g for g in range(1, 9) if g == 1 or (channels % g == 0 and channels >= 4 * g))
        return nn.GroupNorm(groups, channels)
    return torch.nn.Identity()


def widths(name: str, values: Sequence[int], count: int | None = None) -> list[int]:
    if not isinstance(values, Sequence) or count not in (None, len(values)):
        wanted = f"a list of {count or 'some'} widths, such as {[64] * (count or 2)}"
        raise InputError(f"{name} must be {wanted}, not {values!r}.", argument=name)
    for value in values:
        require_count(f"Each of {name}", value)
    return list(values)


def feature_count(in_shape: int | Sequence[int]) -> int:
    return math.prod(widths("in_shape", [in_shape] if isinstance(in_shape, int) else in_shape))


def image_shape(model: str, in_shape: Sequence[int], smallest: int) -> list[int]:
    shape = widths("in_shape", in_shape)
    if len(shape) != 3 or min(shape[1:]) < smallest:
        raise InputError(
            f"{model} takes images of shape (channels, height, width), at least {smallest} pixels "
            f"a side, but the inputs have shape {tuple(shape)}. Use an MLP for such data."
        )
    return shape
