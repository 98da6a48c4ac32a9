"""``Trainer``: the settings of a run, and what is checked before it starts."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from metalearn.control.gradnorm import GradNorm
from metalearn.control.pruning import Pruner
from metalearn.core.errors import (
    InputError,
    RunError,
    require_choice,
    require_count,
    require_flag,
    require_number,
)
from metalearn.evaluation.estimates import Evaluation
from metalearn.execution.ranks import joined, on_first_rank, take_first_ranks
from metalearn.learner.algorithm import Algorithm
from metalearn.storage.run_folder import RunFolder
from metalearn.tasks import TaskSource
from metalearn.training.run import Run
from metalearn.training.testing import tested


@dataclass(eq=False)
class Trainer:
    """Meta-trains an algorithm, keeps the run in ``run_dir``, and tests the best checkpoint.

    Tasks are moved to the algorithm's device and precision. Under ``torchrun``, the ranks share
    the tasks of each step and each evaluation.

    Attributes:
        scheduler: Stepped after each outer step; ``ReduceLROnPlateau`` after each validation.
        steps: Outer steps in all, those of an earlier start included.
        meta_batch: Tasks in an outer step.
        seed, eval_seed: Choose the training tasks, and the validation and test tasks.
        clip_norm, clip_value: Bounds on the meta-gradient's norm and on its entries.
        execution, chunk_size, recompute: As in ``MetaGradient``.
        autocast: ``torch.bfloat16`` for mixed precision. The weights keep their own dtype.
        pruner, prune_at: The sparsity to prune to, by the number of outer steps finished.
        balance, shared: As in ``MetaGradient``.
        check: ``"warn"``, ``"error"`` or ``"skip"``: what to do, before the first step, about a
            meta-gradient that differs from finite differences.
        compare: End with a comparison against no adaptation, the untrained start and a simple
            learner, and against ``rivals``: other trainers, by name, which are fitted then.
        config: Plain nested values to store as ``config.yaml`` and to compare in TensorBoard.
        progress: Show progress on standard error.
    """

    algorithm: Algorithm
    tasks: TaskSource
    optimizer: torch.optim.Optimizer
    _: KW_ONLY
    run_dir: str | Path
    steps: int
    scheduler: LRScheduler | None = None
    meta_batch: int = 25
    execution: str = "auto"
    chunk_size: int | None = None
    recompute: bool = False
    autocast: torch.dtype | None = None
    seed: int = 0
    eval_seed: int = 0
    clip_norm: float | None = None
    clip_value: float | None = None
    log_every: int = 50
    validate_every: int = 500
    checkpoint_every: int = 500
    val_tasks: int = 200
    test_tasks: int = 1000
    pruner: Pruner | None = None
    prune_at: Mapping[int, float] = field(default_factory=dict)
    balance: GradNorm | None = None
    shared: str | None = None
    check: str = "warn"
    compare: bool = False
    rivals: Mapping[str, "Trainer"] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    progress: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.tasks, TaskSource):
            raise InputError(
                f"tasks must be a TaskSource, not a {type(self.tasks).__name__}. A function from "
                "a generator to a task becomes one with metalearn.tasks.Generated(function)."
            )
        check_settings(vars(self))
        self._run = Run(self)

    def fit(self, *, resume: bool = False) -> Evaluation:
        """Train, then test. The algorithm is left with the best checkpoint's weights.

        With ``resume``, go on from the last checkpoint in ``run_dir``, if there is one. SIGTERM
        and Ctrl-C finish the step, save, and raise ``KeyboardInterrupt``.
        """
        run, folder = self._run, RunFolder(self.run_dir)
        on_cuda = next(self.algorithm.parameters()).is_cuda
        with joined(on_cuda=on_cuda), _disk_errors_explained(folder), ExitStack() as held:

            def require_usable() -> None:
                folder.require_usable(resume=resume)
                folder.require_split(self.tasks.describe())

            def claim() -> None:
                held.enter_context(folder.locked())
                require_usable()

            on_first_rank(require_usable)
            take_first_ranks([*self.algorithm.parameters(), *self.algorithm.buffers()])
            # Data that does not fit the model or the loss fails here, before anything is written.
            run.try_out()
            on_first_rank(claim)
            with run.opened():
                run.train()
                return tested(run)


@contextmanager
def _disk_errors_explained(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise RunError(
            f"The disk is full ({error.strerror}). The last checkpoint in {folder.path} is whole. "
            "Free some space, and go on with resume=true."
        ) from error


def check_settings(settings: Mapping[str, Any]) -> None:
    """Refuse impossible values among any of ``Trainer``'s arguments."""
    for name, value in settings.items():
        if name in ("steps", "seed", "eval_seed"):
            require_count(name, value, minimum=0)
        elif name in ("chunk_size", "clip_norm", "clip_value") and value is None:
            continue
        elif name in ("meta_batch", "chunk_size") or name.endswith(("_every", "_tasks")):
            require_count(name, value)
        elif name in ("clip_norm", "clip_value"):
            require_number(name, value, positive=True)
        elif name in ("progress", "recompute", "compare", "compare_finetune"):
            require_flag(name, value)
        elif name == "check":
            require_choice(name, value, ("warn", "error", "skip"))
        elif name == "autocast" and value not in (None, torch.bfloat16):
            raise InputError(f"autocast must be torch.bfloat16 or None, not {value!r}.")
