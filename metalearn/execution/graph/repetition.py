"""Tracing one step of a long inner loop and its adjoint, and running those for all the steps."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx import Graph, Node

from metalearn.core.errors import ExecutionError
from metalearn.core.trees import layout_of, tensors_in
from metalearn.execution.graph.any_step import AnyStep
from metalearn.execution.graph.editing import interpret
from metalearn.execution.graph.recording import purified, record
from metalearn.execution.graph.traceable import require_static
from metalearn.inner.long_loop import (
    CHECKPOINTS,
    LongLoop,
    as_leaves,
    last_to_first,
    pull_back,
    refilled,
    require_first_derivative,
)

#: ``evaluate(graph, places, tensors)`` runs a graph on the inputs at those places, then on tensors.
Evaluate: TypeAlias = Callable[[Graph, range, Sequence[Tensor]], Sequence[Tensor]]

_numbers = itertools.count()
REPETITIONS: "WeakValueDictionary[int, Repetition]" = WeakValueDictionary()


@dataclass(eq=False)
class Repetition:
    """One operator of a graph, which runs all the steps, or all their adjoints.

    Its inputs are the constants of ``step``, those of ``adjoint``, the first state, and then the
    last state's gradients. Its results are the last state, or the gradients of the first one and of
    the constants that need one.

    Attributes:
        step: From its constants and a state to the next state.
        adjoint: From its constants, a state, the next one's gradients and the constants' gradients
            so far, to the new values of both.
        constants: How many each of the two graphs has.
        examples: Tensors like the results. They stand in for them until the trace is finished.
    """

    step: Graph
    adjoint: Graph | None
    constants: tuple[int, int]
    state_size: int
    steps: int
    recompute: bool
    examples: list[Tensor]
    is_finished: bool = False

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        REPETITIONS[number := next(_numbers)] = self
        return REPEAT(number, list(inputs))

    def run(self, inputs: Sequence[Tensor], evaluate: Evaluate, lead: Sequence[int]) -> Any:
        """``lead`` is the shape of the task axis, which all but the constants have."""
        first, count = self.constants[0], sum(self.constants)
        state, gradients = inputs[count:][: self.state_size], inputs[count + self.state_size :]

        def advance(state: Sequence[Tensor], step: int) -> Sequence[Tensor]:
            return evaluate(self.step, range(first), state)

        if self.adjoint is None:
            for step in range(self.steps):
                state = advance(state, step)
            return state
        sums = [like.new_zeros((*lead, *like.shape)) for like in self.examples[len(gradients) :]]
        found, width = [*gradients, *sums], CHECKPOINTS if self.recompute else self.steps
        for _, before in last_to_first(state, range(self.steps), advance, width):
            found = list(evaluate(self.adjoint, range(first, count), [*before, *found]))
        return found


def _run_for_one_task(number: int, inputs: list[Tensor]) -> list[Tensor]:
    def evaluate(graph: Graph, places: range, tensors: Sequence[Tensor]) -> list[Tensor]:
        return interpret(graph, *(inputs[place] for place in places), *tensors)

    own = REPETITIONS[number]
    found = own.run(inputs, evaluate, ()) if own.is_finished else own.examples
    return [tensor.clone() for tensor in found]


torch.library.define("metalearn::repeat", "(int number, Tensor[] inputs) -> Tensor[]")
torch.library.impl("metalearn::repeat", "default", _run_for_one_task)
REPEAT = torch.ops.metalearn.repeat.default


def repetition_of(node: Node) -> Node | None:
    """The call of ``REPEAT`` that a node is, or takes a result from."""
    call: Any = node.args[0] if node.target is operator.getitem else node
    return call if call.target is REPEAT else None


class LoopTracer:
    """A scope's ``long_loop`` while a task is traced.

    Attributes:
        repetitions: Those that the graph calls. Whoever keeps the graph must keep these.
    """

    def __init__(self) -> None:
        self.repetitions: list[Repetition] = []
        self.has_met_loop = False
        self._inputs: dict[Graph, list[Tensor]] = {}

    def __call__(self, loop: LongLoop) -> Any:
        self.has_met_loop = True
        like = next(tensors_in(loop.start))
        start = loop.start, torch.full((), loop.steps[0], device=like.device)
        state = list(tensors_in(start))

        def step(with_graph: bool, *tensors: Tensor) -> tuple[Any, Any]:
            own, counter = before = as_leaves(refilled(start, tensors))
            after = loop.take_step(own, AnyStep(loop.steps, counter), with_graph)[0], counter + 1
            if layout_of(after) != layout_of(before):
                raise ExecutionError("the state of the update rule changes its form")
            return before, after

        graph, constants = self._record(lambda *t: list(tensors_in(step(False, *t)[1])), state)
        options = len(state), len(loop.steps), loop.recompute
        forward = Repetition(graph, None, (len(constants), 0), *options, _copies(state))
        self.repetitions.append(forward)
        if not loop.keep_graph:
            with torch.no_grad():
                return refilled(start, forward([*constants, *state]))[0]
        outside = [tensor for tensor in constants if tensor.requires_grad]
        places = [place for place, t in enumerate(as_leaves(state)) if t.requires_grad]
        targets = [*(state[place] for place in places), *outside]
        graph, read = self._record(
            partial(_adjoint, partial(step, True), len(state), places, outside), [*state, *targets]
        )
        counts = len(constants), len(read)
        backward = Repetition(forward.step, graph, counts, *options, _copies(targets))
        self.repetitions.append(backward)
        run_forward = partial(forward, [*constants, *state])

        def run_backward(gradients: Sequence[Tensor]) -> list[Tensor]:
            return backward([*constants, *read, *state, *(gradients[place] for place in places)])

        return refilled(start, _Repeated.apply(run_forward, run_backward, *targets))[0]

    def finish(self) -> None:
        """Call it after the trace, which would otherwise record this work too."""
        pure = {graph: purified(graph, inputs) for graph, inputs in self._inputs.items()}
        for repetition in self.repetitions:
            repetition.step = pure[repetition.step]
            repetition.adjoint = repetition.adjoint and pure[repetition.adjoint]
            repetition.is_finished = True

    def _record(self, function: Any, inputs: Sequence[Tensor]) -> tuple[Graph, list[Tensor]]:
        inputs = _copies(inputs)
        graph, constants = record(function, inputs, require_static)
        self._inputs[graph] = [*constants, *inputs]
        return graph, constants


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


def _adjoint(
    step: Callable[..., Any], size: int, places: list[int], outside: list[Tensor], *tensors: Tensor
) -> list[Tensor]:
    seeds, sums = dict(zip(places, tensors[size:], strict=False)), tensors[size + len(places) :]
    before, after = step(*tensors[:size])
    found = pull_back(before, after, [seeds.get(at) for at in range(size)], outside)
    of_state = [torch.zeros_like(seeds[at]) if found[at] is None else found[at] for at in places]
    parts = zip(sums, found[size:], strict=True)
    return [*of_state, *(total if part is None else total + part for total, part in parts)]  # type: ignore[list-item]


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run_forward: Any, run_backward: Any, *inputs: Tensor) -> Any:
        ctx.run_backward = run_backward
        return tuple(run_forward())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        require_first_derivative()
        return None, None, *ctx.run_backward(gradients)
