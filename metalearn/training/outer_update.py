"""The outer update: optimizer, schedule and clipping."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from metalearn.core.errors import InputError, NotFiniteError
from metalearn.core.task import Tasks
from metalearn.execution.meta_gradient import MetaGradient
from metalearn.learner.algorithm import Algorithm

log = logging.getLogger(__name__)


class OuterUpdate:
    def __init__(
        self,
        parameters: Sequence[Tensor],
        optimizer: torch.optim.Optimizer,
        scheduler: LRScheduler | None,
        *,
        clip_norm: float | None,
        clip_value: float | None,
    ) -> None:
        held = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        own = {id(parameter): parameter for parameter in parameters}
        if held.keys().isdisjoint(own):
            raise InputError(
                "The optimizer holds none of the algorithm's parameters. Build it from "
                "algorithm.parameters()."
            )
        if others := [p for number, p in held.items() if number not in own and p.requires_grad]:
            log.warning(
                "Warning: the optimizer holds %d tensors that are not part of the algorithm, so "
                "checkpoints will not have them. Assign their module to an attribute of the "
                "algorithm.",
                len(others),
            )
        self.parameters, self.optimizer, self.scheduler = (
            [*parameters, *others],
            optimizer,
            scheduler,
        )
        self._clip_norm, self._clip_value = clip_norm, clip_value
        self._first_settings = self._settings()
        self._first_bad_step: Tensor | None = None

    def step(
        self, algorithm: Algorithm, tasks: Tasks, meta_gradient: "CheckedGradient"
    ) -> dict[str, Tensor]:
        metrics = algorithm.take_outer_step(tasks, meta_gradient, self.optimizer)
        self._advance_schedule()
        return metrics

    def after_validation(self, loss: float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(loss)

    def state_dict(self) -> dict[str, Any]:
        return {"state": self.optimizer.state_dict(), "first_settings": self._first_settings}

    def resume(self, stored: dict[str, Any], steps: int, validation: dict[int, float]) -> None:
        """Restore the optimizer, but let settings that the user has changed take effect.

        The schedule is replayed, not restored, so that it follows a new length or rate too.
        """
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r".*`(lr_scheduler|optimizer).step\(\)`")
            for step in range(1, steps + 1 if self.scheduler else 0):
                self._advance_schedule()
                if step in validation:
                    self.after_validation(validation[step])
        replayed = self._settings()
        self.optimizer.load_state_dict(stored["state"])
        for group, now, first, first_then in zip(
            self.optimizer.param_groups,
            replayed,
            self._first_settings,
            stored["first_settings"],
            strict=True,
        ):
            is_scheduled = self.scheduler is not None or "initial_lr" in first_then
            group.update(
                (name, value)
                for name, value in now.items()
                if is_scheduled or first.get(name) != first_then.get(name)
            )

    def _settings(self) -> list[dict[str, Any]]:
        return [
            {name: value for name, value in group.items() if name != "params"}
            for group in self.optimizer.param_groups
        ]

    def _advance_schedule(self) -> None:
        if self.scheduler is not None and not isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step()

    def first_bad_step(self) -> int:
        """The number of the first step on an accelerator that was not finite, or else 0."""
        found, self._first_bad_step = self._first_bad_step, None
        return 0 if found is None else int(found)

    def clip(self, loss: Tensor, number: int) -> Tensor:
        """Return the norm from before clipping. A gradient that is not finite is never applied."""
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        if norm.is_cpu:
            if not math.isfinite(loss.item() + norm.item()):
                raise NotFiniteError(f"Outer step {number} is not finite.")
        else:
            is_bad, before = ~(loss + norm).isfinite(), self._first_bad_step
            now = is_bad * number
            self._first_bad_step = now if before is None else before.where(before > 0, now)
            norm = norm.masked_fill(is_bad, 0)
            for gradient in gradients:
                gradient.masked_fill_(is_bad, 0)
        if self._clip_norm is not None:
            torch.nn.utils.clip_grads_with_norm_(self.parameters, self._clip_norm, norm)
        if self._clip_value is not None:
            torch.nn.utils.clip_grad_value_(self.parameters, self._clip_value)
        return norm


class CheckedGradient:
    """The ``MetaGradient`` of outer step ``number``, which also clips and refuses NaN.

    Attributes:
        norms: The norm of each gradient so far, before clipping.
    """

    def __init__(
        self,
        meta_gradient: MetaGradient,
        outer: OuterUpdate,
        number: int,
        around: Callable[[], AbstractContextManager[Tensor | None]],
    ) -> None:
        self._meta_gradient, self._outer = meta_gradient, outer
        self._number, self._around = number, around
        self.mean_over_tasks = meta_gradient.mean_over_tasks
        self.norms: list[Tensor] = []

    def __call__(self, tasks: Tasks) -> dict[str, Tensor]:
        for parameter in self._outer.parameters:
            parameter.grad = None
        with self._around() as flags:
            metrics = self._meta_gradient(tasks, also_sum=flags)
        self.norms.append(self._outer.clip(metrics["loss"], self._number))
        return metrics
