"""Trading time for memory: inner steps that are computed again in the backward pass.

A single step keeps its graph, but not the tensors that the graph saved. A long loop becomes one
node of the graph, whose memory grows with the logarithm of its length.
"""

import contextvars
import ctypes
import gc
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from metalearn.core.devices import (
    accelerator_types,
    random_state,
    random_state_kept,
    set_random_state,
)
from metalearn.core.driver import Carried, LongLoop
from metalearn.core.errors import GradientError
from metalearn.core.modes import Args, InterceptOperators, Kwargs, Operator
from metalearn.core.scope import current_scope
from metalearn.core.trees import Tree, map_tensors, refilled, tensors_in

#: Takes one inner step, and returns the next state and the loss.
Step = Callable[[], tuple[Carried, Tensor]]

NOT_REPEATABLE = (
    "An inner step gave another result when it was recomputed, so its gradient would be wrong. "
    "Draw random numbers with torch, not with NumPy, Python or a generator of your own, and keep "
    "no state in the loss. Or turn recompute off."
)
_LARGE_VALUES = 2**20


class Surroundings:
    """The present autocast settings and random state, to restore when a step is recomputed."""

    def __init__(self) -> None:
        self.is_traced, self._random_state = current_scope().driver.is_traced, random_state()
        self._autocast = {
            device: torch.get_autocast_dtype(device)
            for device in ("cpu", *accelerator_types())
            if torch.is_autocast_enabled(device)
        }

    @contextmanager
    def restored(self) -> Iterator[None]:
        with torch.enable_grad(), random_state_kept(), ExitStack() as precision:
            set_random_state(self._random_state)
            for device, dtype in self._autocast.items():
                precision.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            yield


def recomputed(step: Step) -> tuple[Carried, Tensor]:
    """Run ``step``, and run it again when a backward pass first needs the tensors that it saved.

    Unlike torch's checkpoint, this lets the step take a gradient itself without a further run.
    """
    saved = _Saved(step)
    result = saved.run()
    on_cpu = [tensor for tensor in saved.tensors.values() if tensor.is_cpu]
    saved.is_large = sum(tensor.numel() for tensor in on_cpu) > _LARGE_VALUES
    saved.tensors = {}
    if saved.is_large:
        _return_freed_pages()
    return result


def _return_freed_pages() -> None:
    """Small graph nodes stay between a step's freed tensors, and glibc cannot reuse the gaps."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class _Saved:
    def __init__(self, step: Step) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.is_large = False
        self._step = step
        self._first_run: tuple[list[torch.Size], Tensor] | None = None
        self._is_running = False
        self._context, self._surroundings = contextvars.copy_context(), Surroundings()

    def run(self) -> tuple[Carried, Tensor]:
        self.tensors, self._is_running = {}, True
        try:
            with saved_tensors_hooks(self._pack, self._unpack):
                result = self._step()
        finally:
            self._is_running = False
        self._require_same_as_first_run(result[1].detach())
        return result

    def _require_same_as_first_run(self, loss: Tensor) -> None:
        shapes = [tensor.shape for tensor in self.tensors.values()]
        if self._first_run is None:
            self._first_run = shapes, loss
            return
        first_shapes, first_loss = self._first_run
        rounding = torch.finfo(loss.dtype).eps ** 0.75
        if shapes != first_shapes or not (
            self._surroundings.is_traced
            or torch.allclose(loss, first_loss, rounding, 0, equal_nan=True)
        ):
            raise GradientError(NOT_REPEATABLE)

    def _pack(self, tensor: Tensor) -> int:
        self.tensors[len(self.tensors)] = tensor.detach()
        return len(self.tensors) - 1

    def _unpack(self, number: int) -> Tensor:
        if self._is_running:
            return self.tensors[number]
        if number not in self.tensors:
            self._context.run(self._run_again)
        return self.tensors.pop(number)

    def _run_again(self) -> None:
        if self.is_large:
            _return_freed_pages()
        with self._surroundings.restored():
            self.run()


#: A loop with fewer steps than this keeps a graph for each of them.
FEWEST_STEPS = 32
#: The states that each level of checkpoints keeps. Each level costs one more forward pass.
CHECKPOINTS = 10


def as_leaves(state: Tree) -> Tree:
    """The same values, cut from their graph and ready to start another."""
    return map_tensors(
        lambda t: t.detach().requires_grad_(t.is_floating_point() or t.is_complex()), state
    )


def last_to_first(
    state: Tree, steps: range, advance: Callable[[Tree, int], Tree], width: int
) -> Iterator[tuple[int, Tree]]:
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
    before: object, after: object, gradients: Sequence[Tensor | None], outside: Sequence[Tensor]
) -> list[Tensor | None]:
    """From the gradients of one step's results to those of its state, and then of ``outside``."""
    pairs = zip(tensors_in(after), gradients, strict=True)
    seeded = [(result, seed) for result, seed in pairs if seed is not None and result.requires_grad]
    inputs = [*tensors_in(before), *outside]
    if not seeded:
        return [None] * len(inputs)
    with ExitStack() as hooks:
        # One outside tensor may be computed from another. The enclosing backward pass follows that
        # link, so this one must not.
        for node in {tensor.grad_fn for tensor in outside if tensor.grad_fn is not None}:
            hooks.enter_context(node.register_prehook(lambda found: (None,) * len(found)))
        for tensor in outside:  # the enclosing pass also calls their hooks, so hide them here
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


def with_nested_checkpoints(loop: LongLoop) -> Carried:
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

    def first_pass(self) -> tuple[Carried, list[Tensor]]:
        """The last state, and the other tensors that the steps used and that require grad."""
        state, steps = self._loop.start, self._loop.steps
        kept: WeakValueDictionary[tuple[int, int], Tensor] = WeakValueDictionary()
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

    def _advance(
        self, saved: tuple[Carried, list[Tensor]], step: int
    ) -> tuple[Carried, list[Tensor]]:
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
    def _noting_outside_tensors(self, state: Carried) -> Iterator[None]:
        own = {id(tensor): tensor for tensor in tensors_in(state)}

        def run(operator: Operator, args: Args, kwargs: Kwargs) -> object:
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
    def forward(ctx: Any, replay: _Replay, end: Carried, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.replay = replay
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)  # so that autograd refuses one that is changed in place
        return tuple(tensor.clone() for tensor in tensors_in(end))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        require_first_derivative()
        count = len(ctx.saved_tensors)
        return None, None, *ctx.replay.gradients(gradients)[:count]
