"""The differentiable inner loop."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from metalearn.core.approximations import held_constant
from metalearn.core.errors import GradientError, require_count, require_flag
from metalearn.core.gradients import grad
from metalearn.core.modes import without_function_modes
from metalearn.core.parameters import masked, matching
from metalearn.core.randomness import Key, keyed, next_key, resumed, subkey
from metalearn.core.scope import Scope, autograd_enabled, current_scope, wants_graph
from metalearn.core.trees import Weights, map_tensors
from metalearn.inner.long_loop import FEWEST_STEPS, LongLoop, with_nested_checkpoints
from metalearn.inner.recompute import recomputed
from metalearn.inner.rules import UpdateRule
from metalearn.inner.second_order import GraphAnchors, require_second_derivative

_FIRST_STEPS = 2


def unroll(
    loss_at: Callable[[Weights, int], Tensor],
    weights: Mapping[str, Tensor],
    rule: UpdateRule,
    steps: int,
    *,
    first_order: bool = False,
    adapt: Iterable[str] | None = None,
    truncate: int | None = None,
    masks: Mapping[str, Tensor] | None = None,
    recompute: bool = False,
) -> Weights:
    """Take differentiable gradient steps on a loss, and return the final weights.

    Under ``no_grad`` it still adapts, and keeps no graph.

    Args:
        loss_at: ``loss_at(weights, step)`` returns the scalar to minimise at that step.
        weights: The starting weights. Those that require grad adapt. The others, and any that the
            loss does not depend on, are returned unchanged.
        rule: Turns the gradients into new weights, such as ``SGD(lr=0.01)``.
        steps: The number of steps.
        first_order: Treat the gradients as constants.
        adapt: Name patterns, to let only some of the weights adapt.
        truncate: Differentiate through only this many last steps. Earlier ones are first order.
        masks: For each pruned weight, ``True`` where an entry may differ from zero. Inside an
            algorithm's ``adapt``, the default is the masks of that algorithm's model.
        recompute: Keep no step's activations, and compute them again on the way back. From 32 steps
            on, keep only a few steps' weights too: memory then grows with the steps' logarithm.

    Examples:
        >>> from metalearn.inner import SGD
        >>> start = {"w": torch.tensor(1.0, requires_grad=True)}
        >>> end = unroll(lambda weights, step: weights["w"] ** 2, start, SGD(lr=0.25), steps=2)
        >>> end["w"].item(), grad(end["w"], start["w"]).item()
        (0.25, 0.25)
    """
    require_flag("recompute", recompute)
    loop = _inner_loop(loss_at, weights, rule, steps, first_order, adapt, truncate, masks)
    if recompute:
        loop = replace(loop, scope=replace(loop.scope, recompute=True))
    final = loop.finish(dict(weights), steps, next_key())
    # Inside an adapt that keeps no graph, a second unroll must still see which weights can adapt.
    return final if torch.is_grad_enabled() else map_tensors(Tensor.detach, final)


def trajectory(
    loss_at: Callable[[Weights, int], Tensor],
    weights: Mapping[str, Tensor],
    rule: UpdateRule,
    steps: int,
    *,
    first_order: bool = False,
    adapt: Iterable[str] | None = None,
    truncate: int | None = None,
    masks: Mapping[str, Tensor] | None = None,
) -> Iterator[Weights]:
    """Like ``unroll``, but yield the weights after 0, 1, 2, ... steps.

    Each step is taken when its result is asked for.

    Args:
        loss_at: ``loss_at(weights, step)`` returns the scalar to minimise at that step.
        weights: The starting weights. Those that require grad adapt.
        rule: Turns the gradients into new weights, such as ``SGD(lr=0.01)``.
        steps: The number of steps.
        first_order: Treat the gradients as constants.
        adapt: Name patterns, to let only some of the weights adapt.
        truncate: Differentiate through only this many last steps.
        masks: For each pruned weight, ``True`` where an entry may differ from zero.

    Examples:
        >>> from metalearn.inner import SGD
        >>> start = {"w": torch.tensor(1.0, requires_grad=True)}
        >>> path = trajectory(lambda weights, step: weights["w"] ** 2, start, SGD(lr=0.25), steps=2)
        >>> [weights["w"].item() for weights in path]
        [1.0, 0.5, 0.25]
    """
    loop = _inner_loop(loss_at, weights, rule, steps, first_order, adapt, truncate, masks)
    return loop.run(dict(weights), steps, next_key())


def _inner_loop(
    loss_at: Callable[[Weights, int], Tensor],
    weights: Mapping[str, Tensor],
    rule: UpdateRule,
    steps: int,
    first_order: bool,
    adapt: Iterable[str] | None,
    truncate: int | None,
    masks: Mapping[str, Tensor] | None,
) -> "_InnerLoop":
    require_count("steps", steps, minimum=0)
    if truncate is not None:
        require_count("truncate", truncate, minimum=0)
    chosen = weights if adapt is None else matching(weights, adapt, "adapt")
    adapting = [name for name in chosen if weights[name].requires_grad]
    if steps and not adapting:
        raise GradientError("Nothing can adapt: no weight requires grad. Unfreeze at least one.")
    scope = replace(current_scope(), keep_graph=wants_graph())
    if scope.first_order is not None:
        first_order = scope.first_order
    if first_order:
        first_exact_step, approximation = steps, "first order"
    else:
        first_exact_step, approximation = 0 if truncate is None else steps - truncate, "truncation"
    masks = scope.masks if masks is None else masks
    return _InnerLoop(loss_at, rule, adapting, masks, first_exact_step, approximation, scope)


def inner_gradients(loss: Tensor, weights: Weights, *, second_order: bool) -> Weights:
    """The gradient by each of the weights that the loss depends on."""
    if loss.numel() != 1:
        raise GradientError(f"The inner loss has shape {tuple(loss.shape)}. Reduce it to a scalar.")
    found = {}
    if loss.requires_grad:
        if second_order:
            with without_function_modes():
                require_second_derivative(loss, weights.values())
        # Even at first order, the loss may share a graph with the weights it starts from.
        found = grad(loss, weights, create_graph=second_order, retain_graph=True, unused="none")
    gradients = {name: gradient for name, gradient in found.items() if gradient is not None}
    if not gradients:
        raise GradientError(
            "The inner loss depends on none of the adapting weights. Look for a detach(), item() "
            "or no_grad between the model and the loss."
        )
    return gradients


@dataclass(frozen=True)
class _InnerLoop:
    """Every step runs in the scope where the loop was started, whoever asks for its result."""

    loss_at: Callable[[Weights, int], Tensor]
    rule: UpdateRule
    adapting: list[str]
    masks: Mapping[str, Tensor]
    first_exact_step: int
    approximation: str
    scope: Scope

    def run(self, weights: Weights, steps: int, key: Key | None) -> Iterator[Weights]:
        (weights, state), anchors = self._start(weights, steps), GraphAnchors()
        yield weights
        for step in range(steps):
            weights, state, key = self._advance(weights, state, key, step, anchors)
            yield weights

    def finish(self, weights: Weights, steps: int, key: Key | None) -> Weights:
        """Only the last weights, so that many steps can be taken at once."""
        start, (weights, state) = weights, self._start(weights, steps)
        take_at_once, anchors = self.scope.long_loop, GraphAnchors()
        if take_at_once is None and self.scope.recompute and self.scope.keep_graph:
            take_at_once = with_nested_checkpoints
        cut = min(max(self.first_exact_step, 0), steps)
        for part in (range(cut), range(cut, steps)):
            is_long = len(part) >= FEWEST_STEPS and not self.scope.is_in_inner_step
            # The first steps differ from the others: they fill the rule's state, and caches.
            first = part[:_FIRST_STEPS] if is_long and take_at_once else part
            for step in first:
                weights, state, key = self._advance(weights, state, key, step, anchors)
            rest = part[len(first) :]
            # Whoever keeps the steps' losses may differentiate them, which takes their graphs.
            if rest and self.scope.recompute and self._kept_losses:
                for step in rest:
                    weights, state, key = self._advance(weights, state, key, step, anchors)
            elif take_at_once and rest:
                moving = {name: w for name, w in weights.items() if w is not start.get(name)}
                take_step = partial(self._step_of_many, weights)
                options = self.scope.keep_graph, self.scope.recompute
                with autograd_enabled():
                    loop = LongLoop(take_step, (moving, state, key), rest, *options)
                    moving, state, key = take_at_once(loop)
                    weights, state = self._handed_on(weights | moving, state)
        return weights

    def _start(self, weights: Weights, steps: int) -> tuple[Weights, Any]:
        with autograd_enabled(), resumed(self.scope):
            state = self.rule.init(self._adapting_among(weights))
            return self._past_boundary(weights) if steps else weights, state

    def _advance(
        self, weights: Weights, state: Any, key: Key | None, step: int, anchors: GraphAnchors
    ) -> tuple[Weights, Any, Key | None]:
        with autograd_enabled():
            key = None if key is None else subkey(key, 0)
            take_step = partial(self._step, weights, state, step, key, self.scope.keep_graph)
            is_second_order = self.scope.keep_graph and step >= self.first_exact_step
            is_recomputed = self.scope.recompute and is_second_order
            moved = recomputed(take_step) if is_recomputed else take_step()
            self._kept_losses[step] = moved["loss"]
            weights, state = self._handed_on(weights | moved["weights"], moved["state"])
        anchors.after_step(step, (self._adapting_among(weights), state))
        return weights, state, key

    def _handed_on(self, weights: Weights, state: Any) -> tuple[Weights, Any]:
        if not self.scope.keep_graph:
            weights |= {n: weights[n].detach().requires_grad_() for n in self.adapting}
            state = map_tensors(Tensor.detach, state)
        return self._past_boundary(weights), state

    def _step_of_many(
        self, fixed: Weights, carried: Any, step: Any, with_graph: bool
    ) -> tuple[Any, Tensor]:
        moving, state, key = carried
        key = None if key is None else subkey(key, 0)
        moved = self._step(fixed | moving, state, step, key, with_graph)
        return (moving | moved["weights"], moved["state"], key), moved["loss"]

    def _step(
        self, weights: Weights, state: Any, step: int, key: Key | None, with_graph: bool
    ) -> dict[str, Any]:
        current = self._adapting_among(weights)
        with resumed(self._step_scope), keyed(key):
            loss = self.loss_at(weights, step)
            is_second_order = with_graph and step >= self.first_exact_step
            found = inner_gradients(loss, current, second_order=is_second_order)
            gradients = masked(found, self.masks)
            if step < self.first_exact_step:
                gradients = map_tensors(partial(held_constant, self.approximation), gradients)
            moved = self.rule.update(current, gradients, state, step)
        return moved | {"weights": masked(moved["weights"], self.masks), "loss": loss}

    @cached_property
    def _kept_losses(self) -> "WeakValueDictionary[int, Tensor]":
        return WeakValueDictionary()

    @cached_property
    def _step_scope(self) -> Scope:
        return replace(self.scope, is_in_inner_step=True)

    def _adapting_among(self, weights: Weights) -> Weights:
        return {name: weights[name] for name in self.adapting}

    def _past_boundary(self, weights: Weights) -> Weights:
        # Aliases make gradients partial ones, even if one weight was computed from another.
        return weights | self.scope.boundary(self._adapting_among(weights))
