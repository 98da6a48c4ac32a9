"""Differentiable update rules. Each equals its namesake in ``torch.optim``, or ``ml.Muon``.

Any numeric setting may be a tensor, which then gets a meta-gradient.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeGuard, runtime_checkable

import torch
from torch import Tensor

from metalearn.core.errors import InputError, invalid, require_flag, require_number
from metalearn.core.kernels import kernels_suspended
from metalearn.core.trees import Weights
from metalearn.inner.solvers import dot

Rate: TypeAlias = float | Tensor
#: One rate for all the weights, or one for each by name.
Rates: TypeAlias = Rate | Mapping[str, Rate]

_NUMBERS = {"weight_decay", "momentum", "dampening", "eps", "eps_root", "alpha", "rho", "lr_decay"}
_NUMBERS |= {"lr", "initial_accumulator_value"}
#: Muon leaves a thinner matrix, such as an input layer or a small head, to AdamW.
_FEWEST_DIRECTIONS = 16
#: The polynomial that pushes all singular values towards 1, and how often Muon applies it.
_COEFFICIENTS, _ITERATIONS = (3.4445, -4.775, 2.0315), 5
#: About the size of an entry of Adam's step, so that one rate serves Muon and Adam.
_STEP_SIZE = 0.2


@runtime_checkable
class UpdateRule(Protocol):
    """What ``unroll`` needs of an optimizer: two functions that change none of their arguments.

    The state is tensors, in any nesting of dicts and tuples.
    """

    def init(self, weights: Weights) -> Any:
        """Return the state before the first step.

        Args:
            weights: The weights that adapt, by name.
        """

    def update(self, weights: Weights, gradients: Weights, state: Any, step: int) -> dict[str, Any]:
        """Return ``{"weights": ..., "state": ...}``, with a new weight for each gradient.

        Args:
            weights: The weights before this step, by name.
            gradients: The gradients of those that adapt.
            state: What ``init`` or the previous update returned.
            step: The step's number, counted from 0.
        """


def is_rule(value: object) -> TypeGuard[UpdateRule]:
    """Whether it is an ``UpdateRule`` already, and not a name or a class that makes one."""
    return isinstance(value, UpdateRule) and not isinstance(value, type)


def kind_of(rule: object) -> str:
    """A name that is equal for rules which can continue from each other's memory."""
    if isinstance(rule, Clipped):  # it has no memory of its own
        return kind_of(rule.rule)
    if isinstance(rule, TensorByTensor):
        return type(rule).__name__
    parts = getattr(rule, "__dict__", {}).values()
    held = [each for part in parts for each in (part if isinstance(part, list | tuple) else [part])]
    wrapped = {kind_of(each) for each in held if isinstance(each, TensorByTensor | Clipped)}
    return " around ".join([type(rule).__name__, *sorted(wrapped)])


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
class TensorByTensor:
    """The base of the built-in rules."""

    lr: Rates | Sequence[Rates] | Callable[[int], Rates]
    _: KW_ONLY
    weight_decay: Rate = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("nesterov", "centered"):
                require_flag(name, value)
            elif name == "betas":
                require_betas(value)
            elif name in _NUMBERS and not isinstance(value, Tensor):
                require_number(name, 0 if name == "lr" and _has_many_rates(value) else value)

    def init(self, weights: Weights) -> dict[str, Weights]:
        return {name: {} for name in weights}

    def update(self, weights: Weights, gradients: Weights, state: Any, step: int) -> dict[str, Any]:
        rates, moved, state = self._rates_at(step), {}, dict(state)
        by_name = rates if isinstance(rates, Mapping) else dict.fromkeys(gradients, rates)
        with kernels_suspended():
            for name, gradient in gradients.items():
                if (lr := by_name.get(name)) is None:
                    raise InputError(f"lr has no rate for {name!r}. Give one for each weight.")
                weight, state[name] = weights[name], dict(state[name])
                direction = by_component(partial(self._direction, state[name]), weight, gradient)
                if isinstance(lr, Tensor):
                    moved[name] = weight - lr * direction
                else:
                    moved[name] = weight.add(direction, alpha=-lr)
                if moved[name].shape != weight.shape:
                    raise InputError(
                        f"A tensor among the rule's settings changes the shape of {name!r}. Use "
                        "scalars, or tensors of the weight's shape. For a rate at each step, give "
                        "lr=list(rates)."
                    )
        return {"weights": moved, "state": state}

    def _rates_at(self, step: int) -> Rates:
        rates: Any = self.lr
        if _is_list(rates):
            return rates[min(step, len(rates) - 1)]
        return rates(step) if callable(rates) and not isinstance(rates, Mapping) else rates

    def _direction(self, memory: Weights, weight: Tensor, gradient: Tensor) -> Tensor:
        """What the rate multiplies. It updates ``memory``, which is this step's own copy."""
        if not _is_on(decay := self.weight_decay):
            return self._scaled(gradient, memory)
        if isinstance(self, AdamW):  # its decay is decoupled
            return _plus(self._scaled(gradient, memory), decay, weight)
        return self._scaled(_plus(gradient, decay, weight), memory)

    def _scaled(self, gradient: Tensor, memory: Weights) -> Tensor:
        raise NotImplementedError


