"""A table with lags: continuing each series from its support rows."""

import logging
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing
from metalearn.core.targets.base import Answers
from metalearn.core.trees import concatenated, rows_of
from metalearn.deploy.adapted import Group
from metalearn.deploy.network import Network
from metalearn.tasks.tables.format import Rows, TableFormat

log = logging.getLogger(__name__)

_MOST_MISSED_STEPS = 10_000


def hiding_targets(form: TableFormat, rows: Rows, groups: list[Group]) -> Rows:
    """For a score: without targets, except the first ones of a series that has no earlier rows."""
    shown = np.full_like(rows.y, np.nan)
    for members, group in zip(rows.groups.values(), groups, strict=True):
        if not (_history(group)[:, 0] < rows.times[members[0]]).any():
            shown[members[: max(form.lags)]] = rows.y[members[: max(form.lags)]]
    if not (np.isnan(shown) & ~np.isnan(rows.y)).any():
        raise InputError(
            f"The first {max(form.lags)} rows of a new series only start it. Add more."
        )
    return replace(rows, y=shown)


def warn_of_gaps(rows: Rows, groups: list[Group]) -> None:
    """Where times are irregular, lags count rows, so missing rows would go unnoticed."""
    late = []
    for (name, members), group in zip(rows.groups.items(), groups, strict=True):
        times = _history(group)[:, 0]
        if len(times) > 1 and rows.times[members[0]] - times[-1] > 1.5 * np.diff(times).max():
            late.append(name)
    if late:
        log.warning(
            "Warning: the rows of %s start well after the support set ends. The lags count rows, "
            "so they are taken to be the next ones. Add any rows in between.",
            listing(late),
        )


def continued(
    network: Network, rows: Rows, members: np.ndarray, group: Group, level: float | None
) -> tuple[Answers, Tensor]:
    """The answers for one series' rows, and for each the number of predictions right before it.

    A row's lags are earlier targets where those are known, and otherwise earlier predictions.
    """
    form, errors = network.adapted.inputs, network.adapted.errors
    assert isinstance(form, TableFormat)
    series, asked = _on_grid(form, rows, members, _history(group))
    if group.scale is None and form.unit is not None:  # a series that was not adapted to
        first_values = torch.from_numpy(series[: asked[0] + max(form.lags)])
        group = replace(group, scale=form.scale_of(first_values[None]))
    known, places = np.flatnonzero(~np.isnan(series)), asked
    if form.frequency:  # the steps that lead up to a row are predicted too, with its features
        every = np.arange(known[0] + 1, asked[-1])
        next_known = np.r_[known, np.inf][known.searchsorted(every)]
        places = np.union1d(asked, every[next_known >= asked[asked.searchsorted(every)]])
    raw, usable = rows.raw[members[asked.searchsorted(places)]], np.union1d(known, places)
    # A missing lag takes the last value before it, or before the series' start its first value.
    sources = usable[(usable.searchsorted(places[:, None] - form.lags, "right") - 1).clip(0)]
    parts, ahead = [], torch.zeros(len(places), dtype=torch.long)
    # A part ends at a row whose target is unknown, since later rows need its prediction.
    for part in np.split(np.arange(len(places)), np.flatnonzero(np.isnan(series[places[:-1]])) + 1):
        lags = series[sources[part]]
        if form.legacy:
            lags[places[part] == usable[0]] = np.nan
        parts.append(network.answer(form.with_lags(raw[part], lags), group, level=level))
        if np.isnan(series[places[last := part[-1]]]):
            series[places[last]] = parts[-1].outputs[-1, 0].item()
        ahead[last + 1 : last + 2] = ahead[last] + 1
    found = concatenated(parts)
    if errors and level is not None and found.upper is not None:
        first = torch.arange(len(ahead)) - (0 if form.legacy else ahead)  # of each row's forecast
        growth = errors.growth(level, group.is_adapted, ahead)
        margin = (found.upper - found.outputs)[first] * growth[:, None]
        found = Answers(found.outputs, found.outputs - margin, found.outputs + margin)
    return rows_of((found, ahead), torch.from_numpy(places.searchsorted(asked)))


def _history(group: Group) -> np.ndarray:
    return np.empty((0, 2)) if group.history is None else group.history.numpy()


def _on_grid(
    form: TableFormat, rows: Rows, members: np.ndarray, history: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The known targets at each step, with NaN for the others, and the steps of the rows."""
    times, line = np.union1d(history[:, 0], rows.times[members]), rows.lines[members[0]]
    steps = form.steps_of(times)
    if form.frequency and form.frequency.misplaced(times, 0 * steps).any():
        fault = f"does not follow the support rows by whole steps of {form.frequency}"
        raise InputError(f"The time in line {line} {fault}. Write it as theirs were written.")
    if (steps := steps - steps[0])[-1] - len(steps) > _MOST_MISSED_STEPS:
        fault = f"lacks more than {_MOST_MISSED_STEPS:,} steps. Look for a mistyped time"
        raise InputError(f"The series of line {line} {fault}.")
    series, asked = np.full(steps[-1] + 1, np.nan), steps[times.searchsorted(rows.times[members])]
    series[steps[times.searchsorted(history[:, 0])]] = history[:, 1]
    series[asked] = np.where(np.isnan(rows.y[members, 0]), series[asked], rows.y[members, 0])
    if np.isnan(series[: asked[0] + 1]).all():
        fault = f"Line {line} has no earlier target to start from"
        if not form.legacy:
            raise InputError(f"{fault}. Add earlier rows of its group, with their targets.")
        log.warning("Warning: %s.", fault)
    return series, asked
