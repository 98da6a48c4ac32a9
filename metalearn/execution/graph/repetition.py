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

from metalearn.core.driver import Carried, LongLoop
from metalearn.core.errors import ExecutionError
from metalearn.core.trees import layout_of, refilled, tensors_in
from metalearn.execution.graph.any_step import AnyStep
from metalearn.execution.graph.editing import interpret
from metalearn.execution.graph.recording import purified, record
from metalearn.execution.graph.traceable import require_static
from metalearn.inner.recompute import (
    CHECKPOINTS,
    as_leaves,
    last_to_first,
    pull_back,
    require_first_derivative,
)

#: ``evaluate(graph, places, tensors)`` runs a graph on the inputs at those places, then on tensors.
Evaluate: TypeAlias = Callable[[Graph, range, Sequence[Tensor]], Sequence[Tensor]]

_numbers = itertools.count()
OPERATORS: "WeakValueDictionary[int, LoopOperator]" = WeakValueDictionary()


@dataclass(eq=False, kw_only=True)
class LoopOperator:
    """One operator of a graph, which runs other graphs many times.

    Attributes:
        shared: How many of its first inputs need not have a task axis.
        examples: Tensors like the results. They stand in for them until the trace is finished.
    """

    graphs: list[Graph]
    shared: int
    examples: list[Tensor]
    is_finished: bool = False

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        OPERATORS[number := next(_numbers)] = self
        return REPEAT(number, list(inputs))

    def run(self, inputs: Sequence[Tensor], evaluate: Evaluate, lead: Sequence[int]) -> Any:
        """``lead`` is the shape of the task axis, which all the other inputs have."""
        raise NotImplementedError


@dataclass(eq=False, kw_only=True)
class _Repetition(LoopOperator):
    """All the steps of an inner loop or, with a second graph, all their adjoints.

    The first graph maps its constants and a state to the next state. The second maps its own
    constants, a state, the next one's gradients and the constants' gradients so far, to the new
    values of the last two. The operator's inputs are the constants of both graphs, the first state,
    and then the last state's gradients.
    """

    step_constants: int
    state_size: int
    steps: int
    recompute: bool

    def run(self, inputs: Sequence[Tensor], evaluate: Evaluate, lead: Sequence[int]) -> Any:
        first, count = self.step_constants, self.shared
        state, gradients = inputs[count:][: self.state_size], inputs[count + self.state_size :]

        def advance(state: Sequence[Tensor], step: int) -> Sequence[Tensor]:
            return evaluate(self.graphs[0], range(first), state)

        if len(self.graphs) == 1:
            for step in range(self.steps):
                state = advance(state, step)
            return state
        sums = [like.new_zeros((*lead, *like.shape)) for like in self.examples[len(gradients) :]]
        found, width = [*gradients, *sums], CHECKPOINTS if self.recompute else self.steps
        for _, before in last_to_first(state, range(self.steps), advance, width):
            found = list(evaluate(self.graphs[1], range(first, count), [*before, *found]))
        return found


def _run_for_one_task(number: int, inputs: list[Tensor]) -> list[Tensor]:
    def evaluate(graph: Graph, places: range, tensors: Sequence[Tensor]) -> list[Tensor]:
        return interpret(graph, *(inputs[place] for place in places), *tensors)

    own = OPERATORS[number]
    found = own.run(inputs, evaluate, ()) if own.is_finished else own.examples
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in found]


torch.library.define("metalearn::repeat", "(int number, Tensor[] inputs) -> Tensor[]")
torch.library.impl("metalearn::repeat", "default", _run_for_one_task)
REPEAT = torch.ops.metalearn.repeat.default


def repetition_of(node: Node) -> Node | None:
    """The call of ``REPEAT`` that a node is, or takes a result from."""
    call: Any = node.args[0] if node.target is operator.getitem else node
    return call if call.target is REPEAT else None


class LoopTracer:
    """Records the loops of a task that is traced. It is the driver's ``repeat``.

    Attributes:
        operators: Those that the graph calls. Whoever keeps the graph must keep these.
    """

    def __init__(self) -> None:
        self.operators: list[LoopOperator] = []
        self.has_met_loop = False
        self._inputs: dict[Graph, list[Tensor]] = {}

    def __call__(self, loop: LongLoop) -> Carried:
        like = next(tensors_in(loop.start))
        start = loop.start, torch.full((), loop.steps[0], device=like.device)
        state = list(tensors_in(start))

        def step(with_graph: bool, *tensors: Tensor) -> tuple[Any, Any]:
            own, counter = before = as_leaves(refilled(start, tensors))
            number: Any = AnyStep(loop.steps, counter)
            after = loop.take_step(own, number, with_graph)[0], counter + 1
            if layout_of(after) != layout_of(before):
                raise ExecutionError("the state of the update rule changes its form")
            return before, after

        graph, constants = self.record(lambda *t: list(tensors_in(step(False, *t)[1])), state)
        options: Any = {"step_constants": len(constants), "state_size": len(state)}
        options |= {"steps": len(loop.steps), "recompute": loop.recompute}
        forward = _Repetition(
            graphs=[graph], shared=len(constants), examples=_copies(state), **options
        )
        self.operators.append(forward)
        if not loop.keep_graph:
            with torch.no_grad():
                return refilled(start, forward([*constants, *state]))[0]
        outside = [tensor for tensor in constants if tensor.requires_grad]
        places = [place for place, t in enumerate(as_leaves(state)) if t.requires_grad]
        targets = [*(state[place] for place in places), *outside]
        graph, read = self.record(
            partial(_adjoint, partial(step, True), len(state), places, outside), [*state, *targets]
        )
        options |= {"graphs": [*forward.graphs, graph], "shared": len(constants) + len(read)}
        backward = _Repetition(examples=_copies(targets), **options)
        self.operators.append(backward)
        run_forward = partial(forward, [*constants, *state])

        def run_backward(gradients: Sequence[Tensor]) -> list[Tensor]:
            return backward([*constants, *read, *state, *(gradients[place] for place in places)])

        return refilled(start, _Repeated.apply(run_forward, run_backward, *targets))[0]

    def finish(self) -> None:
        """Call it after the trace, which would otherwise record this work too."""
        pure = {graph: purified(graph, inputs) for graph, inputs in self._inputs.items()}
        for each in self.operators:
            each.graphs, each.is_finished = [pure[graph] for graph in each.graphs], True

    def record(self, function: Any, inputs: Sequence[Tensor]) -> tuple[Graph, list[Tensor]]:
        self.has_met_loop = True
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
