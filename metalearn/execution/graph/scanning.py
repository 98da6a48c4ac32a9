"""Recurrent layers whose graph has the same size for a sequence of any length.

The loop over time is one operator, a scan. Its derivative is another scan, in the other direction.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, islice
from typing import Any, TypeAlias, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.modes import TorchFunction
from metalearn.core.stand_ins import STAND_INS, StandIns
from metalearn.execution.graph.repetition import Evaluate, LoopOperator, LoopTracer

Tensors: TypeAlias = Sequence[Tensor]
#: The next state, the rows to stack, and the terms to add up.
StepResult: TypeAlias = tuple[Tensors, Tensors, Tensors]
#: One step of a scan: ``body(constants, state, row)``.
Body: TypeAlias = Callable[[Tensors, Tensors, Tensors], StepResult]
Item = TypeVar("Item")

#: A shorter sequence is quicker to compile and to run step by step.
_FEWEST_STEPS = 8


def scan(
    tracer: LoopTracer, body: Body, groups: Sequence[Tensors], *, reverse: bool = False
) -> Sequence[Tensors]:
    """Run ``body`` for each row of some sequences, tracing it only once.

    ``groups`` holds the constants, the first state and the sequences. The result holds the last
    state, the stacked rows and the sums.
    """
    call = _Call(tracer, body, [len(group) for group in groups], reverse)
    results = _Scanned.apply(call, *(tensor for group in groups for tensor in group))
    return _divided(results, call.output_sizes)[:3]


@dataclass(eq=False, kw_only=True)
class _Scan(LoopOperator):
    """Its results are those of ``scan``, and then the stacked states before each step."""

    sizes: list[int]
    output_sizes: list[int]
    reverse: bool

    def run(self, inputs: Tensors, evaluate: Evaluate, lead: Sequence[int]) -> Tensors:
        (_, state, sequences), axis = _divided(inputs, self.sizes), len(lead)
        rows = list(zip(*(each.unbind(axis) for each in sequences), strict=True))
        stacked, sums = [], None
        for row in reversed(rows) if self.reverse else rows:
            found = evaluate(self.graphs[0], range(self.shared), [*state, *row])
            after, own, terms, _ = _divided(found, self.output_sizes)
            stacked.append((*own, *state))
            state = after
            sums = terms if sums is None else [a + b for a, b in zip(sums, terms, strict=True)]
        ordered = reversed(stacked) if self.reverse else stacked
        columns = [torch.stack(column, axis) for column in zip(*ordered, strict=True)]
        count = self.output_sizes[1]
        return [*state, *columns[:count], *(sums or ()), *columns[count:]]


class _Call:
    """Traces the body on the first row, and then calls it as a ``_Scan``."""

    def __init__(self, tracer: LoopTracer, body: Body, sizes: list[int], reverse: bool) -> None:
        self.tracer, self.body, self.sizes, self.reverse = tracer, body, sizes, reverse
        self.output_sizes: list[int] = []

    def __call__(self, inputs: Tensors) -> list[Tensor]:
        constants, state, sequences = _divided(inputs, self.sizes)
        seen: list[Tensors] = []

        def step(*tensors: Tensor) -> list[Tensor]:
            seen.extend(self.body(*_divided(tensors, self.sizes)))
            return [tensor for group in seen for tensor in group]

        graph, read = self.tracer.record(step, [*constants, *state, *(s[0] for s in sequences)])
        self.output_sizes = [*map(len, seen), len(state)]
        stacked = [[t.expand(len(sequences[0]), *t.shape) for t in g] for g in (seen[1], state)]
        operator = _Scan(
            graphs=[graph],
            shared=len(read) + len(constants),
            examples=[t.detach() for t in (*seen[0], *stacked[0], *seen[2], *stacked[1])],
            sizes=[len(read) + len(constants), *self.sizes[1:]],
            output_sizes=self.output_sizes,
            reverse=self.reverse,
        )
        self.tracer.operators.append(operator)
        return operator([*read, *inputs])


class _Scanned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = call(inputs)
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *_divided(results, call.output_sizes)[3])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.call
        saved = _divided(ctx.saved_tensors, [*call.sizes, call.sizes[1]])
        constants, start, sequences, states = saved
        of_end, *others = _divided(gradients, call.output_sizes)
        of_rows, of_sums, of_states = ([g for g in group if g is not None] for group in others)
        is_given = [[gradient is not None for gradient in group] for group in others]

        def adjoint(fixed: Tensors, of_after: Tensors, row: Tensors) -> StepResult:
            own, for_sums = _divided(fixed, [len(constants), len(of_sums)])
            sizes = [len(group) for group in (states, sequences, of_rows, of_states)]
            state, given, for_rows, for_state = _divided(row, sizes)

            with torch.enable_grad():
                inputs = [[_differentiable(t) for t in group] for group in (own, state, given)]
                after, rows, terms = call.body(*inputs)
                groups = zip((rows, terms, inputs[1]), is_given, strict=True)
                used = [t for group, flags in groups for t in compress(group, flags)]
                seeds = [*of_after, *for_rows, *for_sums, *for_state]
                pairs = zip((*after, *used), seeds, strict=True)
                live = [(result, seed) for result, seed in pairs if result.requires_grad]
                found = torch.autograd.grad(
                    [result for result, _ in live],
                    [tensor for group in inputs for tensor in group],
                    [seed for _, seed in live],
                    create_graph=True,
                    materialize_grads=True,
                )
            by_constants, by_state, by_row = _divided(found, list(map(len, inputs)))
            return by_state, by_row, by_constants

        seeds = [
            torch.zeros_like(s) if g is None else g for s, g in zip(start, of_end, strict=True)
        ]
        groups = [*constants, *of_sums], seeds, [*states, *sequences, *of_rows, *of_states]
        of_start, of_inputs, of_fixed = scan(call.tracer, adjoint, groups, reverse=not call.reverse)
        return None, *of_fixed, *of_start, *of_inputs


def _differentiable(tensor: Tensor) -> Tensor:
    """An alias makes the derivative a partial one, and keeps the graph of an enclosing adjoint."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def _divided(items: Sequence[Item], sizes: Sequence[int]) -> list[list[Item]]:
    supply = iter(items)
    return [list(islice(supply, size)) for size in sizes]


