"""``Callback``: the way to add something to a training run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from metalearn.core.introspection import repr_of
from metalearn.evaluation.estimates import Evaluation
from metalearn.learner.algorithm import Algorithm
from metalearn.storage.describing import scalar_attributes
from metalearn.tasks import TaskSource


class RunningTrainer(Protocol):
    """The part of ``Trainer`` that the built-in callbacks use. ``Trainer`` documents it."""

    algorithm: Algorithm
    tasks: TaskSource
    optimizer: torch.optim.Optimizer
    run_dir: str | Path
    steps: int
    meta_batch: int
    eval_seed: int
    log_every: int
    validate_every: int
    config: Mapping[str, Any]
    _gradient_norm: Tensor | float
    _source: TaskSource

    @property
    def step(self) -> int: ...

    @property
    def best_step(self) -> int | None: ...

    @property
    def rank(self) -> int: ...

    def stop(self) -> None: ...

    def forget_best(self) -> None: ...

    def log(self, name: str, value: float) -> None: ...


class Callback:
    """Receives each event of a training run. Override only what you need.

    Under ``torchrun`` every rank calls it, so write files only where ``trainer.rank`` is 0.

    Examples:
        >>> class PrintLoss(Callback):
        ...     def on_step(self, trainer, step, metrics):
        ...         print(step, metrics["loss"].item())
    """

    def __repr__(self) -> str:
        return repr_of(self, **scalar_attributes(self))

    def on_start(self, trainer: Any) -> None:
        """``fit`` begins, or resumes at ``trainer.step``. Any saved state is already loaded.

        Args:
            trainer: The running ``Trainer``.
        """

    def on_step(self, trainer: Any, step: int, metrics: Mapping[str, Tensor]) -> None:
        """An outer step is finished.

        Args:
            trainer: The running ``Trainer``.
            step: Its number, counted from 1.
            metrics: What ``MetaGradient`` returned. They may still be on the device.
        """

    def on_progress(self, trainer: Any, phase: str, done: int, total: int) -> None:
        """A phase other than training has advanced.

        Args:
            trainer: The running ``Trainer``.
            phase: ``"embedding"``, ``"validation"``, ``"test"``, ``"comparison"`` or ``"final
                fit"``.
            done: The tasks that are finished, or in the embedding the examples.
            total: How many there are in all.
        """

    def on_validation(self, trainer: Any, step: int, evaluation: Evaluation) -> None:
        """A validation is finished. The first one is at step 0. A checkpoint follows each.

        Args:
            trainer: The running ``Trainer``.
            step: The number of outer steps that are finished.
            evaluation: The scores.
        """

    def on_test(self, trainer: Any, step: int, evaluation: Evaluation) -> None:
        """The test is finished. The algorithm has the best checkpoint's weights.

        Args:
            trainer: The running ``Trainer``.
            step: The number of outer steps that are finished.
            evaluation: The scores.
        """

    def on_end(self, trainer: Any) -> None:
        """``fit`` ends, even after an error or a signal. Close files here.

        Args:
            trainer: The running ``Trainer``.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain values to save in each checkpoint."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the callback when a run resumes.

        Args:
            state: What ``state_dict`` returned.
        """
