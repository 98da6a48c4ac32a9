"""The differentiable inner loop: ``advance`` takes a ``State``, and returns the next one."""

import contextvars
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any, Self, TypeAlias
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from metalearn.core.approximations import held_constant
from metalearn.core.devices import device_named
from metalearn.core.driver import Carried, Driver, LongLoop
from metalearn.core.errors import (
    GradientError,
    InputError,
    listing,
    require_count,
    require_flag,
    require_format,
)
from metalearn.core.files import read_tensors, require_storable, write_tensors
from metalearn.core.gradients import explaining_autograd_errors
from metalearn.core.kernels import exact_kernels, kernels_suspended
from metalearn.core.keys import Key
from metalearn.core.modes import autograd_enabled, without_function_modes
from metalearn.core.parameters import masked, matching
from metalearn.core.randomness import next_key, subkey
from metalearn.core.reach import Reach
from metalearn.core.scope import RandomStream, current_scope, wants_graph
from metalearn.core.trees import Weights, map_tensors
from metalearn.inner.recompute import FEWEST_STEPS, Recomputed, with_checkpoints
from metalearn.inner.replay import is_continuous
from metalearn.inner.rules import UpdateRule, kind_of
from metalearn.inner.second_order import anchored, require_second_derivative

LossAt: TypeAlias = Callable[[Weights, int], Tensor]

#: A long loop takes its first steps one by one, since they fill the rule's memory and the caches.
_FIRST_STEPS = 2
#: The version of the file that ``State.save`` writes.
_FORMAT = 1


@dataclass(frozen=True, eq=False)
class State:
    """Everything that an inner loop carries from one step to the next. ``start`` makes one.

    Args:
        weights: All the weights, by name.
        memory: The rule's own state, such as Adam's moments.
        step: The number of steps that have been taken.
        adapting: The names of the weights that adapt.
        key: Inside a task, it fixes the random numbers of the coming steps.
        batch_key: In an algorithm with ``batch_size``, it fixes the order of the examples.
        shared: In an algorithm, the names of the model's own parameters that do not adapt. Each
            call reads them from the model again, so that they go on training in the outer loop.
        rule: The kind of rule that the memory belongs to. No other kind can continue from it.
    """

    weights: Weights
    memory: Any
    step: int
    adapting: tuple[str, ...]
    key: Key | None = None
    batch_key: Key | None = None
    shared: tuple[str, ...] = ()
    rule: str | None = None
    _anchors: tuple[object, ...] = field(default=(), repr=False)

    def detach(self) -> Self:
        """The same state without its graph. Its weights can still adapt."""
        weights, memory = map_tensors(Tensor.detach, (self.weights, self.memory))
        return self._with(weights=weights, memory=memory, _anchors=())

    def _with(self, **changes: Any) -> Self:
        """Every step needs it, and ``dataclasses.replace`` is several times slower."""
        return type(self)(**vars(self) | changes)

    def save(self, path: str | Path) -> None:
        """Write the state, without its graph, to a file that ``State.load`` opens.

        Args:
            path: The file to write.
        """
        require_storable(self.memory, "The rule's memory holds")
        # torch would store the whole base of a view, so the tensors are cloned.
        stored = map_tensors(Tensor.clone, vars(self.detach()))
        del stored["_anchors"]
        content = {"format": _FORMAT, "kind": "state", "state": stored}
        write_tensors(Path(path).expanduser(), content)

    @classmethod
    def load(cls, path: str | Path, *, device: str | torch.device = "cpu") -> Self:
        """Open a file that ``save`` wrote. It runs no code from the file.

        Args:
            path: That file.
            device: Where to put the tensors.
        """
        stored = read_tensors(Path(path).expanduser(), "Save the state again.")
        if not isinstance(stored, dict) or stored.get("kind") != "state":
            raise InputError(f"{path} holds no inner loop's state. Write one with State.save.")
        require_format(stored, _FORMAT, path)
        return cls(**map_tensors(partial(Tensor.to, device=device_named(device)), stored["state"]))


def require_state(state: object, kind: str | None = None) -> None:
    """``kind`` is the ``kind_of`` the rule that is to continue from it."""
    if not isinstance(state, State):
        raise InputError(f"state must come from start or advance, not be {state!r:.60}.")
    if kind and state.rule and state.rule != kind:
        raise InputError(
            f"state was started by the rule {state.rule}, so {kind} cannot continue from its "
            "memory. Use the same kind of rule, or make a new state: leave out state=, or keep "
            "only the weights with ml.inner.start(state.weights, rule)."
        )


