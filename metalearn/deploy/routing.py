"""Answering each row of a table with its own group's weights, and continuing its series."""

import logging
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import listing
from metalearn.core.targets.base import Answers
from metalearn.core.trees import concatenated, rows_of
from metalearn.deploy.adapted import Adapted
from metalearn.tasks.tables.format import Rows, TableFormat
from metalearn.tasks.tables.grouping import lagged

log = logging.getLogger(__name__)


def routed_answers(answer: Callable[..., Answers], adapted: Adapted, rows: Rows) -> Answers:
    """``answer(raw, group)`` answers for some rows of one group."""
    inputs, parts, gaps = adapted.inputs, [], []
    groups = adapted.groups_for(list(rows.groups))
    for (name, members), group in zip(rows.groups.items(), groups, strict=True):
        if not (isinstance(inputs, TableFormat) and inputs.lags):
            parts.append(answer(rows.raw[members], group))
            continue
        history = np.empty((0, 2)) if group.history is None else group.history.numpy()
        if len(history) > 1 and (steps := rows.times[members[0]] - history[-1, 0]) > 0:
            gaps += [name] * bool(steps > 1.5 * np.diff(history[:, 0]).max())
        parts.append(_continued(partial(answer, group=group), inputs, rows, members, history))
    if gaps:
        log.warning(
            "Warning: the rows of %s start well after the support set ends, but are taken to "
            "follow it directly. Add the rows in between.",
            listing(gaps),
        )
    order = np.concatenate(list(rows.groups.values())).argsort()
    return rows_of(concatenated(parts), torch.from_numpy(order))


def _continued(
    answer: Callable[[Tensor], Answers],
    inputs: TableFormat,
    rows: Rows,
    members: np.ndarray,
    history: np.ndarray,
) -> Answers:
    """Each row's lags are earlier targets where those are known, and else earlier predictions."""
    times = np.union1d(history[:, 0], rows.times[members])
    series, places = np.full(len(times), np.nan), times.searchsorted(rows.times[members])
    series[times.searchsorted(history[:, 0])] = history[:, 1]
    series[places] = np.where(np.isnan(rows.y[members, 0]), series[places], rows.y[members, 0])
    if np.isnan(series[: places[0]]).all():
        log.warning("Warning: line %d has no earlier target to start from.", rows.lines[members[0]])
    parts, start, ahead = [], 0, 0
    longest = max(inputs.lags)
    # A part ends at a row whose target is unknown, since later rows need its prediction.
    for end in sorted({*(np.flatnonzero(np.isnan(series[places])) + 1), len(places)}):
        own, first = places[start:end], max(places[start] - 2 * longest, 0)
        values = _carried_back(lagged(series[first : own[-1] + 1], range(1, longest + 1)))
        lags = values[own - first][:, np.array(inputs.lags) - 1]
        found = answer(inputs.with_lags(rows.raw[members[start:end]], lags))
        if found.margin is not None:  # errors add up as in a random walk
            found.margin[0] *= (1 + ahead) ** 0.5
        if np.isnan(series[own[-1]]):
            series[own[-1]] = found.outputs[-1, 0].item()
        parts.append(found)
        start, ahead = end, ahead + 1 if len(own) == 1 else 1
    return concatenated(parts)


def _carried_back(lags: np.ndarray) -> np.ndarray:
    """A lag from before the start of a series takes its first value."""
    for column in range(1, lags.shape[1]):
        lags[:, column] = np.where(np.isnan(lags[:, column]), lags[:, column - 1], lags[:, column])
    return lags
