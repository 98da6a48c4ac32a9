"""A loop over time as one operator of a graph. Its derivative is another such loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Graph

from metalearn.execution.graph.repetition import Evaluate, LoopOperator, LoopTracer

Tensors: TypeAlias = Sequence[Tensor]
#: ``body(constants, state, row)`` returns the next state, rows to stack, and terms to add up.
Body: TypeAlias = Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors, Tensors]]


def scan(
    tracer: LoopTracer, body: Body, groups: Sequence[Tensors], *, reverse: bool = False
) -> list[Tensors]:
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

    def run(self, inputs: Tensors, evaluate: Evaluate, lead: Sequence[int]) -> Any:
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
    def __init__(self, tracer: LoopTracer, body: Body, sizes: list[int], reverse: bool) -> None:
        self.tracer, self.body, self.sizes, self.reverse = tracer, body, sizes, reverse
        self.output_sizes: list[int] = []

    def __call__(self, inputs: Tensors) -> list[Tensor]:
        constants, state, sequences = _divided(inputs, self.sizes)
        seen: list[Any] = []

        def step(*tensors: Tensor) -> list[Tensor]:
            seen.extend(self.body(*_divided(tensors, self.sizes)))
            return [tensor for group in seen for tensor in group]

        graph: Graph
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
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        call = ctx.call
        constants, start, sequences, states = _divided(
            ctx.saved_tensors, [*call.sizes, call.sizes[1]]
        )
        of_end, *others = _divided(gradients, call.output_sizes)
        of_rows, of_sums, of_states = ([g for g in group if g is not None] for group in others)
        is_given = [[gradient is not None for gradient in group] for group in others]

        def adjoint(fixed: Tensors, of_after: Tensors, row: Tensors) -> Any:
            own, for_sums = _divided(fixed, [len(constants), len(of_sums)])
            sizes = [len(group) for group in (states, sequences, of_rows, of_states)]
            state, given, for_rows, for_state = _divided(row, sizes)

            with torch.enable_grad():
                inputs = [[_differentiable(t) for t in group] for group in (own, state, given)]
                after, rows, terms = call.body(*inputs)
                groups = zip((rows, terms, inputs[1]), is_given, strict=True)
                used = [t for group, flags in groups for t in compress(group, flags)]
                seeds = [*of_after, *for_rows, *for_sums, *for_state]
                live = [
                    pair
                    for pair in zip((*after, *used), seeds, strict=True)
                    if pair[0].requires_grad
                ]
                found = torch.autograd.grad(
                    [result for result, _ in live],
                    [tensor for group in inputs for tensor in group],
                    [seed for _, seed in live],
                    create_graph=True,
                    materialize_grads=True,
                )
            by_constants, by_state, by_row = _divided(found, list(map(len, inputs)))
            return by_state, by_row, by_constants

        of_end = [
            torch.zeros_like(s) if g is None else g for s, g in zip(start, of_end, strict=True)
        ]
        groups = [*constants, *of_sums], of_end, [*states, *sequences, *of_rows, *of_states]
        by_start, by_rows, by_constants = scan(
            call.tracer, adjoint, groups, reverse=not call.reverse
        )
        return None, *by_constants, *by_start, *by_rows


def _differentiable(tensor: Tensor) -> Tensor:
    """An alias makes the derivative a partial one, and keeps the graph of an enclosing adjoint."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def _divided(tensors: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
    supply = iter(tensors)
    return [[tensor for _, tensor in zip(range(size), supply, strict=False)] for size in sizes]