def start(
    weights: Mapping[str, Tensor], rule: UpdateRule, *, adapt: Iterable[str] | None = None
) -> State:
    """Return the state before the first step.

    Args:
        weights: The starting weights. Those that require grad adapt. If none does, the start is
            frozen: all of them adapt, and none gets a gradient.
        rule: The rule that ``advance`` will be given.
        adapt: Name patterns, to let only some of the weights adapt. A tensor that is named in full
            adapts even if it does not require grad, unless it is a frozen ``Parameter``.
    """
    with without_function_modes():
        adapting = _adapting_names(weights, adapt)
    with autograd_enabled():
        memory = rule.init({name: weights[name] for name in adapting})
    return State(dict(weights), memory, 0, adapting, next_key(), rule=kind_of(rule))


def advance(
    loss_at: LossAt,
    state: State,
    rule: UpdateRule,
    steps: int,
    *,
    first_order: bool = False,
    adapt: Iterable[str] | None = None,
    truncate: int | None = None,
    masks: Mapping[str, Tensor] | None = None,
    recompute: bool = False,
) -> State:
    """Take differentiable gradient steps from a state, and return the state after them.

    Two calls equal one long call. Under ``no_grad`` it takes the same steps, and keeps no graph.

    Args:
        loss_at: ``loss_at(weights, step)`` returns the scalar to minimise. ``step`` counts from the
            state's start.
        state: What ``start`` or ``advance`` returned. It is not changed.
        rule: Turns the gradients into new weights, such as ``SGD(lr=0.01)``. Its settings may
            differ from call to call, but it must be of the kind that started the state.
        steps: The number of further steps.
        first_order: Treat the gradients as constants.
        adapt: Name patterns, to let only some of the state's adapting weights move in these steps.
        truncate: Differentiate through only this many last steps. Earlier ones are first order.
        masks: For each pruned weight, ``True`` where an entry may differ from zero. Inside an
            algorithm's ``adapt``, the default is the masks of that algorithm's model.
        recompute: Keep no step's activations, and compute them again on the way back. From 32 steps
            on, keep only a few steps' weights too: memory then grows with the steps' logarithm.

    Examples:
        >>> from metalearn.inner import SGD
        >>> rule, loss_at = SGD(lr=0.25), lambda weights, step: weights["w"] ** 2
        >>> state = start({"w": torch.tensor(1.0, requires_grad=True)}, rule)
        >>> state = advance(loss_at, advance(loss_at, state, rule, 1), rule, 2)
        >>> state.step, state.weights["w"].item()
        (3, 0.125)
    """
    loop = InnerLoop(loss_at, state, rule, steps, first_order, truncate, masks, recompute, adapt)
    return loop.last_state()


