"""What a run writes to TensorBoard.

TensorBoard and matplotlib are imported on use, to keep ``import metalearn`` quick.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from metalearn.core.task import Task
from metalearn.core.trees import dotted
from metalearn.evaluation.estimates import Evaluation
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.gradient_based import Descent

_EVENTS = "events.out.tfevents.*"


class Board:
    """
    Args:
        folder: ``None`` writes nothing, for the ranks after the first.
        kept: What ``flush`` returned for the checkpoint that the run goes on from.
    """

    def __init__(self, folder: Path | None, first_step: int, kept: Mapping[str, int]) -> None:
        self._folder, self._writer = folder, None
        if folder is None:
            return
        from torch.utils.tensorboard import SummaryWriter

        # A run that was cut short has logged steps that are about to be taken again.
        for file in folder.glob(_EVENTS):
            if file.name not in kept:
                file.unlink()
            elif file.stat().st_size > kept[file.name]:
                os.truncate(file, kept[file.name])
        # And a TensorBoard that is open has read them.
        self._writer = SummaryWriter(str(folder), purge_step=first_step, flush_secs=10)

    def flush(self) -> dict[str, int]:
        """Return the length of each event file."""
        if self._writer is None or self._folder is None:
            return {}
        self._writer.flush()
        return {file.name: file.stat().st_size for file in self._folder.glob(_EVENTS)}

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def settings(self, values: Mapping[str, Any]) -> None:
        if self._writer is None:
            return
        from torch.utils.tensorboard.summary import hparams

        plain = {
            key: value if isinstance(value, int | float | str) else str(value)
            for key, value in dotted(values).items()
        }
        # Without the first of the three summaries, TensorBoard takes its columns from all runs.
        _, start, _ = hparams(plain, {})
        self._writer._get_file_writer().add_summary(start)

    def training(
        self,
        step: int,
        metrics: Mapping[str, float],
        algorithm: Algorithm,
        optimizer: torch.optim.Optimizer,
    ) -> None:
        scalars = {f"train/{name}": value for name, value in metrics.items()}
        for number, group in enumerate(optimizer.param_groups):
            scalars[f"learning_rate/outer{f'_{number}' if number else ''}"] = float(group["lr"])
        rates = algorithm.rates().values() if isinstance(algorithm, Descent) else ()
        if means := [torch.as_tensor(rate).detach().float().mean().item() for rate in rates]:
            scalars["learning_rate/inner"] = fmean(means)
        self.scalars(step, scalars)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        if self._writer is not None:
            for tag, value in values.items():
                self._writer.add_scalar(tag, value, step)

    def gradient_norms(self, step: int, algorithm: Algorithm) -> None:
        for name, parameter in algorithm.named_parameters():
            if parameter.grad is not None:
                # The HParams tab opens on the first tags in the alphabet; these sort last.
                tag = f"weight_gradient_norm/{name.removeprefix('model.')}"
                self.scalars(step, {tag: parameter.grad.norm().item()})

    def evaluation(self, split: str, step: int, evaluation: Evaluation) -> None:
        named = {f"loss/{name}": value for name, value in (evaluation.named_losses or {}).items()}
        for name, estimate in {
            "loss": evaluation.loss,
            "accuracy": evaluation.accuracy,
            **named,
        }.items():
            if estimate is not None:
                tag = f"{split}/{name}"
                self.scalars(step, {tag: estimate.mean, f"{tag}_before": estimate.by_step[0]})

    def pictures(self, step: int, evaluation: Evaluation, algorithm: Algorithm, task: Task) -> None:
        if self._writer is None:
            return
        from metalearn.training.pictures import by_step_picture, pixels_of, task_pictures

        figures = {"by_inner_step": by_step_picture(evaluation), **task_pictures(algorithm, task)}
        for name, figure in figures.items():
            self._writer.add_image(f"val/{name}", pixels_of(figure), step, dataformats="HWC")
