"""Letting a step finish when the process is told to stop."""

import signal
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self


class Stopped(KeyboardInterrupt):
    """A signal ended the run, after a checkpoint was written."""

    def __init__(self, folder: Path, step: int, number: int) -> None:
        super().__init__(f"Stopped after outer step {step}, which is saved in {folder}.")
        self.folder, self.number = folder, number


class StopRequests(ExitStack):
    """Notes SIGTERM and Ctrl-C inside the block. A second Ctrl-C stops at once.

    Attributes:
        number: The signal that came, or 0.
    """

    number = 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, self._note)
                self.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
        return self

    def _note(self, number: int, frame: Any) -> None:
        if number == self.number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number
