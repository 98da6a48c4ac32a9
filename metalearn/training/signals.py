"""Requests to stop: a signal to the process, or a callback that ends the training."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from metalearn.execution.ranks import from_every_rank


class StopRequests:
    """A request may reach only one rank, so the run follows it once all ranks have heard of it.

    Attributes:
        signal: The signal that came to this process, or 0.
        wants_end: Whether a callback of this process has asked to end the training.
        is_interrupted: Whether the ranks have agreed to save and exit.
        ends_training: Whether they have agreed to stop training and start the test.
    """

    signal, wants_end, is_interrupted, ends_training = 0, False, False, False

    def agree(self) -> None:
        """Exchange the requests with the other ranks."""
        requests = zip(*from_every_rank((self.signal, self.wants_end)), strict=True)
        self.is_interrupted, self.ends_training = map(any, requests)

    @contextmanager
    def exchanged(self) -> Iterator[Tensor]:
        """Like ``agree``, for a block that adds the tensor up over the ranks."""
        yield (sums := torch.tensor([self.signal, self.wants_end]))
        self.is_interrupted, self.ends_training = map(bool, sums.tolist())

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

    def _note(self, number: int, frame: object) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
