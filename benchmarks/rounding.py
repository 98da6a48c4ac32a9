"""How far float32 is from float64 on conv20, over many draws of its data.

Rounding flips a few ReLUs and the inner steps amplify that, so one draw says little.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS

_DRAWS, _TASKS = 30, 2


def measure_rounding() -> list[dict[str, Any]]:
    work = replace(WORKLOADS["conv20"], tasks=_TASKS)
    batches = [batch := work.batch(), batch.to(dtype=torch.float64)]
    (exact,) = CONTENDERS["plain loop"](work, work.model().double(), batches[1])
    steps = {
        who: CONTENDERS[who](work, work.model(), batch)[0] for who in ("metalearn", "plain loop")
    }
    errors: dict[str, list[float]] = {who: [] for who in steps}
    for seed in range(_DRAWS):
        for each in batches:
            torch.manual_seed(seed)
            for x in (each.support_x, each.query_x):
                x.copy_(torch.rand(x.shape))
        expected = torch.cat([gradient.flatten() for gradient in exact()])
        for who, step in steps.items():
            found = torch.cat([gradient.flatten() for gradient in step()])
            errors[who].append(float((found - expected).norm() / expected.norm()))
    return [
        {"who": who, "median": f"{np.median(own):.0e}", "largest": f"{max(own):.0e}"}
        | {"flipped": sum(error > 1e-4 for error in own)}
        for who, own in errors.items()
    ]
