"""``AdaptedModel``: how a predictor answers, unless it comes from a run on series."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.targets.base import Answers
from metalearn.core.trees import Batch, Tree, concatenated, map_tensors, rows_of
from metalearn.core.wording import setting
from metalearn.deploy.adapted import Adapted, Group
from metalearn.deploy.corrections import Correction
from metalearn.deploy.exporting import ByTask
from metalearn.deploy.lags import continued, hiding_targets, warn_of_gaps
from metalearn.deploy.network import Network, model_holding
from metalearn.deploy.support import Options, read_labelled, require_equal_counts
from metalearn.evaluation.forecasts import forecast_scores
from metalearn.evaluation.intervals import FEWEST_ERRORS, LEVEL, MOST_TARGETS
from metalearn.nn import materialize
from metalearn.tasks.tables.format import Rows, TableFormat


class AdaptedModel:
    """What was learnt from a support set, and a model that holds those weights.

    ``AdaptedSeries`` has the same methods. None of them changes the object.
    """

    def __init__(self, adapted: Adapted, model: torch.nn.Module) -> None:
        self.adapted, self.model, self.network = adapted, model, Network(adapted, model)
        self.inputs, self.target, self.to_file = adapted.inputs, adapted.target, adapted.to_file
        self.tasks = [g.name or "" for g in adapted.groups] if len(adapted.groups) > 1 else None

    def predict(
        self, inputs: object, options: Options, level: float | None, threshold: float | None
    ) -> Answers:
        form, errors = self.inputs, self.adapted.errors
        if level is not None and not self.target.is_continuous:
            raise InputError("Intervals are for values, but this predictor gives classes.")
        if level is not None and not errors:
            raise InputError(
                "This predictor has no held-out errors to make intervals from. A regression run "
                f"keeps them when it finishes, for up to {MOST_TARGETS:,} targets. Resume an older "
                f"run with {setting('resume', True)}, and adapt again."
            )
        if not isinstance(form, TableFormat) or form.as_tensor(inputs) is not None:
            return self._answers(form.read_batches(inputs, **options), level, threshold)
        rows = form.read_rows(inputs, options, is_labelled=False)
        if not form.lags:
            return self._answers(rows, level, threshold)
        groups = self.adapted.groups_for(list(rows.groups))
        found, ahead = self._continued(form, rows, groups, level)
        if errors and found.upper is not None and found.upper.isnan().any():
            raise InputError(
                f"Line {rows.lines[ahead.argmax()]} is {ahead.max() + 1} steps ahead, but the run "
                f"could measure its errors only {errors.adapted.shape[1]} steps ahead. Ask for "
                "fewer steps or no interval, or train with experiment=forecast."
            )
        return found

    def score(
        self, labelled: object, options: Options, threshold: float | None
    ) -> dict[str, object]:
        (read, y), errors = read_labelled(self.adapted, labelled, options), self.adapted.errors
        level = LEVEL if errors and len(errors.adapted) >= FEWEST_ERRORS else None
        if isinstance(read, Rows) and isinstance(self.inputs, TableFormat) and self.inputs.lags:
            groups = self.adapted.groups_for(list(read.groups))
            shown = hiding_targets(self.inputs, read, groups)
            is_scored = torch.from_numpy(np.isnan(shown.y) & ~np.isnan(read.y))[:, 0]
            truth = torch.from_numpy(read.y)[is_scored]
            found, ahead = rows_of(self._continued(self.inputs, shown, groups, level), is_scored)
            return forecast_scores(truth, found, ahead[:, None].numpy())
        found = self._answers(read, level, threshold)
        require_equal_counts("The labelled set", len(found.outputs), len(y))
        if isinstance(read, Rows):
            is_given = self.target.are_given(read.y)
            found, y = rows_of(found, torch.from_numpy(is_given)), read.y[is_given]
        return self.target.score_answers(found, y)

    def with_examples(self, support: object, options: Options) -> Self:
        return type(self)(Correction(self.network).adding(support, options), self.model)

    def without(self, inputs: object, classes: Iterable[object], options: Options) -> Self:
        return type(self)(Correction(self.network).removing(inputs, classes, options), self.model)

    def only(self, name: str) -> Self | None:
        if (group := self.adapted.group_named(name)) is None:
            return None
        # The weights are copied, since a saved view would hold all the groups' data.
        weights = self.adapted.weights | map_tensors(Tensor.clone, group.weights)
        part = replace(self.adapted, weights=weights, groups=(replace(group, weights={}),))
        return type(self)(part, model_holding(weights, self.model))

    def copied_to(self, device: torch.device) -> Self:
        return type(self)(self.adapted, model_holding(self.adapted.weights, self.model).to(device))

    def exported(self) -> torch.nn.Module:
        model = materialize(self.model, self.adapted.weights).cpu()
        network, stacked = Network(self.adapted, model), self.adapted.stacked_weights()
        return ByTask(network, model, stacked) if stacked else network

    def _answers(
        self, read: Rows | Iterable[Batch], level: float | None, threshold: float | None
    ) -> Answers:
        answer = partial(self.network.answer, level=level, threshold=threshold)
        if not isinstance(read, Rows):
            (group,) = self.adapted.groups_for([""])
            return _finite(concatenated([answer(raw, group) for raw in read]), None)
        groups = self.adapted.groups_for(list(read.groups))
        return _finite(_by_group(read, groups, lambda own, g: answer(read.raw[own], g)), read)

    def _continued(
        self, form: TableFormat, rows: Rows, groups: list[Group], level: float | None
    ) -> tuple[Answers, Tensor]:
        if not form.frequency:
            warn_of_gaps(rows, groups)
        found, ahead = _by_group(rows, groups, partial(continued, self.network, rows, level=level))
        return _finite(found, rows), ahead


def _by_group(rows: Rows, groups: list[Group], answer: Callable[[np.ndarray, Group], Tree]) -> Tree:
    """Answer each group's rows, and put the results in the table's order."""
    members = list(rows.groups.values())
    order = torch.from_numpy(np.concatenate(members).argsort())
    return rows_of(concatenated(list(map(answer, members, groups))), order)


def _finite(found: Answers, rows: Rows | None) -> Answers:
    if len(places := (~found.outputs.isfinite()).nonzero()[:, 0]):
        which = f"input {places[0] + 1}" if rows is None else f"line {rows.lines[places[0]]}"
        raise InputError(f"The answer for {which} is not finite. Look for an extreme value in it.")
    return found
