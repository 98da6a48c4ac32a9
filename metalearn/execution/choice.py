"""The rule by which ``auto`` picks an execution."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from metalearn.core.trees import tensors_in

aten = torch.ops.aten

EXECUTIONS = ("loop", "batched", "compiled")


class _Costs(NamedTuple):
    setup: float
    setup_per_operator: float
    per_operator: float
    per_flop: float
    per_byte: float


# Seconds, fitted to the benchmark's workloads on two CPU cores. The rule reads no clock, so that
# the same run always gets the same pick.
_COSTS = {
    "loop": _Costs(0.0, 0.0, 1e-5, 1.2e-11, 2e-10),
    "batched": _Costs(0.1, 1e-3, 6e-6, 6e-12, 2.5e-10),
    "compiled": _Costs(5.0, 4e-2, 1e-6, 6e-12, 7e-11),
}
_CHUNK_BYTES = {"cpu": 2**27, "accelerator": 2**32}


@dataclass
class Work:
    """What one task takes, counted while it runs in the loop."""

    operators: int = 0
    flops: int = 0
    bytes: int = 0
    steps: int = 0

    def count_step(self, weights: object) -> None:
        self.steps += 1

    def run_and_count(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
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
        return result

    def chunk_limit(self, device: torch.device) -> int:
        budget = _CHUNK_BYTES["cpu" if device.type == "cpu" else "accelerator"]
        return max(1, budget // max(self.bytes, 1))


def estimated_seconds(execution: str, work: Work, tasks: int, chunk: int, calls: int) -> float:
    costs = _COSTS[execution]
    passes = tasks if execution == "loop" else math.ceil(tasks / chunk)
    arithmetic = work.flops * costs.per_flop + work.bytes * costs.per_byte
    each_call = passes * work.operators * costs.per_operator + tasks * arithmetic
    # Inner steps are compiled once, however many there are.
    distinct = work.operators * (min(1, 2 / max(work.steps, 1)) if execution == "compiled" else 1)
    return costs.setup + distinct * costs.setup_per_operator + calls * each_call
