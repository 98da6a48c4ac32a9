"""Recurrent layers whose graph has the same size for a sequence of any length."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from metalearn.core.stand_ins import STAND_INS, StandIns
from metalearn.execution.graph.repetition import LoopTracer
from metalearn.execution.graph.scanning import Tensors, scan

#: A shorter sequence is quicker to compile and to run step by step.
_FEWEST_STEPS = 8


def scanned_recurrences(tracer: LoopTracer) -> StandIns:
    cells: dict[Any, Any] = {
        torch.lstm: _lstm,
        torch.gru: _gru,
        torch.rnn_tanh: partial(_plain, torch.tanh),
        torch.rnn_relu: partial(_plain, torch.relu),
    }
    return {native: partial(_layers, tracer, native, cell) for native, cell in cells.items()}


def _lstm(weights: Tensors, state: Tensors, row: Tensors) -> Any:
    inlet, forget, new, outlet = (row[0] + F.linear(state[0], *weights)).chunk(4, 1)
    cell = forget.sigmoid() * state[1] + inlet.sigmoid() * new.tanh()
    hidden = outlet.sigmoid() * cell.tanh()
    return [hidden, cell], [hidden], []


def _gru(weights: Tensors, state: Tensors, row: Tensors) -> Any:
    seen, kept = row[0].chunk(3, 1), F.linear(state[0], *weights).chunk(3, 1)
    reset, update = (seen[0] + kept[0]).sigmoid(), (seen[1] + kept[1]).sigmoid()
    new = (seen[2] + reset * kept[2]).tanh()
    hidden = new + update * (state[0] - new)
    return [hidden], [hidden], []


def _plain(activation: Any, weights: Tensors, state: Tensors, row: Tensors) -> Any:
    hidden = activation(row[0] + F.linear(state[0], *weights))
    return [hidden], [hidden], []


def _layers(tracer: LoopTracer, native: Any, cell: Any, *args: Any, **kwargs: Any) -> Any:
    """Packed sequences, projections and dropout between layers are left to torch."""
    if kwargs or len(args) != 9 or not isinstance(args[3], bool):
        return STAND_INS[native](*args, **kwargs)
    x, start, weights, has_biases, layers, dropout, is_training, is_two_way, is_batch_first = args
    directions, each = 1 + is_two_way, 2 + 2 * has_biases
    is_plain = len(weights) == layers * directions * each and not (dropout and is_training)
    if (
        not is_plain
        or x.shape[is_batch_first] < _FEWEST_STEPS
        or torch.is_autocast_enabled(x.device.type)
    ):
        return STAND_INS[native](*args)
    x, starts = (
        x.transpose(0, 1) if is_batch_first else x,
        start if native is torch.lstm else [start],
    )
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
