"""The rule by which ``auto`` picks an execution."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from metalearn.core.trees import tensors_in

aten = torch.ops.aten

EXECUTIONS = ("loop", "batched", "compiled")

# Seconds on two CPU cores. The rule uses no clock, so that the same run always gets the same pick.
_SETUP = {"loop": 0.0, "batched": 0.3, "compiled": 10.0}
_SETUP_PER_OPERATOR = {"loop": 0.0, "batched": 2e-3, "compiled": 3e-2}
_PER_OPERATOR = {"loop": 8e-6, "batched": 1e-5, "compiled": 1e-6}
_PER_FLOP = {"loop": 1e-11, "batched": 1e-11, "compiled": 8e-12}
_PER_BYTE = {"loop": 1e-10, "batched": 1.5e-10, "compiled": 5e-11}
_CHUNK_BYTES = {"cpu": 2**27, "accelerator": 2**32}


@dataclass
class Work:
    """What one task takes, counted while it runs in the loop."""

    operators: int = 0
    flops: int = 0
    bytes: int = 0

    def count(self, operator: Any, args: Any, result: Any) -> None:
        self.operators += 1
        if not operator.is_view:
            self.bytes += sum(
                tensor.nbytes for tensor in tensors_in(result) if not tensor.is_sparse
            )
        packet = operator.overloadpacket
        if packet in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
            self.flops += 2 * result.numel() * args[-1].shape[-2]
        elif packet is aten.convolution:
            self.flops += 2 * result.numel() * args[1][0].numel()
        elif packet is aten.convolution_backward:
            self.flops += 2 * args[0].numel() * args[2][0].numel() * sum(args[-1][:2])

    def chunk_limit(self, device: torch.device) -> int:
        budget = _CHUNK_BYTES["cpu" if device.type == "cpu" else "accelerator"]
        return max(1, budget // max(self.bytes, 1))


def estimated_seconds(execution: str, work: Work, tasks: int, chunk: int, calls: int) -> float:
    passes = tasks if execution == "loop" else math.ceil(tasks / chunk)
    arithmetic = work.flops * _PER_FLOP[execution] + work.bytes * _PER_BYTE[execution]
    each_call = passes * work.operators * _PER_OPERATOR[execution] + tasks * arithmetic
    return _SETUP[execution] + work.operators * _SETUP_PER_OPERATOR[execution] + calls * each_call
