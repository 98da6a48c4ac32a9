"""Long inner loops: one step and its adjoint are traced, and then run for all the steps."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, partialmethod
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx import Graph, Node

from metalearn.core.driver import Carried, LongLoop
from metalearn.core.errors import ExecutionError
from metalearn.core.modes import Args, Kwargs, TorchFunction
from metalearn.core.trees import layout_of, refilled, tensors_in
from metalearn.execution.graph.editing import first_input, interpret
from metalearn.execution.graph.recording import purified, record, require_static
from metalearn.execution.torch_internals import Program
from metalearn.inner.recompute import require_first_derivative
from metalearn.inner.replay import Schedule, Segment, as_leaves, default_checkpoints, pull_back

#: ``evaluate(graph, places, tensors)`` runs a graph on the inputs at those places, then on tensors.
Evaluate: TypeAlias = Callable[[Graph, range, Sequence[Tensor]], Sequence[Tensor]]

_numbers = itertools.count()
OPERATORS: "WeakValueDictionary[int, LoopOperator]" = WeakValueDictionary()


@dataclass(eq=False)
class LoopOperator:
    """One operator of a graph, which runs other graphs many times.

    Attributes:
        shared: How many of its first inputs need not have a task axis.
        examples: Tensors like the results. They stand in for them until the trace is finished.
    """

    graphs: list[Graph]
    shared: int
    examples: list[Tensor]
    is_finished: bool = field(default=False, init=False)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        OPERATORS[number := next(_numbers)] = self
        return REPEAT(number, list(inputs))

    def run(
        self, inputs: Sequence[Tensor], evaluate: Evaluate, lead: Sequence[int]
    ) -> Sequence[Tensor]:
        """``lead`` is ``[tasks]`` if the inputs after the shared ones have a task axis."""
        raise NotImplementedError


@dataclass(eq=False)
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

    def run(
        self, inputs: Sequence[Tensor], evaluate: Evaluate, lead: Sequence[int]
    ) -> Sequence[Tensor]:
        first, count = self.step_constants, self.shared
        state, gradients = inputs[count:][: self.state_size], inputs[count + self.state_size :]

        def advance(steps: range, state: Sequence[Tensor]) -> Sequence[Tensor]:
            for _ in steps:
                state = evaluate(self.graphs[0], range(first), state)
            return state

        if len(self.graphs) == 1:
            return advance(range(self.steps), state)
        sums = [like.new_zeros((*lead, *like.shape)) for like in self.examples[len(gradients) :]]
        found, kept = (
            [*gradients, *sums],
            default_checkpoints(self.steps) if self.recompute else self.steps,
        )
        for _, before in Schedule(range(self.steps), [1] * kept).last_to_first(state, advance):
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
    call = first_input(node) if node.target is operator.getitem else node
    return call if call.target is REPEAT else None


class LoopTracer:
    """Records the loops of a task that is traced. It is the driver's ``repeat``.

    Attributes:
        operators: The loops that the graph calls by number. ``OPERATORS`` holds them only weakly,
            so they must be kept as long as the graph is.
    """

    def __init__(self) -> None:
        self.operators: list[LoopOperator] = []
        self.has_met_loop = False
        self._inputs: dict[Graph, list[Tensor]] = {}

    def __call__(self, loop: LongLoop) -> Carried:
        like = next(tensors_in(loop.start))
        start = loop.start, torch.full((), loop.steps[0], device=like.device)
        state = list(tensors_in(start))

        def step(with_graph: bool, *tensors: Tensor) -> tuple[object, object]:
            own, counter = before = as_leaves(refilled(start, tensors))
            number: Any = _EveryStep(loop.steps, counter)
            after = loop.take_step(own, number, with_graph)[0], counter + 1
            if layout_of(after) != layout_of(before):
                raise ExecutionError("the state of the update rule changes its form")
            return before, after

        graph, constants = self.record(lambda *t: list(tensors_in(step(False, *t)[1])), state)
        sizes = len(constants), len(state), len(loop.steps), loop.recompute
        forward = _Repetition([graph], len(constants), _copies(state), *sizes)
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
        graphs, shared = [*forward.graphs, graph], len(constants) + len(read)
        backward = _Repetition(graphs, shared, _copies(targets), *sizes)
        self.operators.append(backward)
        run_forward = partial(forward, [*constants, *state])

        def run_backward(gradients: Sequence[Tensor]) -> list[Tensor]:
            return backward([*constants, *read, *state, *(gradients[place] for place in places)])

        return refilled(start, _Repeated.apply(run_forward, run_backward, *targets))[0]

    def finish(self) -> None:
        """Purify the loops' graphs. This must wait until after the trace, which would record it."""
        pure = {graph: purified(graph, inputs) for graph, inputs in self._inputs.items()}
        for each in self.operators:
            each.graphs, each.is_finished = [pure[graph] for graph in each.graphs], True

    def record(self, function: Program, inputs: Sequence[Tensor]) -> tuple[Graph, list[Tensor]]:
        self.has_met_loop = True
        inputs = _copies(inputs)
        graph, constants = record(function, inputs, require_static)
        self._inputs[graph] = [*constants, *inputs]
        return graph, constants


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


def _adjoint(
    step: Callable[..., tuple[object, object]],
    size: int,
    places: list[int],
    outside: list[Tensor],
    *tensors: Tensor,
) -> list[Tensor]:
    """The second graph of a ``_Repetition``. ``places`` are the state's differentiable entries."""
    seeds, sums = dict(zip(places, tensors[size:], strict=False)), tensors[size + len(places) :]
    before, after = step(*tensors[:size])
    found = pull_back(Segment(before, after), [seeds.get(at) for at in range(size)], outside)
    of_state = [torch.zeros_like(seeds[at]) if (g := found[at]) is None else g for at in places]
    parts = zip(sums, found[size:], strict=True)
    return of_state + [total if part is None else total + part for total, part in parts]


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run_forward: Program, run_backward: Program, *inputs: Tensor) -> object:
        ctx.run_backward = run_backward
        return tuple(run_forward())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        require_first_derivative()
        return None, None, *ctx.run_backward(gradients)


class _EveryStep:
    """Stands for the number of an inner step, while one step is traced for all of ``steps``.

    It can index a tensor's first axis, have a number subtracted, and be compared with a number if
    the result is the same for every step. Any other use raises an error, and the tracer then
    records each step separately.
    """

    def __init__(self, steps: range, counter: Tensor) -> None:
        self._steps, self._counter = steps, counter

    def _compare(self, relation: Callable[[int, int], bool], other: int) -> bool:
        first, last = (relation(step, other) for step in (self._steps[0], self._steps[-1]))
        if first != last or (relation is operator.eq and other in self._steps):
            raise ExecutionError("the inner steps differ from one another")
        return first

    __lt__ = partialmethod(_compare, operator.lt)
    __le__ = partialmethod(_compare, operator.le)
    __gt__ = partialmethod(_compare, operator.gt)
    __ge__ = partialmethod(_compare, operator.ge)
    __eq__ = partialmethod(_compare, operator.eq)

    def __sub__(self, other: int) -> "_EveryStep":
        steps = range(self._steps.start - other, self._steps.stop - other)
        return _EveryStep(steps, self._counter - other)

    def __bool__(self) -> bool:
        return self != 0

    @classmethod
    def __torch_function__(
        cls, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if func.__name__ != "__getitem__" or not isinstance(args[1], cls):
            return NotImplemented
        return args[0].index_select(0, args[1]._counter.reshape(1).to(args[0].device)).squeeze(0)
