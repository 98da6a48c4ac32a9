"""Requests to stop: a signal to the process, or a callback that ends the training."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from metalearn.execution.ranks import from_every_rank, rank_count


class StopRequests:
    """A request may reach only one rank. The properties show it once all ranks have heard of it.

    Attributes:
        signal: The signal that came to this process, or 0.
        wants_end: Whether a callback of this process has asked to end the training.
    """

    signal, wants_end, _agreed = 0, False, (False, False)

    @property
    def is_interrupted(self) -> bool:
        """Whether the run must save and exit."""
        return self._known()[0]

    @property
    def ends_training(self) -> bool:
        """Whether the run must stop training and start its test."""
        return self._known()[1]

    def agree(self) -> None:
        """Exchange the requests with the other ranks."""
        signals, ends = zip(*from_every_rank(self._own()), strict=True)
        self._agreed = any(signals), any(ends)

    @contextmanager
    def exchanged(self) -> Iterator[Tensor]:
        """Like ``agree``, for a block that adds the tensor up over the ranks."""
        flags = torch.tensor(self._own(), dtype=torch.int64)
        yield flags
        self._agreed = bool(flags[0]), bool(flags[1])

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Note SIGTERM and Ctrl-C inside the block. A second Ctrl-C stops at once."""
        self.signal, self.wants_end = 0, False
        is_main = threading.current_thread() is threading.main_thread()
        with ExitStack() as restore:
            for number in (signal.SIGINT, signal.SIGTERM) if is_main else ():
                # A handler that was set in C cannot be put back. Submitit ignores the SIGTERM that
                # SLURM sends before a preemption, and then requeues the job.
                owner = getattr(before := signal.getsignal(number), "__module__", "")
                if before is not None and not owner.startswith("submitit."):
                    restore.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    def _own(self) -> tuple[bool, bool]:
        return bool(self.signal), self.wants_end

    def _known(self) -> tuple[bool, bool]:
        return self._own() if rank_count() == 1 else self._agreed

    def _note(self, number: int, frame: object) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
