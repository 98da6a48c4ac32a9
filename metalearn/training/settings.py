"""The arguments of ``Trainer``, and their checks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from pathlib import Path
from types import NoneType
from typing import NamedTuple, get_args

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

import metalearn as ml
from metalearn.control.gradnorm import GradNorm
from metalearn.control.pruning import Pruner
from metalearn.core.errors import (
    InputError,
    invalid,
    quoted,
    require_choice,
    require_count,
    require_flag,
    require_number,
    require_share,
    require_type,
)
from metalearn.core.wording import setting
from metalearn.evaluation.estimates import Evaluation
from metalearn.learner.algorithm import Algorithm
from metalearn.tasks import TaskSource
from metalearn.tasks.fixed import as_source
from metalearn.tasks.mixed import require_same_encoding
from metalearn.training.callback import Callback

_CHOICES = {"check": ("auto", "error", "warn", "skip"), "monitor_mode": ("min", "max")}


@dataclass(eq=False)
class TrainerSettings:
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
    check: str = "auto"
    embed: bool = True
    store_frozen: bool = True
    test_on: Mapping[str, TaskSource] = field(default_factory=dict)
    final_fit: bool = False
    compare: bool = False
    rivals: Mapping[str, "ml.Trainer"] = field(default_factory=dict)
    config: Mapping[str, object] = field(default_factory=dict)
    progress: bool = True

    def __post_init__(self) -> None:
        self.tasks = as_source(self.tasks)
        require_type("test_on", self.test_on, Mapping, "a dict from names to sources of tasks")
        self.test_on = {name: as_source(tasks, "test") for name, tasks in self.test_on.items()}
        for name, tasks in self.test_on.items():
            require_same_encoding(self.tasks.make_input_format(), tasks.make_input_format(), name)
        given = self.callbacks
        if not (isinstance(given, Sequence) and all(isinstance(c, Callback) for c in given)):
            raise invalid("callbacks", given, "a list of instances of ml.Callback")
        if isinstance(self.scheduler, ReduceLROnPlateau) and self.scheduler.mode != "min":
            raise InputError("ReduceLROnPlateau follows the validation loss. Give it mode='min'.")
        check_settings(vars(self))
        self._check_pruning()
        if self.final_fit:
            self.tasks.with_held_out_data()  # refuses now, and not after the training

    def _check_pruning(self) -> None:
        if self.prune_at and self.pruner is None:
            raise InputError("prune_at needs a pruner. Pass pruner=Pruner(algorithm, optimizer).")
        if self.final_fit and self.pruner is not None:
            raise InputError("final_fit cannot repeat pruning. Turn it off.", argument="final_fit")
        for step, sparsity in self.prune_at.items():
            require_count("A step of prune_at", step, minimum=0)
            require_share("A sparsity of prune_at", sparsity)
        planned = [self.prune_at[step] for step in sorted(self.prune_at)]
        if max(self.prune_at, default=0) > self.steps or planned != sorted(planned):
            rule = f"Pruning must end by the last step, {self.steps}, and sparsity cannot fall"
            raise InputError(f"{rule}. The plan by step is {quoted(self.prune_at)}.")


def check_settings(settings: Mapping[str, object]) -> None:
    """Refuse impossible values among any of ``Trainer``'s arguments, by their declared types."""
    types = {each.name: each.type for each in fields(TrainerSettings)}
    for name, value in settings.items():
        if value is None and NoneType in get_args(types.get(name)):
            continue
        if types.get(name) is bool:
            require_flag(name, value)
        elif types.get(name) in (int, int | None):
            require_count(name, value, minimum=0 if name in ("steps", "seed", "eval_seed") else 1)
        elif types.get(name) == float | None:
            require_number(name, value, positive=True)
        elif name in _CHOICES:
            require_choice(name, value, _CHOICES[name])
        elif name == "autocast" and value != torch.bfloat16:
            raise invalid(name, value, "torch.bfloat16 or None")


_WORDS = {
    "max": "accuracy acc auc auprc auroc f1 precision recall r2 return reward iou dice psnr ssim",
    "min": "loss error err mae mse rmse mape smape nll ece brier perplexity distance l1 l2",
}


class Monitor(NamedTuple):
    """The metric that chooses the best checkpoint. ``mode`` is ``"min"`` or ``"max"``."""

    name: str
    mode: str

    @staticmethod
    def choose(name: str | None, mode: str | None, example: Evaluation) -> "Monitor":
        """Fill in what the user left open. ``example`` shows which metrics there are."""
        if name is None:
            name = "accuracy" if "accuracy" in example.metrics else "loss"
        require_choice("monitor", name, example.metrics)
        words = {"loss"} if name.startswith("loss/") else set(re.split(r"[^a-z0-9]", name.lower()))
        modes = [mode] if mode else [m for m, known in _WORDS.items() if words & set(known.split())]
        if len(modes) != 1 or (not mode and words & {"neg", "negative"}):
            fault = f"The name {name!r} does not say whether lower or higher is better."
            raise InputError(f"{fault} Set {setting('trainer.monitor_mode')} to min or max.")
        return Monitor(name, modes[0])

    def score(self, evaluation: Evaluation) -> float:
        """The metric, with its sign turned so that higher is better."""
        require_choice("monitor", self.name, evaluation.metrics)  # some tasks may lack it
        return self.signed(evaluation.metrics[self.name].mean)

    def signed(self, value: float) -> float:
        """Turn a value of the metric into a score, or a score back into that value."""
        return value if self.mode == "max" else -value
