"""Differentiating a long loop within a budget of memory, by taking its steps again.

The loop is cut into segments, from the last to the first. Each is reached from a checkpoint without
a graph, and then taken with one. ``recompute=True`` and ``influence`` both work in this way.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import accumulate, chain
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from metalearn.core.devices import random_state, set_random_state
from metalearn.core.driver import Carried, Driver, LongLoop, TakeStep
from metalearn.core.errors import GradientError
from metalearn.core.scope import current_scope
from metalearn.core.trees import Tree, byte_size, map_tensors, tensors_in
from metalearn.inner.second_order import anchored

#: ``None`` stands for zeros.
Gradients: TypeAlias = list[Tensor | None]

NOT_REPEATABLE = (
    "An inner step gave another result when it was recomputed, so its gradient would be wrong. "
    "Draw random numbers with torch, not with NumPy, Python or a generator of your own, and keep "
    "no state in the loss, such as an iterator over batches. If other code calls model.eval(), "
    "call model.train() in the loss. Or use unroll without recompute."
)
#: About what a graph's nodes take, for each tensor that they save.
_NODE_BYTES = 2000


def default_checkpoints(steps: int) -> int:
    """The states to keep where no budget is given. They grow with the logarithm of the steps."""
    return math.ceil(10 * math.log10(max(steps, 2)))


class Schedule:
    """Places checkpoints so that few steps are repeated.

    This is binomial checkpointing (Griewank, 1992), in which the memory that the checkpoints leave
    free holds the graph of several steps.

    Args:
        steps: The loop's steps.
        lengths: The most steps in a segment while 0, 1, 2, ... checkpoints are kept.
    """

    def __init__(self, steps: range, lengths: Sequence[int]) -> None:
        self._steps = steps
        # [r][c]: the most steps that can be reversed while c checkpoints are kept, if none of them
        # is taken more than r times without a graph. The last column has no room for a checkpoint.
        self._reach = [[*lengths, lengths[-1]]]
        while (row := self._reach[-1])[0] < len(steps):
            self._reach.append(list(accumulate(reversed(row)))[::-1])

    @property
    def repeats(self) -> int:
        """The most times that a step is taken without a graph."""
        return len(self._reach) - 1

    def last_to_first(
        self, start: Tree, advance: Callable[[range, Tree], Tree]
    ) -> Iterator[tuple[range, Tree]]:
        """Yield each segment with the state before it."""
        kept, end = [(self._steps.start, start)], self._steps.stop
        while end > self._steps.start:
            at, state = kept[-1]
            while end - at > self._reach[0][count := len(kept) - 1]:
                row = next(row for row in reversed(self._reach) if row[count] < end - at)
                has_room = count + 2 < len(row)
                ahead = end - at - row[-1]
                if has_room:
                    ahead = min(row[count], end - at - row[count + 1])
                state, at = advance(range(at, at + ahead), state), at + ahead
                if has_room:
                    kept.append((at, state))
            if kept[-1][0] == at:
                kept.pop()
            yield range(at, end), state
            end = at


class Checkpoint(NamedTuple):
    """A loop's state, and that of torch's generators."""

    state: Carried
    generators: list[Tensor]


class Segment(NamedTuple):
    """Some steps with their graph, which leads from the leaves ``before`` to ``after``."""

    before: object
    after: Any
    steps: int = 0


class Replay:
    """Takes a loop's steps any number of times, and checks that they give the same losses.

    It takes the first step at once, to learn the sizes of a state and of a step's graph.

    Attributes:
        first: The checkpoint before that step.
        second: The checkpoint after it.
    """

    def __init__(self, loop: LongLoop) -> None:
        self._loop, self._is_traced = loop, current_scope().driver.is_traced
        self.first, self._reached = Checkpoint(loop.start, random_state()), 0
        state, self.graph_bytes = measure_step(self._step, loop.start, loop.steps[0])
        self.second = Checkpoint(state, random_state())
        self.state_bytes = byte_size(self.second)

    def default_memory(self) -> int:
        return default_checkpoints(len(self._loop.steps)) * self.state_bytes

    def schedule(self, memory: float) -> Schedule:
        """``memory`` is for the checkpoints, and for a segment's graph beyond that of one step."""
        steps = self._loop.steps[1:]
        counts = range(1 + min(int(memory // self.state_bytes), len(steps)))
        free = (memory - count * self.state_bytes for count in counts)
        return Schedule(steps, [1 + int(size // self.graph_bytes) for size in free])

    def last_to_first(self, schedule: Schedule) -> Iterator[tuple[range, Checkpoint]]:
        later = schedule.last_to_first(self.second, self.without_graph)
        return chain(later, [(self._loop.steps[:1], self.first)])

    def without_graph(self, steps: range, start: Checkpoint) -> Checkpoint:
        set_random_state(start.generators)
        state = start.state
        for step in steps:
            state, _ = self._step(as_leaves(state), step, False)
        self._require_same(steps)
        return Checkpoint(map_tensors(Tensor.detach, state), random_state())

    def with_graph(self, steps: range, start: Checkpoint) -> Segment:
        set_random_state(start.generators)
        state = before = as_leaves(start.state)
        anchors: tuple[object, ...] = ()
        for count, step in enumerate(steps):
            state = state._replace(weights=Driver().mark_step(state.weights))
            state, _ = self._step(state, step, True)
            anchors = anchored(anchors, state) if count % 100 == 99 else anchors
        self._require_same(steps)
        return Segment(before, state, len(steps))

    def _step(self, state: Carried, step: int, with_graph: bool) -> tuple[Carried, Tensor]:
        state, loss = self._loop.take_step(state, step, with_graph)
        if not self._reached:  # a row for each step's first loss, and one for its latest
            self._losses = loss.new_empty(2, len(self._loop.steps))
        place = step - self._loop.steps.start
        self._losses[int(place < self._reached) :, place] = loss.detach().reshape(())
        self._reached = max(self._reached, place + 1)
        return state, loss

    def _require_same(self, steps: range) -> None:
        offset = self._loop.steps.start
        first, latest = self._losses[:, steps.start - offset : steps.stop - offset]
        if self._is_traced or first.equal(latest):
            return
        rounding = torch.finfo(first.dtype).eps ** 0.5
        size = self._losses[0, : self._reached].abs().nanmedian().item()
        if not torch.allclose(latest, first, rounding, rounding * size, equal_nan=True):
            raise GradientError(NOT_REPEATABLE)


def measure_step(take_step: TakeStep, state: Carried, step: int) -> tuple[Carried, int]:
    """Take a step. Return the next state without a graph, and the bytes that its graph took."""
    saved: list[tuple[weakref.ref[Tensor], bool]] = []

    def pack(tensor: Tensor) -> Tensor:
        saved.append((weakref.ref(kept := tensor.detach()), tensor.requires_grad))
        return kept

    with saved_tensors_hooks(pack, lambda kept: kept):
        state = take_step(as_leaves(state), step, True)[0]
    storages = [
        (weakref.ref(kept.untyped_storage()), kept.untyped_storage().nbytes(), has_graph)
        for reference, has_graph in saved
        if (kept := reference()) is not None and kept.layout == torch.strided
    ]
    state, kept = map_tensors(Tensor.detach, state), None
    # A constant that outlives the graph, such as the data set, is shared by all the steps.
    own = {id(ref): size for ref, size, has_graph in storages if has_graph or ref() is None}
    return state, sum(own.values()) + _NODE_BYTES * (len(storages) + 1)


def as_leaves(state: Tree) -> Tree:
    """The same values, cut from their graph and ready to start another."""
    return map_tensors(lambda tensor: tensor.detach().requires_grad_(is_continuous(tensor)), state)


def is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def pull_back(
    segment: Segment, gradients: Gradients, outside: Sequence[Tensor], *, is_batched: bool = False
) -> Gradients:
    """From the gradients of ``after`` to those of ``before``, and then of ``outside``.

    ``gradients`` may go on with sums so far for ``outside``, which are added. With ``is_batched``,
    each gradient has a first axis, for several derivatives at once.
    """
    pairs = zip(tensors_in((segment.after, outside)), gradients, strict=False)
    seeded = [(result, seed) for result, seed in pairs if seed is not None and result.requires_grad]
    inputs = list(tensors_in((segment.before, outside)))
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
        options = {"allow_unused": True, "is_grads_batched": is_batched}
        found = iter(torch.autograd.grad(results, live, seeds, retain_graph=True, **options))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]
