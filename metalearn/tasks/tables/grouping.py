"""Grouping a table's rows by name, and the groups into splits."""

import math
from collections.abc import Callable
from itertools import chain
from typing import TypeAlias

import numpy as np

from metalearn.core.errors import InputError, listing
from metalearn.core.names import label_key, loose_key, name_key, warn_of_look_alikes
from metalearn.core.wording import setting
from metalearn.tasks.splits import SPLIT_WORDS, one_for_each
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.columns import names_in
from metalearn.tasks.tables.roles import Roles

Groups: TypeAlias = dict[str, np.ndarray]

_LEAST_DIFFERENT_ROWS = 5


def given_splits(cells: Cells, column: str, rows: Groups) -> dict[str, str]:
    texts = cells.texts(column)
    split_of = {text: SPLIT_WORDS.get(name_key(text), "") for text in set(texts)}
    for row in chain(*rows.values()):
        if not split_of[texts[row]]:
            raise InputError(f"{cells.where(column, row)} is not train, val or test. Write one.")
    pairs = ((name, split_of[texts[row]]) for name, own in rows.items() for row in own)
    return one_for_each(pairs, "split", f"Give whole groups one value of {column!r}")


def rows_by_group(cells: Cells, column: str, is_whole: np.ndarray, times: np.ndarray) -> Groups:
    """Each group's rows that are whole and have a time, in the order of time."""
    names, findings = np.array(names_in(cells, column), object), cells.findings
    is_whole = is_whole & (names != "") & ~np.isnan(times)
    why = "rows without a group, a target or an order"
    findings.leave_out(why, *(f"line {line}" for line in cells.lines[~is_whole]))
    rows, joined = {}, list[str]()
    # Two spellings of one group must not land on both sides of the split.
    for own in rows_by_name(names.tolist(), name_key).values():
        name, *others = sorted(set(names[own]))
        joined += others
        if len(own := own[is_whole[own]]):
            rows[name] = own[times[own].argsort(kind="stable")]
    if joined:
        findings.lines.append(f"Joined to a group whose name differs in case: {listing(joined)}.")
    warn_of_look_alikes(sorted(rows), "groups")
    # A group of one row is often a row of totals, which must not affect the split or the scaling.
    findings.leave_out("groups of one row", *(name for name in rows if len(rows[name]) == 1))
    if all(len(members) == 1 for members in rows.values()):
        fix = "Name the column that says which group a row belongs to"
        raise InputError(f"No {column!r} has two usable rows. {fix}.{findings.and_omissions()}")
    return {name: rows[name] for name in sorted(rows) if len(rows[name]) > 1}


def without_copies(
    roles: Roles, y: np.ndarray, rows: Groups, given: dict[str, str]
) -> tuple[Groups, dict[str, str]]:
    """Return each group's rows once, and a key that is equal for copies and look-alike names.

    Equal rows are ordinary in a table, so only a group whose rows are all repeated loses any.
    """
    import pandas as pd  # slow to import

    columns = {n: roles.cells.comparable(n) for n in (roles.order, *roles.features) if n}
    frame = pd.DataFrame({"": list(map(str, y))} | columns)
    hashes = pd.util.hash_pandas_object(frame, index=False).to_numpy()
    kept, first, kin, findings = {}, dict[bytes, str](), {}, roles.cells.findings
    why = f"repeats of a whole group (to keep them, set {setting('data.keep_copies', True)})"
    for name, own in rows.items():
        counts = np.unique(hashes[own], return_counts=True)[1]
        times = math.gcd(*counts) if len(counts) >= _LEAST_DIFFERENT_ROWS else 1
        findings.leave_out(why, *[name] * (times > 1))
        places = hashes[own].argsort(kind="stable")[::times]
        original = first.setdefault(hashes[own[places]].tobytes(), name)
        if given.get(name) == given.get(original):
            kept[name], kin[name] = own[np.sort(places)], loose_key(original)
        else:
            findings.leave_out("copies of a group in another split", f"{name} = {original}")
    return kept, kin


def rows_by_name(names: list[str], key: Callable[[str], str] = label_key) -> Groups:
    """The rows of each group, under its first spelling. Names with one ``key`` are one group."""
    keys = dict[str, int]()
    number_of = {name: keys.setdefault(key(name), len(keys)) for name in dict.fromkeys(names)}
    numbers = np.array([number_of[name] for name in names])
    groups = np.split(numbers.argsort(kind="stable"), np.bincount(numbers).cumsum()[:-1])
    return {names[rows[0]]: rows for rows in groups}
