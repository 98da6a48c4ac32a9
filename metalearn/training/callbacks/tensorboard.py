"""What a run writes to TensorBoard.

TensorBoard and matplotlib are imported on use, to keep ``import metalearn`` quick.
"""

import logging
import os
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from metalearn.core.devices import random_state_kept
from metalearn.core.errors import first_line
from metalearn.core.trees import dotted
from metalearn.evaluation.estimates import Evaluation
from metalearn.learner.gradient_based import GradientBased
from metalearn.learner.placement import placed_task
from metalearn.storage.run_folder import RunFolder
from metalearn.tasks.source import InteractiveSource
from metalearn.training.callback import Callback, RunningTrainer
from metalearn.training.callbacks.progress import RecentSteps

log = logging.getLogger(__name__)

_EVENTS = "events.out.tfevents.*"
_PICTURES_IN_A_RUN = 8


class TensorBoard(Callback):
    """Its state lets a resumed run write the same curves as an unbroken one."""

    def __init__(self) -> None:
        self._writer: Any = None
        self._recent = RecentSteps()
        self._kept_bytes: dict[str, int] = {}
        self._pictured_step = -1
        self._failed: set[str] = set()

    def on_start(self, trainer: RunningTrainer) -> None:
        from torch.utils.tensorboard import SummaryWriter
        from torch.utils.tensorboard.summary import hparams

        self._folder = RunFolder(trainer.run_dir).tensorboard
        # A run that was cut short has logged steps that are about to be taken again.
        for file in self._folder.glob(_EVENTS):
            if file.name not in self._kept_bytes:
                file.unlink()
            elif file.stat().st_size > self._kept_bytes[file.name]:
                os.truncate(file, self._kept_bytes[file.name])
        # A TensorBoard that is open has read those steps, and must be told to forget them.
        first_new_step = trainer.step + 1 if self._kept_bytes else trainer.step
        self._writer = SummaryWriter(str(self._folder), purge_step=first_new_step, flush_secs=10)
        settings = trainer.config or {"steps": trainer.steps, "meta_batch": trainer.meta_batch}
        plain = {
            key: value if isinstance(value, int | float | str) else str(value)
            for key, value in dotted(settings).items()
        }
        # Without the first of the three summaries, TensorBoard takes its columns from all runs.
        _, start, _ = hparams(plain, {})
        self._writer._get_file_writer().add_summary(start)

    def on_step(self, trainer: RunningTrainer, step: int, metrics: Mapping[str, Tensor]) -> None:
        is_last = step == trainer.steps
        self._recent.add(
            step, {**metrics, "gradient_norm": trainer._gradient_norm}, is_last=is_last
        )
        if step % trainer.log_every == 0 or is_last:
            self._write_training(trainer, step)
        if step % trainer.validate_every == 0 or is_last:
            for name, parameter in trainer.algorithm.named_parameters():
                if parameter.grad is not None:
                    # The HParams tab opens on the first tags in the alphabet; these sort last.
                    tag = f"weight_gradient_norm/{name.removeprefix('model.')}"
                    self.write(tag, parameter.grad.norm().item(), step)

    def on_validation(self, trainer: RunningTrainer, step: int, evaluation: Evaluation) -> None:
        self._write_evaluation("val", step, evaluation)
        interval = max(trainer.steps // _PICTURES_IN_A_RUN, 1)
        if step // interval != self._pictured_step // interval or step == trainer.steps:
            self._pictured_step = step
            self._write_pictures(trainer, step, evaluation)

    def on_test(self, trainer: RunningTrainer, step: int, evaluation: Evaluation) -> None:
        self._write_evaluation("test", step, evaluation)

    def on_end(self, trainer: RunningTrainer) -> None:
        if self._writer is not None:
            self._writer.close()

    def state_dict(self) -> dict[str, Any]:
        self._writer.flush()
        sizes = {file.name: file.stat().st_size for file in self._folder.glob(_EVENTS)}
        return {
            "events": sizes,
            "unlogged": self._recent.as_numbers(),
            "pictured": self._pictured_step,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._kept_bytes, self._recent.rows = state["events"], state["unlogged"]
        self._pictured_step = state.get("pictured", -1)

    def write(self, tag: str, value: float, step: int) -> None:
        self._writer.add_scalar(tag, value, step)

    def _write_training(self, trainer: RunningTrainer, step: int) -> None:
        means, seconds = self._recent.take(step)
        scalars = {f"train/{name}": value for name, value in means.items()}
        if seconds:
            scalars["train/tasks_per_second"] = trainer.meta_batch / seconds
        for number, group in enumerate(trainer.optimizer.param_groups):
            scalars[f"learning_rate/outer{f'_{number}' if number else ''}"] = float(group["lr"])
        if isinstance(trainer.algorithm, GradientBased) and (rates := trainer.algorithm.rates()):
            tensors = (torch.as_tensor(rate).detach().real for rate in rates.values())
            scalars["learning_rate/inner"] = fmean(rate.float().mean().item() for rate in tensors)
        for tag, value in scalars.items():
            self.write(tag, value, step)

    def _write_evaluation(self, split: str, step: int, evaluation: Evaluation) -> None:
        for name, estimate in evaluation.metrics.items():
            self.write(f"{split}/{name}", estimate.mean, step)
            self.write(f"{split}/{name}_before", estimate.by_step[0], step)
            for count, value in enumerate(estimate.by_step if name == "return" else ()):
                self.write(f"{split}/return_step_{count}", value, step)

    def _write_pictures(self, trainer: RunningTrainer, step: int, evaluation: Evaluation) -> None:
        from metalearn.training.callbacks.pictures import by_step_picture, pixels_of, task_pictures

        def draw_task() -> dict[str, Any]:
            tasks = [
                placed_task(trainer.algorithm, source.task("val", 0, seed=trainer.eval_seed))
                for source in (trainer.tasks, trainer._source)
            ]
            with random_state_kept():
                source = trainer._source
                own = source.pictures_of(tasks[1]) if isinstance(source, InteractiveSource) else {}
                return own or task_pictures(trainer.algorithm, *tasks)

        drawings = {"the curves": lambda: {"by_inner_step": by_step_picture(evaluation)}}
        for what, draw in (drawings | {"a task": draw_task}).items():
            try:
                figures = {} if what in self._failed else draw()
                images = {name: pixels_of(figure) for name, figure in figures.items()}
            except Exception as error:  # a picture is optional, and it runs the user's code
                self._failed.add(what)
                log.warning(
                    "Warning: TensorBoard gets no picture of %s (%s).", what, first_line(error)
                )
                continue
            for name, pixels in images.items():
                self._writer.add_image(f"val/{name}", pixels, step, dataformats="HWC")
