"""``influence``: the derivative of a training run's result by something that its loss reads."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor
from tqdm import tqdm

from metalearn.core.devices import random_state_kept
from metalearn.core.driver import Carried, LongLoop
from metalearn.core.errors import (
    GradientError,
    InputError,
    NotFiniteError,
    invalid,
    require_count,
    require_flag,
    require_number,
    require_type,
)
from metalearn.core.gradients import explaining_autograd_errors
from metalearn.core.modes import autograd_enabled
from metalearn.core.reach import Reach
from metalearn.core.trees import Weights, outline, refilled, rows_of, tensors_in
from metalearn.inner.buffers import buffers_of, carrying_buffers
from metalearn.inner.loop import InnerLoop, LossAt, require_unchanged, start
from metalearn.inner.replay import (
    NOT_REPEATABLE,
    Checkpoint,
    Gradients,
    Replay,
    Segment,
    as_leaves,
    measure_step,
    pull_back,
)
from metalearn.inner.rules import UpdateRule

log = logging.getLogger(__name__)

_DEFAULT_MEMORY = 256e6
#: The memory for a step and its backward pass, in steps' graphs and in states.
_WORKING_GRAPHS, _WORKING_STATES = 3, 4
#: Steps may differ in size, as with texts of several lengths, so about this many are measured.
_MEASURED_STEPS = 4
#: With more repeats of each step than this, the budget is probably a mistake.
_MANY_REPEATS = 10
#: For the progress bar, the work of leading one value back through a step, in training steps.
_COST_BACK = 2
_BAR = "{l_bar}{bar}| {remaining} left"


def influence(
    loss_at: LossAt,
    weights: Mapping[str, Tensor],
    rule: UpdateRule,
    steps: int,
    *,
    of: Callable[[Weights], Tensor],
    by: Tensor,
    memory: float | None = None,
    adapt: Iterable[str] | None = None,
    progress: bool = True,
) -> Tensor:
    """Train, and return the exact derivative of each entry of ``of(final_weights)`` by ``by``.

    The result has the shape of ``of``'s result, followed by that of ``by``. It has no graph.
    This is the method of MAGIC (Ilyas and Engstrom, 2025; arXiv:2504.16430), with binomial
    checkpointing for the way back.

    Args:
        loss_at: ``loss_at(weights, step)`` returns the scalar to minimise at that step. It is
            called several times for a step, and must choose its batch by the step's number.
        weights: The starting weights. Those that require grad adapt, or all if none does.
        rule: Turns the gradients into new weights, such as ``AdamW(schedule, eps_root=1e-6)``.
        steps: The number of steps.
        of: From the final weights to a tensor, such as the loss of each test example. In eval
            mode, batch norm has the running statistics of this training.
        by: A tensor that requires grad, such as a weight for each training example. The loss, the
            rule, the starting weights and ``of`` may all depend on it.
        memory: The most bytes to keep for the way back. About three steps' graphs and five states
            are needed in any case. The default is 256 MB, or for a large model the size of twenty
            states for each factor of ten in ``steps``.
        adapt: Name patterns, to let only some of the weights adapt, as in ``start``.
        progress: Show progress on standard error.

    Examples:
        >>> from metalearn.inner import SGD
        >>> data, shares = torch.tensor([1.0, -3.0]), torch.ones(2, requires_grad=True)
        >>> def loss_at(weights, step):
        ...     return (shares * (weights["mean"] - data) ** 2).mean()
        >>> first = {"mean": torch.tensor(0.0)}
        >>> influence(loss_at, first, SGD(0.25), 50, of=lambda end: end["mean"], by=shares)
        tensor([ 1.0000, -1.0000])
    """
    require_count("steps", steps)
    require_flag("progress", progress)
    if memory is not None:
        require_number("memory", memory)
    require_type("of", of, Callable, "a function of the final weights")
    if not isinstance(by, Tensor) or not by.requires_grad:
        raise InputError(
            "by must be one tensor that requires grad, such as torch.ones(examples, "
            "requires_grad=True), and loss_at must use that very tensor."
        )
    state, rule_settings = start(weights, rule, adapt=adapt), Reach(others=[rule])

    def measure(end: Carried) -> Tensor:
        with buffers_of(end):
            return _checked(of(state.weights | end.weights))

    bar = tqdm(desc="influence", leave=False, mininterval=1, bar_format=_BAR, disable=not progress)
    with bar, autograd_enabled(), explaining_autograd_errors(), carrying_buffers():
        run = _Run(InnerLoop(loss_at, state, rule, steps).long_loop(steps), measure, memory, bar)
        require_unchanged(rule_settings)
        return _joined(run.slopes(by)).reshape(run.shape + by.shape)


class _Run:
    """One training, and the replays that lead back through it from the measured values."""

    def __init__(
        self, loop: LongLoop, measure: Callable[[Carried], Tensor], memory: float | None, bar: tqdm
    ) -> None:
        self._loop, self._measure, self._bar = loop, measure, bar
        self._replay = replay = Replay(replace(loop, take_step=self._take_step))
        with random_state_kept():
            # Mistakes show now, not after the training. One is to leave the model in eval mode.
            self.shape = measure(as_leaves(replay.second.state)).shape
            _require_same_start(replay.second, replay.without_graph(loop.steps[:1], replay.first))
            for step in loop.steps[: 0 : -math.ceil(len(loop.steps) / _MEASURED_STEPS)]:
                size = measure_step(loop.take_step, replay.second.state, step)[1]
                replay.graph_bytes = max(replay.graph_bytes, size)
        count = self.shape.numel()
        bar.total = len(loop.steps) * (1 + _COST_BACK * count)
        needed = _WORKING_GRAPHS * replay.graph_bytes + _WORKING_STATES * replay.state_bytes
        if memory is None:
            memory = max(_DEFAULT_MEMORY, needed + 2 * replay.default_memory())
        # Each value's derivative is as large as a state, and these get up to half of the rest.
        free = max(memory - needed, 0)
        replays = math.ceil(count / max(free / 2 // replay.state_bytes, 1))
        self._in_a_replay = math.ceil(count / replays)
        # Several values go back in one batch, each with working memory of its own.
        self._in_a_batch = min(1 + int(free / 8 // needed), self._in_a_replay)
        free -= self._in_a_replay * replay.state_bytes + (self._in_a_batch - 1) * needed
        self._schedule = replay.schedule(max(free, 0))
        if self._schedule.repeats > _MANY_REPEATS:
            log.warning(
                "With memory=%g bytes, each step is taken up to %d times. A state has %d bytes.",
                *(memory, self._schedule.repeats + 1, replay.state_bytes),
            )

    def slopes(self, by: Tensor) -> Gradients:
        """The derivatives by ``by``, for each batch of values."""
        segments = self._replay.last_to_first(self._schedule)
        # The last segment's graph, which ends the training, also serves the first replay.
        ready = [self._replay.with_graph(*next(segments))]
        values = self._measure(end := as_leaves(ready[0].after)).flatten()
        slopes: Gradients = []
        with random_state_kept():
            for group in values.split(self._in_a_replay):
                batches = group.split(self._in_a_batch)
                found = [_pulled(Segment(end, b), [torch.eye(len(b)).to(b)], by) for b in batches]
                if ready:
                    self._pull_back(ready.pop(), found, by)
                for steps, checkpoint in segments:
                    self._pull_back(self._replay.with_graph(steps, checkpoint), found, by)
                self._pull_back(Segment((), self._loop.start), found, by)
                slopes += [slope for (slope,) in found]
                segments = self._replay.last_to_first(self._schedule)
        return slopes

    def _pull_back(self, segment: Segment, found: list[Gradients], by: Tensor) -> None:
        for place in range(len(found)):  # in place, so that each old derivative is freed at once
            found[place] = _pulled(segment, found[place], by)
            self._bar.update(_COST_BACK * segment.steps * _rows_in(found[place]))

    def _take_step(self, state: Carried, step: int, with_graph: bool) -> tuple[Carried, Tensor]:
        if step == self._bar.n:  # only in the training itself
            self._bar.update()
        with buffers_of(state) as buffers:
            state, loss = self._loop.take_step(state, step, with_graph)
            return state._replace(buffers=dict(buffers)), loss


def _require_same_start(first: Checkpoint, again: Checkpoint) -> None:
    """Compare two runs of the first step. Behind a head of zeros, its loss alone tells little."""
    buffers, others = first.state.buffers, again.state.buffers
    if not (
        all(map(torch.equal, first.generators, again.generators))
        and buffers.keys() == others.keys()
        and all(own.allclose(others[key], 1e-3, 1e-5, True) for key, own in buffers.items())
    ):
        raise GradientError(NOT_REPEATABLE)


def _rows_in(gradients: Gradients) -> int:
    return max(map(len, tensors_in(gradients)), default=1)


def _pulled(segment: Segment, gradients: Gradients, by: Tensor) -> Gradients:
    """Lead a batch of derivatives back through a segment."""
    if (count := _rows_in(gradients)) > 1:
        with suppress(RuntimeError):  # not every backward function can take a batch
            return pull_back(segment, gradients, [by], is_batched=True)
    rows = [pull_back(segment, rows_of(gradients, row), [by]) for row in range(count)]
    return refilled(rows[0], map(torch.stack, zip(*map(tensors_in, rows), strict=True)))


def _checked(values: object) -> Tensor:
    if not isinstance(values, Tensor) or not values.is_floating_point() or not values.numel():
        raise invalid("The result of `of`", outline(values), "one tensor of real values")
    if not values.requires_grad:
        raise GradientError(
            "The result of `of` does not depend on the weights that it is given. Run the model "
            "with those weights, and look for a detach(), argmax or no_grad."
        )
    return values


def _joined(batches: Gradients) -> Tensor:
    if not (found := list(tensors_in(batches))):
        raise GradientError(
            "The training does not depend on by. Let loss_at use that very tensor, not a copy "
            "that was detached or made under no_grad."
        )
    slopes = torch.cat(found)
    if not slopes.isfinite().all():
        raise NotFiniteError(
            "The derivative is not finite, so the training diverged or is not smooth. Lower the "
            "learning rate, or give Adam an eps_root."
        )
    return slopes
