"""How long each execution is estimated to take.

``auto`` uses these estimates and no timings, so a run always makes the same choices.
"""

import math
from typing import NamedTuple

import torch

from metalearn.execution.plan import Plan, Work

#: From the least set-up to the most.
EXECUTIONS = LOOP, BATCHED, COMPILED = "loop", "batched", "compiled"


class Costs(NamedTuple):
    """In seconds."""

    setup: float
    setup_per_operator: float
    per_operator: float
    per_flop: float
    per_byte: float

    def arithmetic_seconds(self, work: Work) -> float:
        return work.flops * self.per_flop + work.bytes * self.per_byte


#: Fitted to the benchmark's workloads on two cores.
_ON_CPU = {
    LOOP: Costs(0.0, 0.0, 1e-5, 1.2e-11, 2e-10),
    BATCHED: Costs(0.1, 1e-3, 6e-6, 6e-12, 1.7e-10),
    COMPILED: Costs(20.0, 2e-2, 1e-6, 6e-12, 7e-11),
}
#: Not measured. They assume about 10 microseconds to launch a kernel, 10 TFLOP/s of arithmetic and
#: 500 GB/s of memory bandwidth.
_ON_ACCELERATOR = {
    LOOP: Costs(0.0, 0.0, 2e-5, 1e-13, 4e-12),
    BATCHED: Costs(0.1, 1e-3, 1.2e-5, 1e-13, 4e-12),
    COMPILED: Costs(10.0, 4e-2, 4e-6, 1e-13, 1.5e-12),
}


def costs_of(execution: str, device: torch.device) -> Costs:
    return (_ON_CPU if device.type == "cpu" else _ON_ACCELERATOR)[execution]


def estimate_seconds(execution: str, plan: Plan, tasks: int, calls: int) -> float:
    """The time to set up, and then to run ``calls`` batches of ``tasks`` tasks."""
    early = min(calls_while_compiling(plan, tasks), calls) if execution == COMPILED else 0
    later = (calls - early) * _call_seconds(execution, plan, tasks)
    return _setup_seconds(execution, plan) + later + early * _call_seconds(BATCHED, plan, tasks)


def calls_while_compiling(plan: Plan, tasks: int) -> int:
    """Enough for three times the compiler's estimate. It works meanwhile only for a CPU."""
    seconds = 3 * _setup_seconds(COMPILED, plan) * (plan.device.type == "cpu")
    return math.ceil(seconds / _call_seconds(BATCHED, plan, tasks))


def _setup_seconds(execution: str, plan: Plan) -> float:
    work, costs = plan.work, costs_of(execution, plan.device)
    # Inner steps are compiled once, however many there are.
    share = min(1, 2 / max(work.steps, 1)) if execution == COMPILED else 1
    return costs.setup + work.operators * share * costs.setup_per_operator


def _call_seconds(execution: str, plan: Plan, tasks: int) -> float:
    work, costs = plan.work, costs_of(execution, plan.device)
    passes = tasks if execution == LOOP else math.ceil(tasks / plan.chunk_size)
    dispatch = passes * work.operators * costs.per_operator
    return work.repeats * (dispatch + tasks * costs.arithmetic_seconds(work))
