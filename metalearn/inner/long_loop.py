"""Many inner steps as one node of autograd's graph, in memory that grows with their logarithm."""

import contextvars
import gc
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from metalearn.core.devices import random_state, set_random_state
from metalearn.core.errors import GradientError
from metalearn.core.modes import InterceptOperators
from metalearn.core.trees import map_tensors, refilled, tensors_in
from metalearn.inner.recompute import NOT_REPEATABLE, Surroundings

State = TypeVar("State")

#: A loop with fewer steps than this keeps a graph for each of them.
FEWEST_STEPS = 32
#: The states that each level of checkpoints keeps. Each level costs one more forward pass.
CHECKPOINTS = 10


@dataclass(frozen=True)
class LongLoop:
    """A run of inner steps that are all of the same order.

    Attributes:
        take_step: ``take_step(state, step, with_graph)`` returns the next state and the loss.
        start: The state before the first of them: tensors and plain values, nested at will.
        keep_graph: Whether the result may be differentiated.
        recompute: Whether to save memory on the way back.
    """

    take_step: Callable[[Any, Any, bool], tuple[Any, Tensor]]
    start: Any
    steps: range
    keep_graph: bool
    recompute: bool


def as_leaves(state: Any) -> Any:
    """The same values, cut from their graph and ready to start another."""
    return map_tensors(
        lambda t: t.detach().requires_grad_(t.is_floating_point() or t.is_complex()), state
    )


def last_to_first(
    state: State, steps: range, advance: Callable[[State, int], State], width: int
) -> Iterator[tuple[int, State]]:
    """Yield each step with the state before it, keeping ``width`` states at each level."""
    size = math.ceil(len(steps) / width)
    parts, states = [steps[at : at + size] for at in range(0, len(steps), size)], [state]
    for part in parts[:-1]:
        for step in part:
            state = advance(state, step)
        states.append(state)
    del state
    for part in reversed(parts):
        if len(part) == 1:
            yield part[0], states.pop()
        else:
            yield from last_to_first(states.pop(), part, advance, width)


