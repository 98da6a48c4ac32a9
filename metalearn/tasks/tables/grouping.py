"""Grouping a table's rows into tasks and splits, and ordering a task's rows for its lags."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from metalearn.core.errors import InputError, listing, require_count
from metalearn.core.names import label_key, name_key, warn_of_look_alikes
from metalearn.tasks.splits import SPLIT_WORDS, Findings
from metalearn.tasks.tables.cells import Cells

log = logging.getLogger(__name__)


def given_splits(cells: Cells, column: str, rows: dict[str, np.ndarray]) -> dict[str, str]:
    texts, given = np.array(cells.texts(column), object), {}
    for task, members in rows.items():
        words = {name_key(text) for text in set(texts[members])}
        if odd := words - SPLIT_WORDS.keys():
            row = next(row for row in members if name_key(texts[row]) in odd)
            raise InputError(f"{cells.where(column, row)} is not train, val or test. Write one.")
        if len(splits := sorted({SPLIT_WORDS[word] for word in words})) > 1:
            raise InputError(
                f"The task {task!r} has rows in {listing(splits)}, but whole tasks are held out. "
                f"Give each task one value of {column!r}, or leave split_column out."
            )
        given[task] = splits[0]
    return given


def rows_by_task(
    cells: Cells, column: str, has_target: np.ndarray, times: np.ndarray | None, findings: Findings
) -> dict[str, np.ndarray]:
    tasks = cells.texts(column)
    is_whole = (
        has_target & (np.array(tasks, object) != "") & (True if times is None else ~np.isnan(times))
    )
    why = "rows without a task, a target or an order"
    findings.leave_out(why, *(f"line {line}" for line in cells.lines[~is_whole]))
    # Two spellings of one task must not land on both sides of the split.
    spellings = sorted(set(tasks), reverse=True)
    usual = {name_key(name): name for name in spellings}
    spelt = {name: usual[name_key(name)] for name in spellings}
    if merged := [name for name in spellings if spelt[name] != name]:
        findings.lines.append(
            f"Joined to a task of the same name in another case: {listing(merged)}."
        )
    warn_of_look_alikes(sorted(usual.values()), "tasks")
    if rounded := [
        name for name in spellings if re.fullmatch(r"[0-9][.,][0-9]+[eE]\+[1-9][0-9]", name)
    ]:
        log.warning(
            "Warning: %s in %r look like long ids that were rounded, so different tasks may have "
            "merged. Export that column as text.",
            listing(rounded, 3),
            column,
        )
    rows = defaultdict(list)
    for row in np.flatnonzero(is_whole) if times is None else np.argsort(times, kind="stable"):
        if is_whole[row]:
            rows[spelt[tasks[row]]].append(row)
    # A task of one row is often a row of totals, which must not affect the split or the scaling.
    findings.leave_out("tasks of one row", *(name for name in rows if len(rows[name]) == 1))
    if all(len(members) == 1 for members in rows.values()):
        raise InputError(
            f"No value of {column!r} has two usable rows. Name the column that groups rows into "
            f"tasks.{findings.and_omissions()}"
        )
    return {name: np.array(rows[name]) for name in sorted(rows) if len(rows[name]) > 1}


def rows_by_name(names: list[str], key: Callable[[str], str] = label_key) -> dict[str, np.ndarray]:
    """The rows of each task, under its first spelling. Names with one ``key`` are one task."""
    keys = {name: key(name) for name in set(names)}
    rows, spelt = defaultdict(list), dict[str, str]()
    for row, name in enumerate(names):
        rows[spelt.setdefault(keys[name], name)].append(row)
    return {name: np.array(members) for name, members in rows.items()}


def lag_list(lags: Any) -> list[int]:
    """A number n means 1 to n."""
    for lag in lags if isinstance(lags, list | tuple) else [lags or 1]:
        require_count("lags", lag)
    return sorted(set(lags)) if isinstance(lags, list | tuple) else list(range(1, (lags or 0) + 1))


def lagged(series: np.ndarray, lags: Sequence[int]) -> np.ndarray:
    """For each place, the values so many places earlier. A gap takes the last value before it."""
    known = np.maximum.accumulate(np.where(np.isnan(series), -1, np.arange(len(series))))
    filled = np.where(known < 0, np.nan, series[known])
    places = np.arange(len(series))[:, None] - np.array(lags)
    return np.where(places < 0, np.nan, filled[places.clip(0)])


def in_order(cells: Cells, column: str, rows: np.ndarray, times: np.ndarray) -> np.ndarray:
    """One task's rows by time. Lags need one row at each time."""
    if (is_missing := np.isnan(times[rows])).any():
        raise InputError(f"{cells.where(column, rows[is_missing][0])} is empty. Lags need a time.")
    rows = rows[times[rows].argsort(kind="stable")]
    if (is_repeat := np.diff(times[rows]) == 0).any():
        raise InputError(
            f"{cells.where(column, rows[1:][is_repeat][0])} occurs twice in one task. Lags need "
            "one row at each time, so combine those rows, or make each series a task."
        )
    return rows
