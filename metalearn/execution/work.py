"""Counting the work of one task, from which backends estimate their cost."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from metalearn.core.devices import free_bytes
from metalearn.core.driver import Carried, Driver, LongLoop
from metalearn.core.modes import Args, Kwargs, Operator
from metalearn.core.trees import Weights, byte_size
from metalearn.inner.recompute import CHECKPOINTS

aten = torch.ops.aten

#: What a chunk's tasks may write in all on a CPU. Most of it is freed again at once.
_CPU_CHUNK_BYTES, _MOST_CPU_CHUNK_BYTES = 2**27, 2**31
#: An operator that writes less than this spends much of its time starting and joining threads.
_BYTES_FOR_THREADS = 2**20
_USUAL_DEVICE_BYTES = 2**33


@dataclass
class Work:
    """What one task takes, counted while it runs in the loop.

    Attributes:
        skipped_steps: The steps of long inner loops, which are not run or counted.
        state_bytes: The memory for the states of those steps.
    """

    operators: int = 0
    flops: int = 0
    bytes: int = 0
    boundaries: int = 0
    skipped_steps: int = 0
    state_bytes: int = 0

    @property
    def steps(self) -> int:
        """An inner loop has one more boundary than it has steps."""
        return max(self.boundaries - 1, 0)

    @property
    def repeats(self) -> float:
        """How many times the counted work the whole task is."""
        return 1 + self.skipped_steps / max(self.steps - 1, 1)

    def skip_steps(self, loop: LongLoop) -> Carried:
        self.skipped_steps += len(loop.steps)
        kept = min(len(loop.steps), 3 * CHECKPOINTS) if loop.recompute else len(loop.steps)
        self.state_bytes += kept * byte_size(loop.start) * loop.keep_graph
        return loop.start

    def run_and_count(self, operator: Operator, args: Args, kwargs: Kwargs) -> object:
        result = operator(*args, **kwargs)
        self.operators += 1
        if not operator.is_view:
            self.bytes += byte_size(result)
        packet = operator.overloadpacket
        if packet in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
            self.flops += 2 * result.numel() * args[-1].shape[-2]
        elif packet is aten.convolution:
            self.flops += 2 * result.numel() * args[1][0].numel()
        elif packet is aten.convolution_backward:
            self.flops += 2 * args[0].numel() * args[2][0].numel() * sum(args[-1][:2])
        return result

    def chunk_limit(self, device: torch.device) -> int:
        """On an accelerator, a chunk may write up to half of the free memory."""
        budget = _CPU_CHUNK_BYTES
        if not self.state_bytes:
            budget = min(max(budget, self.operators * _BYTES_FOR_THREADS), _MOST_CPU_CHUNK_BYTES)
        if device.type != "cpu":
            # A power of two, so that a resumed run most likely gets the same chunks.
            budget = 1 << max((free_bytes(device) or _USUAL_DEVICE_BYTES).bit_length() - 2, 0)
        return max(1, budget // max(self.bytes + self.state_bytes, 1))


@dataclass(frozen=True, kw_only=True)
class Counting(Driver):
    """Counts the steps, and skips most of those of a long loop."""

    work: Work

    @property
    def repeat(self) -> Callable[[LongLoop], Carried]:
        return self.work.skip_steps

    def mark_step(self, weights: Weights) -> Weights:
        self.work.boundaries += 1
        return super().mark_step(weights)

    def require(self, condition: torch.Tensor, message: str) -> None:
        """Values mean nothing after steps were skipped."""
