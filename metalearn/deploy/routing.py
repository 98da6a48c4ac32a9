"""Answering each row of a table with its own task's weights, and continuing its series."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing
from metalearn.core.names import label_key
from metalearn.core.trees import concatenated, rows_of
from metalearn.tasks.tables.format import Rows, TableFormat
from metalearn.tasks.tables.grouping import lagged

log = logging.getLogger(__name__)

#: From raw inputs and a task's number, or ``None`` for the prior, to tensors with a row for each.
Answer = Callable[[Tensor, int | None], dict[str, Tensor]]


def routed_answers(
    answer: Answer, inputs: TableFormat, rows: Rows, known: Mapping[str, Any]
) -> dict[str, Tensor]:
    """``known`` is the predictor's entry ``tasks``."""
    numbers, parts = _task_numbers(inputs, rows, known["names"]), []
    serves_one, gaps = len(known["names"]) == 1, []
    for (name, members), number in zip(rows.groups.items(), numbers, strict=True):
        weights = 0 if serves_one else number
        if not inputs.lags:
            parts.append(answer(rows.raw[members], weights))
            continue
        history = np.empty((0, 2)) if number is None else known["history"][number].numpy()
        if len(history) > 1 and (steps := rows.times[members[0]] - history[-1, 0]) > 0:
            gaps += [name] * bool(steps > 1.5 * np.diff(history[:, 0]).max())
        parts.append(_continued(answer, weights, inputs, rows, members, history))
    if gaps:
        log.warning(
            "Warning: the rows of %s start well after the support set ends, but are taken to "
            "follow it directly. Add the rows in between.",
            listing(gaps),
        )
    order = np.concatenate(list(rows.groups.values())).argsort()
    return rows_of(concatenated(parts), torch.from_numpy(order))


def task_number(names: list[str], name: str) -> int | None:
    keys = list(map(label_key, names))
    return keys.index(label_key(name)) if label_key(name) in keys else None


def _task_numbers(inputs: TableFormat, rows: Rows, names: list[str]) -> list[int | None]:
    by_key = {label_key(name): number for number, name in enumerate(names)}
    if list(rows.groups) == [""] and len(names) > 1:
        raise InputError(
            f"This predictor serves {len(names)} tasks, so its inputs need the column "
            f"{inputs.task_column!r}."
        )
    if list(rows.groups) == [""] or (names == [""] and len(rows.groups) == 1):
        return [0]
    if len(names) == 1:
        by_key[""] = 0
    numbers = [by_key.get(label_key(name)) for name in rows.groups]
    others = listing(n for n, number in zip(rows.groups, numbers, strict=True) if number is None)
    if others and len(names) > 1:
        log.warning("Warning: %s had no support rows, so they get the prior.", others)
    elif others and names != [""]:
        log.warning(
            "Warning: this predictor was adapted to the task %r, but also answers for %s as if "
            "they were that. Adapt to a table with all their rows.",
            *(names[0], others),
        )
    return numbers


def _continued(
    answer: Answer,
    task: int | None,
    inputs: TableFormat,
    rows: Rows,
    members: np.ndarray,
    history: np.ndarray,
) -> dict[str, Tensor]:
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
        found = answer(inputs.with_lags(rows.raw[members[start:end]], lags), task)
        if "margin" in found:  # errors add up as in a random walk
            found["margin"][0] *= (1 + ahead) ** 0.5
        if np.isnan(series[own[-1]]):
            series[own[-1]] = found["outputs"][-1, 0].item()
        parts.append(found)
        start, ahead = end, ahead + 1 if len(own) == 1 else 1
    return concatenated(parts)


def _carried_back(lags: np.ndarray) -> np.ndarray:
    """A lag from before the start of a series takes its first value."""
    for column in range(1, lags.shape[1]):
        lags[:, column] = np.where(np.isnan(lags[:, column]), lags[:, column - 1], lags[:, column])
    return lags
