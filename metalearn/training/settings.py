"""The arguments of ``Trainer``, and their checks."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
from torch.optim.lr_scheduler import LRScheduler

from metalearn.control.gradnorm import GradNorm
from metalearn.control.pruning import Pruner
from metalearn.core.errors import (
    InputError,
    require_choice,
    require_count,
    require_flag,
    require_number,
    require_share,
)
from metalearn.learner.algorithm import Algorithm
from metalearn.storage.checkpoints import checkpoint_of, frozen_digests
from metalearn.tasks import TaskSource
from metalearn.tasks.fixed import as_source
from metalearn.tasks.mixed import require_same_encoding
from metalearn.training.callback import Callback

_FLAGS = (
    "progress",
    "recompute",
    "compare",
    "compare_finetune",
    "embed",
    "final_fit",
    "store_frozen",
    "deterministic",
)


@dataclass(eq=False)
class Settings:
    """``Trainer``'s docstring explains these."""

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
    deterministic: bool = False
    seed: int = 0
    eval_seed: int = 0
    clip_norm: float | None = None
    clip_value: float | None = None
    log_every: int = 50
    validate_every: int = 500
    checkpoint_every: int = 500
    val_tasks: int = 200
    test_tasks: int = 1000
    callbacks: Sequence[Callback] = ()
    monitor: str | None = None
    monitor_mode: str | None = None
    patience: int | None = None
    pruner: Pruner | None = None
    prune_at: Mapping[int, float] = field(default_factory=dict)
    balance: GradNorm | None = None
    shared: str | None = None
    check: str = "warn"
    embed: bool = True
    store_frozen: bool = True
    test_on: Mapping[str, Any] = field(default_factory=dict)
    final_fit: bool = False
    compare: bool = False
    rivals: Mapping[str, Self] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    progress: bool = True

    def __post_init__(self) -> None:
        self.tasks = as_source(self.tasks)
        if getattr(self.tasks, "_is_test_only", False):
            raise InputError("With test_only, no class is left to train on. Turn it off.")
        if not isinstance(self.test_on, Mapping):
            raise InputError("test_on must map names to sources of tasks.", argument="test_on")
        self.test_on = {name: as_source(tasks, "test") for name, tasks in self.test_on.items()}
        for name, tasks in self.test_on.items():
            require_same_encoding(self.tasks.make_input_format(), tasks.make_input_format(), name)
        self._as_built = {} if self.store_frozen else frozen_digests(self.algorithm.model)
        is_list = isinstance(self.callbacks, Sequence)
        if not is_list or not all(isinstance(each, Callback) for each in self.callbacks):
            raise InputError(
                f"callbacks must be a list of instances of ml.Callback, not {self.callbacks!r}.",
                argument="callbacks",
            )
        check_settings(vars(self))
        self._check_pruning()
        if self.final_fit:
            self.tasks.with_held_out_data()  # refuses now, and not after the training

    def _checkpoint(self, step: int, **rest: Any) -> dict[str, Any]:
        return checkpoint_of(self.algorithm, step, as_built=self._as_built, **rest)

    def _check_pruning(self) -> None:
        if self.prune_at and self.pruner is None:
            raise InputError("prune_at needs a pruner. Pass pruner=Pruner(algorithm, optimizer).")
        if self.final_fit and self.pruner is not None:
            raise InputError(
                "final_fit does not repeat the pruning. Turn it off.", argument="final_fit"
            )
        for step, sparsity in self.prune_at.items():
            require_count("A step of prune_at", step, minimum=0)
            require_share("A sparsity of prune_at", sparsity)
            if step > self.steps:
                raise InputError(
                    f"Pruning is planned for step {step}, but the run has {self.steps} steps. End "
                    "the pruning sooner, or train for longer."
                )
        planned = [self.prune_at[step] for step in sorted(self.prune_at)]
        if planned != sorted(planned):
            raise InputError(f"Pruned entries stay pruned, so sparsity cannot fall: {planned}.")


def check_settings(settings: Mapping[str, Any]) -> None:
    """Refuse impossible values among any of ``Trainer``'s arguments."""
    optional = ("chunk_size", "clip_norm", "clip_value", "patience", "monitor_mode")
    for name, value in settings.items():
        if name in optional and value is None:
            continue
        if name in ("steps", "seed", "eval_seed"):
            require_count(name, value, minimum=0)
        elif name in ("meta_batch", "chunk_size", "patience") or name.endswith(
            ("_every", "_tasks")
        ):
            require_count(name, value)
        elif name in ("clip_norm", "clip_value"):
            require_number(name, value, positive=True)
        elif name in _FLAGS:
            require_flag(name, value)
        elif name == "check":
            require_choice(name, value, ("warn", "error", "skip"))
        elif name == "monitor_mode":
            require_choice(name, value, ("min", "max"))
        elif name == "autocast" and value not in (None, torch.bfloat16):
            raise InputError(f"autocast must be torch.bfloat16 or None, not {value!r}.")
