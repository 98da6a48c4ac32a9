"""Differentiable update rules. Each equals its namesake in ``torch.optim``, step for step."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_flag, require_number
from metalearn.core.weights import Weights

Rate: TypeAlias = float | Tensor


class UpdateRule(Protocol):
    """Two pure functions. The state is tensors, nested in dicts and tuples at will."""

    def init(self, weights: Weights) -> Any:
        """The state before the first step."""

    def update(self, weights: Weights, gradients: Weights, state: Any, step: int) -> dict[str, Any]:
        """Return ``{"weights": ..., "state": ...}``, with a new weight for each gradient."""


def safe_sqrt(x: Tensor) -> Tensor:
    """Its slope at 0 is 0. That of ``sqrt`` is infinite, and turns a zero gradient into NaN."""
    is_zero = x <= 0
    return x.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def by_component(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Apply an elementwise function to real and imaginary parts apart, as ``torch.optim`` does."""
    if not tensors[0].is_complex():
        return function(*tensors)
    parts = function(*(torch.stack([tensor.real, tensor.imag], -1) for tensor in tensors))
    return torch.complex(*parts.unbind(-1))


@dataclass(frozen=True)
class _TensorByTensor:
    lr: Rate | Mapping[str, Rate]
    _: KW_ONLY
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.lr, Tensor | Mapping):
            require_number("lr", self.lr)
        for name, value in vars(self).items():
            if name in ("weight_decay", "momentum", "dampening", "eps", "alpha"):
                require_number(name, value)
            elif name in ("nesterov", "centered"):
                require_flag(name, value)

    def init(self, weights: Weights) -> dict[str, Weights]:
        return {name: {} for name in weights}

    def update(self, weights: Weights, gradients: Weights, state: Any, step: int) -> dict[str, Any]:
        moved, state = {}, dict(state)
        for name, gradient in gradients.items():
            if isinstance(self.lr, Mapping) and name not in self.lr:
                raise InputError(f"lr has no rate for {name!r}. Give one for each adapting weight.")
            lr = self.lr[name] if isinstance(self.lr, Mapping) else self.lr
            state[name] = dict(state[name])
            direction = partial(self._direction, memory=state[name])
            moved[name] = weights[name] - lr * by_component(direction, weights[name], gradient)
        return {"weights": moved, "state": state}

    def _direction(self, weight: Tensor, gradient: Tensor, memory: Weights) -> Tensor:
        """What the rate multiplies. It updates ``memory``, which is this step's own copy."""
        raise NotImplementedError

    def _decayed(self, direction: Tensor, weight: Tensor) -> Tensor:
        return direction + self.weight_decay * weight if self.weight_decay else direction


def _average(memory: Weights, name: str, value: Tensor, kept: float) -> Tensor:
    fresh = (1 - kept) * value
    memory[name] = kept * memory[name] + fresh if name in memory else fresh
    return memory[name]


def _velocity(memory: Weights, push: Tensor, momentum: float, dampening: float = 0) -> Tensor:
    if "velocity" in memory:
        push = momentum * memory["velocity"] + (1 - dampening) * push
    memory["velocity"] = push
    return push


@dataclass(frozen=True, kw_only=True)
class SGD(_TensorByTensor):
    """Gradient descent. ``lr`` is one rate, or one for each name; a tensor can be meta-learned."""

    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (not self.momentum or self.dampening):
            raise InputError(
                "nesterov needs a momentum above 0, and no dampening.", argument="nesterov"
            )

    def _direction(self, weight: Tensor, gradient: Tensor, memory: Weights) -> Tensor:
        gradient = self._decayed(gradient, weight)
        if not self.momentum:
            return gradient
        velocity = _velocity(memory, gradient, self.momentum, self.dampening)
        return gradient + self.momentum * velocity if self.nesterov else velocity


@dataclass(frozen=True, kw_only=True)
class Adam(_TensorByTensor):
    """Adam, whose meta-gradient stays finite where a gradient is exactly 0."""

    betas: Sequence[float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        betas = self.betas if isinstance(self.betas, Sequence) else ()
        if len(betas) != 2 or not all(isinstance(b, int | float) and 0 <= b < 1 for b in betas):
            raise InputError(
                f"betas must be two numbers from 0 to below 1, not {self.betas!r}.",
                argument="betas",
            )

    def _direction(self, weight: Tensor, gradient: Tensor, memory: Weights) -> Tensor:
        return self._scaled(self._decayed(gradient, weight), memory)

    def _scaled(self, gradient: Tensor, memory: Weights) -> Tensor:
        # The bias corrections are tensors, so that every step is the same compiled code.
        (first, second), one = self.betas, gradient.new_ones(())
        mean = _average(memory, "mean", gradient, first) / _average(memory, "first", one, first)
        square = _average(memory, "square", gradient * gradient, second)
        return mean / (safe_sqrt(square / _average(memory, "second", one, second)) + self.eps)


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam with decoupled weight decay."""

    weight_decay: float = 0.01

    def _direction(self, weight: Tensor, gradient: Tensor, memory: Weights) -> Tensor:
        return self._decayed(self._scaled(gradient, memory), weight)


@dataclass(frozen=True, kw_only=True)
class RMSprop(_TensorByTensor):
    """RMSprop, whose meta-gradient stays finite where a gradient is exactly 0."""

    alpha: float = 0.99
    eps: float = 1e-8
    momentum: float = 0.0
    centered: bool = False

    def _direction(self, weight: Tensor, gradient: Tensor, memory: Weights) -> Tensor:
        gradient = self._decayed(gradient, weight)
        square = _average(memory, "square", gradient * gradient, self.alpha)
        if self.centered:
            square = square - _average(memory, "mean", gradient, self.alpha) ** 2
        scaled = gradient / (safe_sqrt(square) + self.eps)
        return _velocity(memory, scaled, self.momentum) if self.momentum else scaled
