"""Training once more on all the classes, for the weights that are deployed."""

import copy
from collections.abc import Callable
from typing import Any

from metalearn.core.devices import random_state_kept
from metalearn.core.files import write_tensors
from metalearn.execution.ranks import on_first_rank, rank
from metalearn.storage.checkpoints import load_weights, read_checkpoint
from metalearn.storage.run_folder import RunFolder
from metalearn.training.settings import Settings


class FinalFit:
    """Repeats a run up to its best step. Make it before the run changes anything."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._folder = settings, RunFolder(settings.run_dir)
        parts: list[Any] = [settings.optimizer, settings.scheduler, settings.balance]
        self._starts = [(p, copy.deepcopy(p.state_dict())) for p in parts if p is not None]

    def run(self, steps: int, take_step: Callable[[int], None], best: dict[str, Any]) -> None:
        """Write ``final.pt``, unless it is there. The algorithm then has ``best`` loaded again."""
        algorithm, folder = self._settings.algorithm, self._folder
        if on_first_rank(folder.final.exists):
            return
        load_weights(
            algorithm, on_first_rank(lambda: read_checkpoint(folder.start)), model_only=False
        )
        ends = [(part, copy.deepcopy(part.state_dict())) for part, _ in self._starts]
        _restore(self._starts)
        try:
            algorithm.train()
            with random_state_kept():
                for step in range(steps):
                    take_step(step)
            if rank() == 0:
                write_tensors(folder.final, self._settings._checkpoint(steps))
        finally:
            _restore(ends)
            load_weights(algorithm, best, model_only=False)


def _restore(states: list[tuple[Any, Any]]) -> None:
    for part, state in states:
        part.load_state_dict(copy.deepcopy(state))