def _is_list(rates: object) -> bool:
    return isinstance(rates, (list, tuple, torch.nn.ParameterList)) and len(rates) > 0


def _has_many_rates(lr: object) -> bool:
    return isinstance(lr, Mapping) or _is_list(lr) or callable(lr)


def _is_on(setting: Rate) -> bool:
    """A tensor counts even at 0, where it still has a gradient."""
    return isinstance(setting, Tensor) or setting != 0


def require_betas(betas: Any) -> None:
    def is_share(beta: object) -> bool:
        return isinstance(beta, Tensor) or (isinstance(beta, int | float) and 0 <= beta < 1)

    shape = betas.shape if isinstance(betas, Tensor) else _is_list(betas) and (len(betas),)
    if shape != (2,) or not all(map(is_share, betas)):
        raise invalid("betas", betas, "two numbers from 0 to below 1")


def _plus(base: Tensor, share: Rate, value: Tensor) -> Tensor:
    """With a number, it is one pass over the tensors. Such passes are most of a rule's time."""
    return base + share * value if isinstance(share, Tensor) else base.add(value, alpha=share)


def _average(memory: Weights, name: str, value: Tensor, kept: Rate) -> Tensor:
    if name not in memory:
        memory[name] = (1 - kept) * value
    elif isinstance(kept, Tensor) or memory[name].dtype != value.dtype:
        memory[name] = kept * memory[name] + (1 - kept) * value
    else:
        memory[name] = memory[name].lerp(value, 1 - kept)
    return memory[name]


def _velocity(memory: Weights, push: Tensor, momentum: Rate, dampening: Rate = 0) -> Tensor:
    if "velocity" in memory:
        push = (1 - dampening) * push if _is_on(dampening) else push
        push = _plus(push, momentum, memory["velocity"])
    memory["velocity"] = push
    return push


@dataclass(frozen=True, kw_only=True)
class SGD(TensorByTensor):
    """Gradient descent. Any number among its settings may be a tensor, and so be meta-learned.

    Args:
        lr: One rate, or a dict with one for each weight's name. For a schedule, a list with one
            such entry for each step, whose last entry repeats, or a function of the step.
        weight_decay: Adds this multiple of the weights to the gradient.
        momentum: The share of the velocity that is kept.
        dampening: The share of each new gradient that is left out of the velocity.
        nesterov: Use Nesterov's momentum.
    """

    momentum: Rate = 0.0
    dampening: Rate = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (not _is_on(self.momentum) or _is_on(self.dampening)):
            raise InputError("nesterov needs a momentum above 0, and no dampening.")

    def _scaled(self, gradient: Tensor, memory: Weights) -> Tensor:
        if not _is_on(self.momentum):
            return gradient
        velocity = _velocity(memory, gradient, self.momentum, self.dampening)
        return _plus(gradient, self.momentum, velocity) if self.nesterov else velocity


def _correction(memory: Weights, name: str, like: Tensor, kept: Rate) -> Tensor:
    """What an average must be divided by. As a tensor, it lets all steps share compiled code."""
    total = _average(memory, name, like.new_ones(()), kept)
    return total if isinstance(kept, Tensor) else total.detach()


