"""A model's buffers, such as batch norm's running statistics, as part of a training's state.

A call with ``weights=`` writes only to copies of the buffers, and a step that is replayed must not
count twice. So ``influence`` carries their values from step to step itself. ``bind`` reads and
updates them in the scope, where each is kept under the buffer that it stands for.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.driver import Carried, LongLoop
from metalearn.core.kernels import exact_kernels
from metalearn.core.modes import TorchFunction, backward_pass_number
from metalearn.core.scope import current_scope
from metalearn.core.stand_ins import STAND_INS, StandIns, at_least_float32


class CarriedBuffers:
    """Inside ``tracking``, models use the buffers of the state that ``of`` was given."""

    def __init__(self) -> None:
        self._values: dict[Tensor, Tensor] = {}

    def tracking(self) -> exact_kernels:
        norms: StandIns = {f: partial(self._normalize, f) for f in (F.batch_norm, F.instance_norm)}
        return exact_kernels(norms, current_scope()._replace(carried=self._values))

    def added_to(self, loop: LongLoop) -> LongLoop:
        """The same loop, whose ``memory`` is the pair of the rule's memory and the buffers."""

        def take_step(state: Carried, step: int, with_graph: bool) -> tuple[Carried, Tensor]:
            with self.of(state) as own:
                state, loss = loop.take_step(own, step, with_graph)
                return state._replace(memory=(state.memory, dict(self._values))), loss

        start = loop.start._replace(memory=(loop.start.memory, {}))
        return replace(loop, start=start, take_step=take_step)

    @contextmanager
    def of(self, state: Carried) -> Iterator[Carried]:
        """Use the buffers of a state of such a loop, and yield the state without them."""
        memory, buffers = state.memory
        self._values.update(buffers)
        yield state._replace(memory=memory)
        self._values.clear()  # a checkpointed layer's graph keeps this dict

    def _normalize(
        self, norm: TorchFunction, x: Tensor, running_mean: Any, running_var: Any, **options: Any
    ) -> Tensor:
        """Unlike torch's own update of the running statistics, this one is differentiable."""
        run, running = partial(STAND_INS[norm], x, **options), (running_mean, running_var)
        old = [self._values.get(buffer, buffer) for buffer in running]
        is_by_instance = norm is F.instance_norm
        if old[0] is None or not options["use_input_stats" if is_by_instance else "training"]:
            return run(*old)
        dims = [*([] if is_by_instance else [0]), *range(2, x.ndim)]
        variance, mean = torch.var_mean(at_least_float32(x), dims, keepdim=True)
        for buffer, value, seen in zip(running, old, (mean, variance), strict=True):
            new = value.lerp(seen.mean(0).flatten().to(value), options["momentum"])
            if backward_pass_number() == -1:  # else a checkpointed layer is running a second time
                self._values[buffer] = new
        return run(None, None)
