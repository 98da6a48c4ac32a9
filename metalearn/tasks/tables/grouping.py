"""Grouping a table's rows into tasks and splits, and ordering a task's rows for its lags."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np

from metalearn.core.errors import InputError, listing, require_count
from metalearn.core.names import label_key, name_key, warn_of_look_alikes
from metalearn.core.wording import setting
from metalearn.tasks.splits import SPLIT_WORDS, Findings, one_for_each
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.columns import names_in

_MOST_LAGGED_CELLS, _LEAST_DIFFERENT_ROWS = 2**28, 5


def given_splits(cells: Cells, column: str, rows: dict[str, np.ndarray]) -> dict[str, str]:
    texts = cells.texts(column)
    split_of = {text: SPLIT_WORDS.get(name_key(text), "") for text in set(texts)}
    for row in chain(*rows.values()):
        if not split_of[texts[row]]:
            raise InputError(f"{cells.where(column, row)} is not train, val or test. Write one.")
    pairs = ((task, split_of[texts[row]]) for task, own in rows.items() for row in own)
    return one_for_each(pairs, "split", f"Give whole tasks one value of {column!r}")


def rows_by_task(
    cells: Cells, column: str, is_whole: np.ndarray, times: np.ndarray | None, findings: Findings
) -> dict[str, np.ndarray]:
    """Each task's rows that have a target and a time, in the order of time."""
    tasks = np.array(names_in(cells, column), object)
    is_whole = is_whole & (tasks != "") & (True if times is None else ~np.isnan(times))
    why = "rows without a task, a target or an order"
    findings.leave_out(why, *(f"line {line}" for line in cells.lines[~is_whole]))
    rows, joined = {}, list[str]()
    # Two spellings of one task must not land on both sides of the split.
    for own in rows_by_name(tasks.tolist(), name_key).values():
        name, *others = sorted(set(tasks[own]))
        joined += others
        if len(own := own[is_whole[own]]):
            rows[name] = own if times is None else own[times[own].argsort(kind="stable")]
    if joined:
        findings.lines.append(f"Joined to a task whose name differs in case: {listing(joined)}.")
    warn_of_look_alikes(sorted(rows), "tasks")
    # A task of one row is often a row of totals, which must not affect the split or the scaling.
    findings.leave_out("tasks of one row", *(name for name in rows if len(rows[name]) == 1))
    if all(len(members) == 1 for members in rows.values()):
        raise InputError(
            f"No value of {column!r} has two usable rows. Name the column that groups rows into "
            f"tasks.{findings.and_omissions()}"
        )
    return {name: rows[name] for name in sorted(rows) if len(rows[name]) > 1}


def without_copies(
    rows: dict[str, np.ndarray], hashes: np.ndarray, given: dict[str, str], findings: Findings
) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return each task's rows once, and the first task that has the same rows.

    Equal rows are ordinary in a table, so only a task whose rows are all repeated loses any.
    """
    kept, first, originals = {}, dict[bytes, str](), {}
    why = f"repeats of a whole task's rows (to keep them, set {setting('data.keep_copies', True)})"
    for name, own in rows.items():
        counts = np.unique(hashes[own], return_counts=True)[1]
        times = math.gcd(*counts) if len(counts) >= _LEAST_DIFFERENT_ROWS else 1
        findings.leave_out(why, *[name] * (times > 1))
        places = hashes[own].argsort(kind="stable")[::times]
        original = first.setdefault(hashes[own[places]].tobytes(), name)
        if given.get(name) == given.get(original):
            kept[name], originals[name] = own[np.sort(places)], original
        else:
            findings.leave_out("copies of a task in another split", f"{name} = {original}")
    return kept, originals


def rows_by_name(names: list[str], key: Callable[[str], str] = label_key) -> dict[str, np.ndarray]:
    """The rows of each task, under its first spelling. Names with one ``key`` are one task."""
    keys = {name: key(name) for name in set(names)}
    rows, spelt = defaultdict(list), dict[str, str]()
    for row, name in enumerate(names):
        rows[spelt.setdefault(keys[name], name)].append(row)
    return {name: np.array(members) for name, members in rows.items()}


def lagged_targets(
    cells: Cells, task: str, order: str, times: np.ndarray, y: np.ndarray, lags: int | Sequence[int]
) -> tuple[list[int], np.ndarray]:
    """The lags, where a number n means 1 to n, and each row's earlier targets.

    A row without a target keeps its place in its series.
    """
    listed = list(lags) if isinstance(lags, Sequence) else [lags]
    for lag in listed:
        require_count("lags", lag)
    series = [own for name, own in rows_by_name(cells.texts(task), name_key).items() if name]
    if (back := max(listed)) + 2 > (longest := max(map(len, series), default=0)):
        fault = f"go {back} rows back, but the longest task has {longest}. Use shorter lags"
        raise InputError(f"lags {fault}.", argument="lags")
    listed = list(range(1, lags + 1)) if isinstance(lags, int) else sorted(set(listed))
    if len(y) * len(listed) > _MOST_LAGGED_CELLS:
        raise InputError(f"lags times rows is above {_MOST_LAGGED_CELLS:,}.", argument="lags")
    values = np.full((len(y), len(listed)), np.nan)
    for rows in series:
        rows = in_order(cells, order, rows[~np.isnan(times[rows])], times)
        values[rows] = lagged(y[rows], listed)
    return listed, values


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
