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

import metalearn as ml
from metalearn.core.devices import random_state_kept
from metalearn.core.errors import first_line
from metalearn.core.trees import dotted
from metalearn.evaluation.estimates import Evaluation
from metalearn.learner.gradient_based import GradientBased
from metalearn.storage.run_folder import RunFolder
from metalearn.storage.specs import Stored
from metalearn.training.callback import Callback
from metalearn.training.callbacks.progress import RecentSteps

log = logging.getLogger(__name__)

_EVENTS = "events.out.tfevents.*"
_PICTURES_IN_A_RUN = 8


class TensorBoard(Callback):
    """Its state lets a resumed run write the same curves as an unbroken one."""

    def __init__(self) -> None:
        self.writer: Any = None
        self._recent, self._kept_bytes = RecentSteps(), dict[str, int]()
        self._has_warned = False

    def on_start(self, trainer: "ml.Trainer") -> None:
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
        self.writer = SummaryWriter(str(self._folder), purge_step=first_new_step, flush_secs=10)
        settings = trainer.config or {"steps": trainer.steps, "meta_batch": trainer.meta_batch}
        flat = dotted(settings).items()
        plain = {key: v if isinstance(v, int | float | str) else str(v) for key, v in flat}
        # Without the first of the three summaries, TensorBoard takes its columns from all runs.
        _, start, _ = hparams(plain, {})
        self.writer._get_file_writer().add_summary(start)

    def on_step(self, trainer: "ml.Trainer", step: int, metrics: Mapping[str, Tensor]) -> None:
        is_last = step == trainer.steps
        norm = trainer._state.outer.norm  # gradient_norm would wait for the device
        self._recent.add({**metrics, "gradient_norm": norm})
        if step % trainer.log_every == 0 or is_last:
            self._write_training(trainer)
        if step % trainer.validate_every == 0 or is_last:
            for name, parameter in trainer.algorithm.named_parameters():
                if parameter.grad is not None:
                    # The HParams tab opens on the first tags in the alphabet; these sort last.
                    tag = f"weight_gradient_norm/{name.removeprefix('model.')}"
                    trainer.log(tag, parameter.grad.norm().item())

    def on_validation(self, trainer: "ml.Trainer", step: int, evaluation: Evaluation) -> None:
        _write_evaluation(trainer, "val", evaluation)
        interval = max(trainer.steps // _PICTURES_IN_A_RUN, 1)
        if step % interval < trainer.validate_every or step == trainer.steps:
            self._write_pictures(trainer, step, evaluation)

    def on_test(self, trainer: "ml.Trainer", step: int, evaluation: Evaluation) -> None:
        _write_evaluation(trainer, "test", evaluation)

    def on_end(self, trainer: "ml.Trainer") -> None:
        if self.writer is not None:
            self.writer.close()

    def state_dict(self) -> Stored:
        self.writer.flush()
        sizes = {file.name: file.stat().st_size for file in self._folder.glob(_EVENTS)}
        return {"events": sizes, "unlogged": self._recent.as_numbers()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._kept_bytes, self._recent.rows = state["events"], state["unlogged"]

    def _write_training(self, trainer: "ml.Trainer") -> None:
        means, seconds = self._recent.take()
        means |= {"tasks_per_second": trainer.meta_batch / seconds} if seconds else {}
        for name, value in means.items():
            trainer.log(f"train/{name}", value)
        for place, group in enumerate(trainer.optimizer.param_groups):
            trainer.log(f"learning_rate/outer{f'_{place}' * bool(place)}", float(group["lr"]))
        if isinstance(trainer.algorithm, GradientBased) and (rates := trainer.algorithm.rates()):
            tensors = (torch.as_tensor(rate).detach().real.float() for rate in rates.values())
            trainer.log("learning_rate/inner", fmean(rate.mean().item() for rate in tensors))

    def _write_pictures(self, trainer: "ml.Trainer", step: int, evaluation: Evaluation) -> None:
        from metalearn.training.pictures import validation_pictures

        try:
            with random_state_kept():
                for name, figure in validation_pictures(trainer, evaluation):
                    self.writer.add_figure(f"val/{name}", figure, step, close=False)
        except Exception as error:  # a picture is optional, and it runs the user's code
            if not self._has_warned:
                log.warning("Warning: no picture of a task is drawn (%s).", first_line(error))
            self._has_warned = True


def _write_evaluation(trainer: "ml.Trainer", split: str, evaluation: Evaluation) -> None:
    for name, estimate in evaluation.metrics.items():
        trainer.log(f"{split}/{name}", estimate.mean)
        trainer.log(f"{split}/{name}_before", estimate.by_step[0])
        for count, value in enumerate(estimate.by_step if name == "return" else ()):
            trainer.log(f"{split}/return_step_{count}", value)
