"""Requests to stop: a signal to the process, or a callback that ends the training."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from metalearn.execution.ranks import from_every_rank, rank_count


class StopRequests(ExitStack):
    """Notes SIGTERM and Ctrl-C inside the block. A second Ctrl-C stops at once.

    A request may reach only one rank. The properties show it once all ranks have heard of it.

    Attributes:
        signal: The signal that came to this process, or 0.
    """

    def __init__(self) -> None:
        super().__init__()
        self.signal, self._wants_end = 0, False
        self._agreed = [False, False]

    @property
    def is_interrupted(self) -> bool:
        """Whether the run must save and exit."""
        return self._known()[0]

    @property
    def ends_training(self) -> bool:
        """Whether the run must stop training and start its test."""
        return self._known()[1]

    def ask_to_end_training(self) -> None:
        self._wants_end = True

    def agree(self) -> None:
        """Exchange the requests with the other ranks."""
        self._agreed = list(map(any, zip(*from_every_rank(self._own()), strict=True)))

    @contextmanager
    def exchanged(self) -> Iterator[Tensor]:
        """Like ``agree``, for a block that adds the tensor up over the ranks."""
        flags = torch.tensor(self._own(), dtype=torch.int64)
        yield flags
        self._agreed = flags.bool().tolist()

    def _own(self) -> list[bool]:
        return [bool(self.signal), self._wants_end]

    def _known(self) -> list[bool]:
        return self._own() if rank_count() == 1 else self._agreed

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                # SLURM sends SIGTERM before a preemption. Submitit ignores it, and then requeues.
                if getattr(signal.getsignal(number), "__module__", "").startswith("submitit."):
                    continue
                before = signal.signal(number, self._note)
                self.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
        return self

    def _note(self, number: int, frame: Any) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