def scanned_recurrences(tracer: LoopTracer) -> StandIns:
    cells: dict[TorchFunction, Body] = {
        torch.lstm: _lstm,
        torch.gru: _gru,
        torch.rnn_tanh: partial(_plain, torch.tanh),
        torch.rnn_relu: partial(_plain, torch.relu),
    }
    return {native: partial(_layers, tracer, native, cell) for native, cell in cells.items()}


def _lstm(weights: Tensors, state: Tensors, row: Tensors) -> StepResult:
    inlet, forget, new, outlet = (row[0] + F.linear(state[0], *weights)).chunk(4, 1)
    cell = forget.sigmoid() * state[1] + inlet.sigmoid() * new.tanh()
    hidden = outlet.sigmoid() * cell.tanh()
    return [hidden, cell], [hidden], []


def _gru(weights: Tensors, state: Tensors, row: Tensors) -> StepResult:
    seen, kept = row[0].chunk(3, 1), F.linear(state[0], *weights).chunk(3, 1)
    reset, update = (seen[0] + kept[0]).sigmoid(), (seen[1] + kept[1]).sigmoid()
    new = (seen[2] + reset * kept[2]).tanh()
    hidden = new + update * (state[0] - new)
    return [hidden], [hidden], []


def _plain(activation: TorchFunction, weights: Tensors, state: Tensors, row: Tensors) -> StepResult:
    hidden = activation(row[0] + F.linear(state[0], *weights))
    return [hidden], [hidden], []


def _layers(
    tracer: LoopTracer, native: TorchFunction, cell: Body, *args: Any, **kwargs: object
) -> object:
    """Stands in for ``torch.lstm`` and its kin, except with packing, projections or dropout."""
    if kwargs or len(args) != 9 or not isinstance(args[3], bool):
        return STAND_INS[native](*args, **kwargs)
    x, start, weights, has_biases, layers, dropout, is_training, is_two_way, is_batch_first = args
    directions, each = 1 + is_two_way, 2 + 2 * has_biases
    is_plain = len(weights) == layers * directions * each and not (dropout and is_training)
    is_short = x.shape[is_batch_first] < _FEWEST_STEPS
    if not is_plain or is_short or torch.is_autocast_enabled(x.device.type):
        return STAND_INS[native](*args)
    x = x.transpose(0, 1) if is_batch_first else x
    starts = start if native is torch.lstm else [start]
    ends = []
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            place = layer * directions + direction
            own = weights[place * each : (place + 1) * each]
            groups = own[1::2], [state[place] for state in starts], [F.linear(x, *own[::2])]
            end, (output,), _ = scan(tracer, cell, groups, reverse=direction == 1)
            outputs.append(output)
            ends.append(end)
        x = torch.cat(outputs, 2)
    return x.transpose(0, 1) if is_batch_first else x, *map(torch.stack, zip(*ends, strict=True))