def unroll(
    loss_at: LossAt,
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

    It is ``start`` and then ``advance``. Under ``no_grad`` it still adapts, and keeps no graph.

    Args:
        loss_at: ``loss_at(weights, step)`` returns the scalar to minimise at that step.
        weights: The starting weights. Those that require grad adapt, or all if none does. The
            others, and any that the loss does not depend on, are returned unchanged.
        rule: Turns the gradients into new weights, such as ``SGD(lr=0.01)``.
        steps: The number of steps.
        first_order: Treat the gradients as constants.
        adapt: Name patterns, to let only some of the weights adapt, as in ``start``.
        truncate: Differentiate through only this many last steps. Earlier ones are first order.
        masks: For each pruned weight, ``True`` where an entry may differ from zero.
        recompute: Compute the steps again on the way back to save memory, as in ``advance``.

    Examples:
        >>> from metalearn.inner import SGD
        >>> first = {"w": torch.tensor(1.0, requires_grad=True)}
        >>> last = unroll(lambda weights, step: weights["w"] ** 2, first, SGD(lr=0.25), steps=2)
        >>> last["w"].item(), torch.autograd.grad(last["w"], first["w"])[0].item()
        (0.25, 0.25)
    """
    state = start(weights, rule, adapt=adapt)
    loop = InnerLoop(loss_at, state, rule, steps, first_order, truncate, masks, recompute)
    return loop.last_state().weights


def trajectory(
    loss_at: LossAt,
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
        weights: The starting weights. Those that require grad adapt, or all if none does.
        rule: Turns the gradients into new weights, such as ``SGD(lr=0.01)``.
        steps: The number of steps.
        first_order: Treat the gradients as constants.
        adapt: Name patterns, to let only some of the weights adapt, as in ``start``.
        truncate: Differentiate through only this many last steps. Earlier ones are first order.
        masks: For each pruned weight, ``True`` where an entry may differ from zero.

    Examples:
        >>> from metalearn.inner import SGD
        >>> first = {"w": torch.tensor(1.0, requires_grad=True)}
        >>> path = trajectory(lambda weights, step: weights["w"] ** 2, first, SGD(lr=0.25), steps=2)
        >>> [weights["w"].item() for weights in path]
        [1.0, 0.5, 0.25]
    """
    state = start(weights, rule, adapt=adapt)
    return InnerLoop(loss_at, state, rule, steps, first_order, truncate, masks).path()


def inner_gradients(
    loss: Tensor, weights: Weights, *, second_order: bool, may_audit: bool = True
) -> Weights:
    """The gradient by each of the weights that the loss depends on."""
    found: Iterable[Tensor | None] = ()
    with kernels_suspended(), explaining_autograd_errors():
        if loss.numel() != 1:
            raise GradientError(f"The inner loss has shape {tuple(loss.shape)}. Make it a scalar.")
        if loss.requires_grad:
            if second_order and may_audit and current_scope().is_audited:
                require_second_derivative(loss, weights.values())
            # Even at first order, the loss may share a graph with the weights it starts from.
            inputs = list(weights.values())
            found = torch.autograd.grad(loss, inputs, None, True, second_order, allow_unused=True)
    gradients = {name: g for name, g in zip(weights, found, strict=False) if g is not None}
    if not gradients:
        raise GradientError(
            "The inner loss depends on none of the adapting weights. Look for a detach(), item() "
            "or no_grad between the model and the loss."
        )
    return gradients


def require_unchanged(rule_settings: Reach) -> None:
    if not rule_settings.is_unchanged():
        raise GradientError(
            "The update rule changes itself as it runs, so recomputing a step would give a wrong "
            "gradient. Keep what it remembers in its state, and continue with ml.inner.advance, "
            "which carries that state. Or use unroll without recompute."
        )


def _adapting_names(weights: Mapping[str, Tensor], adapt: Iterable[str] | None) -> tuple[str, ...]:
    """The same names in every grad mode.

    Under ``no_grad``, a tensor that was computed from a parameter looks like a constant. If it
    matters which of the two it is, the caller has to say.
    """
    patterns = None if adapt is None else [adapt] if isinstance(adapt, str) else list(adapt)
    chosen = list(weights) if patterns is None else matching(weights, patterns, "adapt")
    adapting, unclear = list[str](), list[str]()
    for name in chosen:
        weight = weights[name]
        if weight.requires_grad:
            adapting.append(name)
        elif not isinstance(weight, torch.nn.Parameter) and is_continuous(weight):
            is_meant = len(chosen) == 1 or name in (patterns or ())
            (adapting if is_meant else unclear).append(name)
    if unclear and not torch.is_grad_enabled():
        raise GradientError(
            f"Gradients are off, so it is not clear whether {listing(unclear)} should adapt or "
            "stay constant. List the full names of the weights that adapt in adapt=[...]."
        )
    # If nothing requires grad, the start is frozen, and the steps are still meant to move it.
    return tuple(adapting or (name for name in chosen if is_continuous(weights[name])))


class InnerLoop:
    """Some steps from a state, with the options of ``advance``, in the scope that is active now."""

    def __init__(
        self,
        loss_at: LossAt,
        state: State,
        rule: UpdateRule,
        steps: int,
        first_order: bool = False,
        truncate: int | None = None,
        masks: Mapping[str, Tensor] | None = None,
        recompute: bool = False,
        adapt: Iterable[str] | None = None,
    ) -> None:
        require_state(state, kind_of(rule))
        require_count("steps", steps, minimum=0)
        require_flag("recompute", recompute)
        require_count("truncate", truncate, minimum=0, optional=True)
        self._moving = state.adapting if adapt is None else matching(state.adapting, adapt, "adapt")
        if steps and not self._moving:
            raise GradientError(
                "Nothing can adapt: every floating-point weight is left out, by adapt= or freeze=. "
                "Let at least one adapt."
            )
        scope, self._keep_graph = current_scope(), wants_graph()
        self._loss_at, self._rule, self._driver = loss_at, rule, scope.driver
        # A loop inside a step's loss must keep its graph, and has other weights than these masks'.
        self._scope = scope._replace(keep_graph=True, driver=scope.driver.nested, masks={})
        self._masks = scope.masks if masks is None else masks
        if scope.driver.first_order is not None:
            first_order = scope.driver.first_order
        exact_steps = 0 if first_order else steps if truncate is None else min(truncate, steps)
        self._first_exact, self._end = state.step + steps - exact_steps, state.step + steps
        self._approximation = "first order" if first_order else "truncation"
        self._replaced: list[str] = []  # a rule may also return weights that do not adapt
        self._recompute = self._keep_graph and (recompute or scope.driver.recompute)
        if self._recompute:
            self._kept_losses: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
            self._rule_settings = Reach(others=[rule])
        self._first = state
        if steps:
            with autograd_enabled(), without_function_modes():
                cut = [name for name in self._moving if not state.weights[name].requires_grad]
                leaves = {name: state.weights[name].clone().requires_grad_() for name in cut}
                self._first = state._with(weights=self._marked(state.weights | leaves))

    def last_state(self) -> State:
        """Take all the steps."""
        state = self._first
        while state.step < self._end:
            state = self._after(state, self._steps_to_take_at_once(state))
        return state if torch.is_grad_enabled() else state.detach()

    def path(self) -> Iterator[Weights]:
        """The weights before the first step, and then after each one."""
        # The steps are lazy, so each one re-enters the context that is active now.
        context, ones = contextvars.copy_context(), repeat(1, self._end - self._first.step)
        states = accumulate(ones, lambda *at: context.run(self._after, *at), initial=self._first)
        return (state.weights for state in states)

    def long_loop(self, steps: int, state: State | None = None) -> LongLoop:
        """So many steps from ``state``, for another part of the package to take."""
        state = state or self._first
        moving = {name: state.weights[name] for name in (*self._moving, *self._replaced)}
        carried, step = Carried(moving, state.memory, state.key), partial(self._step, state.weights)
        numbers = range(state.step, state.step + steps)
        return LongLoop(step, carried, numbers, self._keep_graph, self._recompute)

    def _steps_to_take_at_once(self, state: State) -> int:
        """The rest of a long run of steps of one order, if there is a way to take it as one."""
        ends = self._first.step, self._first_exact, self._end
        first, end = ends[1:] if state.step >= self._first_exact else ends[:2]
        is_long = end - first >= FEWEST_STEPS and state.step == first + _FIRST_STEPS
        if not is_long or self._driver.is_nested:
            return 1
        # If the caller kept a step's loss, it may call backward on it later, so that step's graph
        # must stay.
        is_possible = not self._kept_losses if self._recompute else self._driver.repeat
        return end - state.step if is_possible else 1

    def _after(self, state: State, steps: int) -> State:
        with autograd_enabled():
            if steps > 1:
                moved = (self._driver.repeat or with_checkpoints)(self.long_loop(steps, state))
                return self._next_state(state, moved, steps)
            carried = Carried({}, state.memory, state.key)
            step = partial(self._step, state.weights, carried, state.step, self._keep_graph)
            is_recomputed = self._recompute and state.step >= self._first_exact
            moved, loss = Recomputed(step).first_run() if is_recomputed else step()
            if self._recompute:
                self._kept_losses[state.step] = loss
            return self._next_state(state, moved, 1)

    def _next_state(self, state: State, moved: Carried, steps: int) -> State:
        if self._recompute:
            require_unchanged(self._rule_settings)
        weights, memory, step = state.weights | moved.weights, moved.memory, state.step + steps
        if not self._keep_graph:
            weights |= {name: weights[name].detach().requires_grad_() for name in self._moving}
            memory = map_tensors(Tensor.detach, memory)
        if step < self._end or type(self._driver) is not Driver:  # others count or record steps
            weights = self._marked(weights)
        nodes = anchored(state._anchors, (weights, memory)) if step % 100 == 0 else state._anchors
        return state._with(weights=weights, memory=memory, step=step, key=moved.key, _anchors=nodes)

    def _step(
        self, weights: Weights, carried: Carried, step: int, with_graph: bool
    ) -> tuple[Carried, Tensor]:
        weights, is_exact = weights | carried.weights, step >= self._first_exact
        current = {name: weights[name] for name in self._moving}
        key = None if carried.key is None else subkey(carried.key, 0)
        scope = self._scope if key is None else self._scope._replace(stream=RandomStream(key))
        with exact_kernels(scope=scope):
            loss = self._loss_at(weights, step)
            gradients = inner_gradients(loss, current, second_order=with_graph and is_exact)
            gradients = masked(gradients, self._masks)
            if not is_exact:
                gradients = {n: held_constant(self._approximation, g) for n, g in gradients.items()}
            moved = self._rule.update(current, gradients, carried.memory, step)
        self._replaced = list(moved["weights"])
        weights = carried.weights | masked(moved["weights"], self._masks)
        return Carried(weights, moved["state"], key), loss

    def _marked(self, weights: Weights) -> Weights:
        with without_function_modes():
            return weights | self._driver.mark_step({name: weights[name] for name in self._moving})
