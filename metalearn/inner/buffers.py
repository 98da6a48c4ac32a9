"""A model's buffers, such as batch norm's running statistics, as part of a training's state.

A call with ``weights=`` writes only to copies of the buffers, and a step that is replayed must not
count twice. So ``influence`` carries their values from step to step itself. ``bind`` reads and
updates them in the scope, where each is kept under the buffer that it stands for.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.driver import Carried
from metalearn.core.kernels import exact_kernels
from metalearn.core.modes import TorchFunction, backward_pass_number
from metalearn.core.scope import carried_buffers, current_scope
from metalearn.core.stand_ins import STAND_INS, StandIns, at_least_float32


def carrying_buffers() -> exact_kernels:
    """Encloses the training, so that ``buffers_of`` reaches its models."""
    norms: StandIns = {norm: partial(_normalize, norm) for norm in (F.batch_norm, F.instance_norm)}
    return exact_kernels(norms, current_scope()._replace(carried={}))


@contextmanager
def buffers_of(state: Carried) -> Iterator[dict[Tensor, Tensor]]:
    """Inside the block, models start from the state's buffers, and update the yielded dict."""
    values = carried_buffers()
    values.update(state.buffers)
    yield values
    values.clear()  # a checkpointed layer's graph keeps this dict


def _normalize(
    norm: TorchFunction, x: Tensor, running_mean: Any, running_var: Any, **options: Any
) -> Tensor:
    """Unlike torch's own update of the running statistics, this one is differentiable."""
    run, running = partial(STAND_INS[norm], x, **options), (running_mean, running_var)
    values, is_by_instance = carried_buffers(), norm is F.instance_norm
    old = [values.get(buffer, buffer) for buffer in running]
    if old[0] is None or not options["use_input_stats" if is_by_instance else "training"]:
        return run(*old)
    dims = [*([] if is_by_instance else [0]), *range(2, x.ndim)]
    variance, mean = torch.var_mean(at_least_float32(x), dims, keepdim=True)
    for buffer, value, seen in zip(running, old, (mean, variance), strict=True):
        new = value.lerp(seen.mean(0).flatten().to(value), options["momentum"])
        if backward_pass_number() == -1:  # else a checkpointed layer is running a second time
            values[buffer] = new
    return run(None, None)
