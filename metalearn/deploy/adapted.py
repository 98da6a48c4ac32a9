"""``Adapted``: everything that a predictor knows, as an immutable value, and its stored form."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError, listing
from metalearn.core.names import label_key
from metalearn.core.targets import Categories, Target, stored_target
from metalearn.core.trees import Weights
from metalearn.core.wording import worded
from metalearn.deploy.ridge_head import Examples
from metalearn.evaluation.intervals import Posterior, error_quantile
from metalearn.storage.specs import Stored
from metalearn.storage.upgrading import FORMAT
from metalearn.tasks import InputFormat

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Group:
    """What was learnt from the support rows of one of a table's tasks, or from a whole support set.

    Attributes:
        name: Its value in the task column: ``""`` if the support set had no such column, and
            ``None`` if that was not recorded.
        weights: Those of its weights that are not shared by all groups.
        is_adapted: Whether it was adapted as fully as in the run's test. If not, its intervals are
            those of the prior, which is the model before adaptation.
        posterior: For intervals, if the algorithm has a Bayesian head.
        history: With lags, a row of a time and a target for each of its support rows.
        scale: With lags, the series' centre and scale, of shape (1, 2).
    """

    name: str | None = ""
    weights: Weights = field(default_factory=dict)
    is_adapted: bool = True
    posterior: Posterior | None = None
    history: Tensor | None = None
    scale: Tensor | None = None


class Ridge(NamedTuple):
    """A ridge head on the input of the model's layer ``layer``.

    Attributes:
        state: The arguments of its ``RidgeHead``.
        answers: Whether it replaces the model's own head. Otherwise it only measures novelty.
        held_out_novelty: The novelty of support examples while they were held out.
        fits_tail: Whether ``novelty_threshold`` may fit a tail to those scores.
    """

    layer: str
    state: Weights
    answers: bool
    held_out_novelty: Tensor
    fits_tail: bool = True


class HeldOutErrors(NamedTuple):
    """A run's sorted errors after and before adaptation.

    Attributes:
        layer: The layer whose input a posterior takes.
        is_by_step: Whether their columns are the steps ahead of a table with lags, and not targets.
    """

    adapted: Tensor
    prior: Tensor
    layer: str | None = None
    is_by_step: bool = False

    def quantile(self, level: float, is_adapted: bool) -> Tensor:
        """For each target, one step ahead."""
        found = error_quantile(self.adapted if is_adapted else self.prior, level)
        return found[:1] if self.is_by_step else found

    def growth(self, level: float, is_adapted: bool, ahead: Tensor) -> Tensor:
        """The factor on that after so many predictions. It is NaN where it was not measured."""
        if not self.is_by_step:  # runs before format 3 took the errors for a random walk's
            return (1 + ahead.double()).sqrt()
        found = error_quantile(self.adapted if is_adapted else self.prior, level).clamp(min=1e-30)
        return F.pad(found / found[0], (0, 1), value=torch.nan)[ahead.clamp(max=len(found))]


@dataclass(frozen=True, eq=False)
class Adapted:
    """A predictor's content. All its tensors are on the CPU, and are never written to.

    Attributes:
        model: The description from which the model is built, if it has one.
        wrapper: That of the module which the algorithm put around the model, if any.
        weights: All the parameters and buffers. With one group they are that group's, and with
            several they are the prior's.
    """

    inputs: InputFormat
    target: Target
    model: Stored | None
    wrapper: Stored | None = None
    weights: Weights = field(default_factory=dict)
    groups: tuple[Group, ...] = (Group(),)
    ridge: Ridge | None = None
    examples: Examples | None = None
    errors: HeldOutErrors | None = None

    @property
    def categories(self) -> Categories:
        """The target, where it is known to have classes or labels."""
        return cast(Categories, self.target)

    def group_named(self, name: str) -> Group | None:
        return self._by_name.get(name) or self._by_name.get(label_key(name))

    def groups_for(self, names: Sequence[str]) -> list[Group]:
        """The group that answers for each value of a table's task column, or ``""`` for none."""
        named = [name for name in names if name]
        if len(self.groups) == 1:
            own = self.groups[0].name
            others = [name for name in named if label_key(name) != label_key(own or named[0])]
            if others and own is not None:
                raise InputError(
                    f"This predictor was adapted to one group{f', {own!r}' * bool(own)}, but there "
                    f"are rows of {listing(others if own else named)}. Adapt to a table with rows "
                    "of each group, or remove the task column to answer all rows as that one."
                )
            return [self.groups[0]] * len(names)
        if not named:
            raise InputError(
                f"This predictor serves {len(self.groups)} groups, so it needs a table with the "
                f"task column. Or choose one with {worded(python='for_task', command='--task')}."
            )
        if new := [name for name in names if self.group_named(name) is None]:
            log.warning("Warning: %s had no support rows, so they get the prior.", listing(new))
        return [self.group_named(name) or Group(name, is_adapted=False) for name in names]

    def stacked_weights(self) -> Weights:
        """The weights in which the groups differ, with a row for each group."""
        names = self.groups[0].weights
        return {name: torch.stack([group.weights[name] for group in self.groups]) for name in names}

    def to_file(self) -> dict[str, object]:
        """Tensors and plain values, in the layout that the manual describes."""
        groups = self.groups
        return {
            "format": FORMAT,
            "kind": "predictor",
            "model": self.model,
            "wrapper": self.wrapper,
            "inputs": self.inputs.describe(),
            **self.target.to_file(),
            "weights": self.weights,
            "ridge_head": self.ridge and self.ridge._asdict(),
            "support": self.examples and self.examples._asdict(),
            "intervals": self.errors and self.errors._asdict(),
            "posteriors": [group.posterior and group.posterior._asdict() for group in groups],
            "tasks": {
                "names": [group.name for group in groups],
                "weights": self.stacked_weights(),
                "unadapted": [group.name for group in groups if not group.is_adapted],
                "history": [group.history for group in groups],
                "scales": [group.scale for group in groups],
            },
        }

    @classmethod
    def from_file(cls, file: Stored, inputs: InputFormat) -> Self:
        """The reverse of ``to_file``."""
        tasks, groups = file["tasks"], []
        for row, name in enumerate(tasks["names"]):
            weights = {key: stacked[row] for key, stacked in tasks["weights"].items()}
            own = file["posteriors"][row]
            series = tasks["history"][row], tasks["scales"][row]
            is_adapted = name not in tasks["unadapted"]
            groups.append(Group(name, weights, is_adapted, own and Posterior(**own), *series))
        return cls(
            inputs=inputs,
            target=stored_target(file),
            model=file["model"],
            wrapper=file["wrapper"],
            weights=file["weights"],
            groups=tuple(groups),
            ridge=file["ridge_head"] and Ridge(**file["ridge_head"]),
            examples=file["support"] and Examples(**file["support"]),
            errors=file["intervals"] and HeldOutErrors(**file["intervals"]),
        )

    @cached_property
    def _by_name(self) -> dict[str, Group]:
        exact = {group.name: group for group in self.groups if group.name is not None}
        return {label_key(name): group for name, group in exact.items()} | exact