@dataclass(frozen=True, kw_only=True)
class Adam(TensorByTensor):
    """Adam, whose meta-gradient stays finite where a gradient is exactly 0.

    Args:
        lr: One rate, or a dict with one for each weight's name. For a schedule, a list with one
            such entry for each step, whose last entry repeats, or a function of the step.
        weight_decay: Adds this multiple of the weights to the gradient.
        betas: The shares that are kept of the mean gradient, and of its mean square.
        eps: Added to the denominator.
        eps_root: Added under the denominator's square root. That bounds the root's slope, so a
            meta-gradient through many steps is less dominated by entries with tiny gradients.
    """

    betas: Sequence[Rate] | Tensor = (0.9, 0.999)
    eps: Rate = 1e-8
    eps_root: Rate = 0.0

    def _scaled(self, gradient: Tensor, memory: Weights) -> Tensor:
        first, second = self.betas
        mean = _average(memory, "mean", gradient, first)
        square = _average(memory, "square", gradient * gradient, second)
        square = square / _correction(memory, "second", gradient, second)
        square = square + self.eps_root if _is_on(self.eps_root) else square
        tiny = torch.finfo(square.dtype).tiny
        is_positive = not isinstance(self.eps_root, Tensor) and self.eps_root >= tiny
        spread = (square.sqrt() if is_positive else safe_sqrt(square)) + self.eps
        return mean / _correction(memory, "first", gradient, first) / spread


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam with decoupled weight decay.

    Args:
        lr: One rate, or a dict with one for each weight's name. For a schedule, a list with one
            such entry for each step, whose last entry repeats, or a function of the step.
        weight_decay: Each step also subtracts this multiple of the weights, times the rate.
        betas: The shares that are kept of the mean gradient, and of its mean square.
        eps: Added to the denominator.
        eps_root: Added under the denominator's square root, as in ``Adam``.
    """

    weight_decay: Rate = 0.01


@dataclass(frozen=True, kw_only=True)
class Muon(AdamW):
    """Moves each weight matrix along its orthogonalised momentum, and all else as AdamW does.

    It takes the steps of the outer optimizer ``ml.Muon``. A convolution kernel counts as a matrix
    with a row for each output channel. A matrix with under 16 rows or columns is left to AdamW.

    Args:
        lr: One rate, or a dict with one for each weight's name. For a schedule, a list with one
            such entry for each step, whose last entry repeats, or a function of the step.
        weight_decay: Each step also subtracts this multiple of the weights, times the rate.
        betas: The shares that are kept of the mean gradient and, for AdamW, of its mean square.
        eps: Added to the denominators.
        eps_root: Added under AdamW's square root.
    """

    def _scaled(self, gradient: Tensor, memory: Weights) -> Tensor:
        if not suits_muon(gradient):
            return super()._scaled(gradient, memory)
        kept = self.betas[0]
        return muon_direction(gradient, _average(memory, "mean", gradient, kept), kept, self.eps)


def suits_muon(weight: Tensor) -> bool:
    return weight.ndim >= 2 and min(weight.flatten(1).shape) >= _FEWEST_DIRECTIONS


def muon_direction(gradient: Tensor, mean: Tensor, kept: Rate, eps: Rate) -> Tensor:
    """Nesterov's momentum with its singular values set near 1, scaled like a step of Adam."""
    matrix = _orthogonalised(gradient.lerp(mean, kept).flatten(1), eps)
    return matrix.reshape(gradient.shape) * (_STEP_SIZE * math.sqrt(max(matrix.shape)))