def pull_back(
    before: Any, after: Any, gradients: Sequence[Tensor | None], outside: Sequence[Tensor]
) -> list[Tensor | None]:
    """From the gradients of one step's results to those of its state, and then of ``outside``."""
    pairs = zip(tensors_in(after), gradients, strict=True)
    seeded = [(result, seed) for result, seed in pairs if seed is not None and result.requires_grad]
    inputs = [*tensors_in(before), *outside]
    if not seeded:
        return [None] * len(inputs)
    with ExitStack() as hooks:
        # One of these may have been computed from another, which autograd follows afterwards.
        for node in {tensor.grad_fn for tensor in outside if tensor.grad_fn is not None}:
            hooks.enter_context(node.register_prehook(lambda found: (None,) * len(found)))
        for tensor in outside:  # and then it calls their hooks, once
            if own := tensor._backward_hooks:
                hooks.callback(own.update, dict(own))
                own.clear()
        results, seeds = zip(*seeded, strict=True)
        live = [tensor for tensor in inputs if tensor.requires_grad]
        found = iter(torch.autograd.grad(results, live, seeds, True, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


def require_first_derivative() -> None:
    if torch.is_grad_enabled():
        raise GradientError(
            f"An inner loop of {FEWEST_STEPS} steps or more can be differentiated only once when "
            "it is recomputed or traced. Turn recompute off, and use the loop execution."
        )


def with_nested_checkpoints(loop: LongLoop) -> Any:
    """Take the steps without a graph, and again in parts when a backward pass needs them."""
    replay = _Replay(loop)
    end, outside = replay.first_pass()
    return refilled(end, _Checkpointed.apply(replay, end, *tensors_in(loop.start), *outside))


def _refuse_kept_graph(gradient: Tensor | None = None) -> NoReturn:
    raise GradientError(
        f"The inner loss keeps tensors from its steps, which have no exact graph in a recomputed "
        f"loop of {FEWEST_STEPS} steps or more. Detach what you keep, use trajectory for the "
        "weights at each step, or turn recompute off."
    )


class _Replay:
    def __init__(self, loop: LongLoop) -> None:
        self._loop, self._surroundings = loop, Surroundings()
        self._context, self._outside = contextvars.copy_context(), dict[int, Tensor]()

    def first_pass(self) -> tuple[Any, list[Tensor]]:
        """The last state, and the other tensors that the steps used and that require grad."""
        state, steps = self._loop.start, self._loop.steps
        kept: WeakValueDictionary[Any, Tensor] = WeakValueDictionary()
        for place, step in enumerate(steps):
            state = as_leaves(state)
            leaves = [tensor for tensor in tensors_in(state) if tensor.requires_grad]
            with self._noting_outside_tensors(state):
                state, loss = self._loop.take_step(state, step, False)
            if place == 0:
                self._losses = loss.new_empty(len(steps))
            self._losses[place] = loss.detach().reshape(())
            if step == steps[-1]:  # a layer may well keep its latest output
                for leaf in leaves:
                    leaf.register_hook(_refuse_kept_graph)
            else:
                kept.update(((step, at), leaf) for at, leaf in enumerate(leaves))
        if kept:
            gc.collect()
        if kept:
            _refuse_kept_graph()
        return map_tensors(Tensor.detach, state), list(self._outside.values())

    def gradients(self, of_end: Sequence[Tensor | None]) -> list[Tensor | None]:
        with self._surroundings.restored():
            return self._context.run(self._gradients, of_end)

    def _gradients(self, of_state: Sequence[Tensor | None]) -> list[Tensor | None]:
        outside, start = list(self._outside.values()), (self._loop.start, random_state())
        totals: list[Tensor | None] = [None] * len(outside)
        losses = torch.empty_like(self._losses)
        for step, (state, generators) in last_to_first(
            start, self._loop.steps, self._advance, CHECKPOINTS
        ):
            set_random_state(generators)
            after, loss = self._loop.take_step(before := as_leaves(state), step, True)
            losses[step - self._loop.steps[0]] = loss.detach().reshape(())
            found = pull_back(before, after, of_state, outside)
            of_state, parts = found[: len(found) - len(outside)], found[len(found) - len(outside) :]
            totals = [
                part if total is None else total if part is None else total + part
                for total, part in zip(totals, parts, strict=True)
            ]
        self._require_same(losses)
        return [*of_state, *totals]

    def _advance(self, saved: tuple[Any, Any], step: int) -> tuple[Any, Any]:
        set_random_state(saved[1])
        state, _ = self._loop.take_step(as_leaves(saved[0]), step, False)
        return map_tensors(Tensor.detach, state), random_state()

    def _require_same(self, losses: Tensor) -> None:
        if self._surroundings.is_traced:
            return
        rounding, size = torch.finfo(losses.dtype).eps ** 0.5, self._losses.abs().nanmedian().item()
        if not torch.allclose(losses, self._losses, rounding, rounding * size, equal_nan=True):
            raise GradientError(NOT_REPEATABLE)

    @contextmanager
    def _noting_outside_tensors(self, state: Any) -> Iterator[None]:
        own = {id(tensor): tensor for tensor in tensors_in(state)}

        def run(operator: Any, args: Any, kwargs: Any) -> Any:
            for tensor in tensors_in((args, kwargs)):
                if tensor.requires_grad and id(tensor) not in own:
                    self._outside[id(tensor)] = tensor
            result = operator(*args, **kwargs)
            own.update((id(tensor), tensor) for tensor in tensors_in(result))
            return result

        with InterceptOperators(run):
            yield


class _Checkpointed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: _Replay, end: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.replay = replay
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)  # so that autograd refuses one that is changed in place
        return tuple(tensor.clone() for tensor in tensors_in(end))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        require_first_derivative()
        count = len(ctx.saved_tensors)
        return None, None, *ctx.replay.gradients(gradients)[:count]
