"""The outer update: meta-gradient, clipping, optimizer and schedule."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from metalearn.core.errors import InputError, NotFiniteError, listing
from metalearn.core.reach import scheduled_numbers
from metalearn.core.task import Tasks
from metalearn.execution.meta_gradient import MetaGradient
from metalearn.learner.algorithm import Algorithm, overrides
from metalearn.learner.placement import autocasting
from metalearn.storage.specs import Stored
from metalearn.training.settings import TrainerSettings
from metalearn.training.signals import StopRequests


class OuterUpdate:
    """Takes one outer step. Calling it computes the meta-gradient and clips it.

    It passes itself to ``take_outer_step``, in place of a ``MetaGradient``.

    Attributes:
        outside: The tensors that the optimizer trains, and that are no part of the algorithm.
        norm: The norm of the latest step's first meta-gradient, before clipping.
        first_bad_step: The number of the first step on an accelerator that was not finite, or 0.
    """

    def __init__(self, settings: TrainerSettings, requests: StopRequests) -> None:
        self._settings, self._requests, algorithm = settings, requests, settings.algorithm
        self.meta_gradient = MetaGradient(
            algorithm,
            execution=settings.execution,
            chunk_size=settings.chunk_size,
            recompute=settings.recompute,
            balance=settings.balance,
            shared=settings.shared,
            expected_calls=max(settings.steps, 1),
            distributed=True,
        )
        self.mean_over_tasks = self.meta_gradient.mean_over_tasks
        held = [tensor for group in settings.optimizer.param_groups for tensor in group["params"]]
        _require_held(algorithm, set(held))
        own = set(algorithm.parameters())
        self.outside: list[Tensor] = [t for t in held if t.requires_grad and t not in own]
        self._first_settings, self._number = self._optimizer_settings(), 0
        self.norm: Tensor | float = math.nan
        self.first_bad_step: Tensor | int = 0
        parts: list[Any] = [settings.optimizer, settings.scheduler, settings.balance]
        self._starts = [(part, copy.deepcopy(part.state_dict())) for part in parts if part]

    def step(self, tasks: Tasks, number: int) -> dict[str, Tensor]:
        self._number, self.norm = number, math.nan
        metrics = self._settings.algorithm.take_outer_step(tasks, self, self._settings.optimizer)
        self._advance_schedule()
        return metrics

    def __call__(self, tasks: Tasks) -> dict[str, Tensor]:
        """Compute and clip the meta-gradient. One that is not finite is never applied."""
        own, utils = self._settings, torch.nn.utils
        for parameter in (parameters := [*own.algorithm.parameters(), *self.outside]):
            parameter.grad = None
        with autocasting(own.algorithm, own.autocast), self._requests.exchanged() as flags:
            metrics = self.meta_gradient(tasks, also_sum=flags)
        gradients = [p.grad for p in parameters if p.grad is not None]
        norm = utils.get_total_norm(gradients)
        if not norm.is_cpu:  # without waiting for the device
            is_bad = ~(metrics["loss"] + norm).isfinite()
            self.first_bad_step += is_bad * (self.first_bad_step == 0) * self._number
            for tensor in (norm, *gradients):
                tensor.masked_fill_(is_bad, 0)
        elif not math.isfinite(metrics["loss"].item() + norm.item()):
            raise NotFiniteError(f"Outer step {self._number} is not finite.")
        if own.clip_norm is not None:
            utils.clip_grads_with_norm_(parameters, own.clip_norm, norm)
        if own.clip_value is not None:
            utils.clip_grad_value_(parameters, own.clip_value)
        self.norm = self.norm if isinstance(self.norm, Tensor) else norm
        return metrics

    def rewind(self) -> None:
        """Return the optimizer, the schedule and the loss weights to before the first step."""
        self.first_bad_step = 0
        for part, state in self._starts:
            part.load_state_dict(copy.deepcopy(state))

    def after_validation(self, step: int, losses: Mapping[int, float]) -> None:
        """A plateau schedule counts the regular validations, and not one that ends a run."""
        is_regular = step and step % self._settings.validate_every == 0 and step in losses
        if is_regular and isinstance(self._settings.scheduler, ReduceLROnPlateau):
            self._settings.scheduler.step(losses[step])

    def rates(self) -> list[float]:
        """The outer rates, and the algorithm's ``scheduled`` numbers, such as the inner rate."""
        return [table[name] for table, name in self._places_of_rates()]

    def set_rates(self, rates: list[float]) -> None:
        for (table, name), rate in zip(self._places_of_rates(), rates, strict=False):
            table[name] = rate

    def state_dict(self) -> Stored:
        state = self._settings.optimizer.state_dict()
        return {"state": state, "first_settings": self._first_settings}

    def resume(self, stored: Stored, steps: int, validation: Mapping[int, float]) -> None:
        """Restore the optimizer, but let settings that the user has changed take effect.

        The schedule is replayed, not restored, so that it follows a new length or rate too.
        """
        optimizer, has_schedule = self._settings.optimizer, self._settings.scheduler is not None
        if self._number:  # this trainer has run before
            self.rewind()
        self._number = steps
        vars(optimizer)["_opt_called"] = True  # or torch warns that the scheduler steps first
        for step in range(1, steps + 1 if has_schedule else 0):
            self._advance_schedule()
            self.after_validation(step, validation)
        settings = self._optimizer_settings(), self._first_settings, stored["first_settings"]
        optimizer.load_state_dict(stored["state"])
        for group, now, first, first_then in zip(optimizer.param_groups, *settings, strict=True):
            is_scheduled = has_schedule or "initial_lr" in first_then
            group |= {n: now[n] for n in now if is_scheduled or first.get(n) != first_then.get(n)}

    def _optimizer_settings(self) -> list[Stored]:
        groups = self._settings.optimizer.param_groups
        return [{name: group[name] for name in group if name != "params"} for group in groups]

    def _places_of_rates(self) -> list[tuple[Stored, str]]:
        algorithm, groups = self._settings.algorithm, self._settings.optimizer.param_groups
        outer = [(group, "lr") for group in groups if isinstance(group.get("lr"), int | float)]
        return outer + [(vars(algorithm), name) for name in scheduled_numbers(algorithm)]

    def _advance_schedule(self) -> None:
        if not isinstance(scheduler := self._settings.scheduler, ReduceLROnPlateau | None):
            scheduler.step()


def _require_held(algorithm: Algorithm, held: set[Tensor]) -> None:
    """The optimizer may leave out part of the model, but not learnt rates and the like."""
    own = dict(algorithm.named_parameters())
    missing = [name for name, p in own.items() if p.requires_grad and p not in held]
    may_be_updated = overrides(algorithm, Algorithm, "take_outer_step")
    needed = [name for name in missing if not (may_be_updated or name.startswith("model."))]
    if needed or held.isdisjoint(own.values()):
        fault = f"The optimizer lacks {listing(needed or own)}, which would not be learnt."
        raise InputError(f"{fault} Build it from algorithm.parameters().")