def _orthogonalised(matrix: Tensor, eps: Rate) -> Tensor:
    """Newton-Schulz steps, which keep the singular vectors and leave singular values near 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.mH, eps).mH
    is_zero = ~matrix.any()  # where the norm's second derivative is NaN
    norm = matrix.masked_fill(is_zero, 1).norm().masked_fill(is_zero, 0)
    (a, b, c), matrix = _COEFFICIENTS, matrix / (norm + eps)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.mH
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


@dataclass(frozen=True, kw_only=True)
class Adamax(TensorByTensor):
    """Adam with a decaying maximum of the gradient's size in place of its root mean square.

    Args:
        lr: One rate, or a dict with one for each weight's name. For a schedule, a list with one
            such entry for each step, whose last entry repeats, or a function of the step.
        weight_decay: Adds this multiple of the weights to the gradient.
        betas: The shares that are kept of the mean gradient, and of that maximum.
        eps: Added to the gradient's size.
    """

    betas: Sequence[Rate] | Tensor = (0.9, 0.999)
    eps: Rate = 1e-8

    def _scaled(self, gradient: Tensor, memory: Weights) -> Tensor:
        (first, second), size = self.betas, gradient.abs() + self.eps
        memory["size"] = size.maximum(second * memory["size"]) if "size" in memory else size
        mean = _average(memory, "mean", gradient, first)
        return mean / _correction(memory, "first", gradient, first) / memory["size"]


@dataclass(frozen=True, kw_only=True)
class RMSprop(TensorByTensor):
    """RMSprop, whose meta-gradient stays finite where a gradient is exactly 0.

    Args:
        lr: One rate, or a dict with one for each weight's name. For a schedule, a list with one
            such entry for each step, whose last entry repeats, or a function of the step.
        weight_decay: Adds this multiple of the weights to the gradient.
        alpha: The share that is kept of the gradient's mean square.
        eps: Added to the denominator.
        momentum: The share of the velocity that is kept.
        centered: Divide by the gradient's standard deviation, not by its root mean square.
    """

    alpha: Rate = 0.99
    eps: Rate = 1e-8
    momentum: Rate = 0.0
    centered: bool = False

    def _scaled(self, gradient: Tensor, memory: Weights) -> Tensor:
        square = _average(memory, "square", gradient * gradient, self.alpha)
        if self.centered:
            square = square - _average(memory, "mean", gradient, self.alpha) ** 2
        scaled = gradient / (safe_sqrt(square) + self.eps)
        return _velocity(memory, scaled, self.momentum) if _is_on(self.momentum) else scaled


@dataclass(frozen=True, kw_only=True)
class Adagrad(TensorByTensor):
    """Divides each entry's gradient by the root of the sum of its squares so far.

    Args:
        lr: One rate, or a dict with one for each weight's name. For a schedule, a list with one
            such entry for each step, whose last entry repeats, or a function of the step.
        weight_decay: Adds this multiple of the weights to the gradient.
        lr_decay: After n steps, the rate is divided by ``1 + n * lr_decay``.
        initial_accumulator_value: Where the sum starts.
        eps: Added to the denominator.
    """

    lr_decay: Rate = 0.0
    initial_accumulator_value: Rate = 0.0
    eps: Rate = 1e-10

    def _scaled(self, gradient: Tensor, memory: Weights) -> Tensor:
        memory["sum"] = gradient * gradient + memory.get("sum", self.initial_accumulator_value)
        scaled = gradient / (safe_sqrt(memory["sum"]) + self.eps)
        if not _is_on(self.lr_decay):
            return scaled
        memory["steps"] = memory["steps"] + 1 if "steps" in memory else gradient.new_zeros(())
        return scaled / (1 + memory["steps"] * self.lr_decay)


@dataclass(frozen=True, kw_only=True)
class Adadelta(TensorByTensor):
    """Scales the gradient by the ratio of the recent steps' size to the recent gradients'.

    Args:
        lr: One rate, or a dict with one for each weight's name. For a schedule, a list with one
            such entry for each step, whose last entry repeats, or a function of the step.
        weight_decay: Adds this multiple of the weights to the gradient.
        rho: The share that is kept of both mean squares.
        eps: Added to both, under their roots.
    """

    rho: Rate = 0.9
    eps: Rate = 1e-6

    def _scaled(self, gradient: Tensor, memory: Weights) -> Tensor:
        square = _average(memory, "square", gradient * gradient, self.rho)
        change = gradient * safe_sqrt((memory.get("change", 0) + self.eps) / (square + self.eps))
        _average(memory, "change", change * change, self.rho)
        return change


@dataclass(frozen=True)
class Clipped:
    """Clips one task's inner gradients before a rule uses them.

    The meta-gradient goes through the clipping.

    Args:
        rule: The rule that takes the clipped gradients.
        norm: Scale all the gradients together down to at most this norm.
        value: Then clamp each entry to at most this size.
    """

    rule: UpdateRule
    _: KW_ONLY
    norm: float | None = None
    value: float | None = None

    def __post_init__(self) -> None:
        for name, bound in (("clip_norm", self.norm), ("clip_value", self.value)):
            if bound is not None:
                require_number(name, bound, positive=True)

    def init(self, weights: Weights) -> object:
        return self.rule.init(weights)

    def update(self, weights: Weights, gradients: Weights, state: Any, step: int) -> dict[str, Any]:
        if self.norm is not None:
            share = (self.norm / (safe_sqrt(dot(gradients, gradients)) + 1e-6)).clamp(max=1)
            gradients = {name: share * gradient for name, gradient in gradients.items()}
        if self.value is not None:
            clamp = partial(torch.clamp, min=-self.value, max=self.value)
            gradients = {name: by_component(clamp, g) for name, g in gradients.items()}
        return self.rule.update(weights, gradients, state, step)
