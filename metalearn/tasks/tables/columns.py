"""Deciding what each column of a table is, from the training rows."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from metalearn.core.errors import InputError, require_choice
from metalearn.tasks.findings import Findings
from metalearn.tasks.names import name_key
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.coding import Column

_MOST_CATEGORIES = 100
_MOST_NUMBERED_CLASSES = 10


def has_classes(cells: Cells, target: str, kind: str | None) -> bool:
    if kind is not None:
        require_choice("kind", kind, ("regression", "classification"))
        return kind == "classification"
    texts = cells.present(target)
    is_few = len(texts) <= _MOST_NUMBERED_CLASSES
    has_words = is_few and any(re.search("[a-df-z]", text) for text in texts)
    if cells.kind(target) != "number" or cells.has_codes(target) or has_words:
        return True
    values = np.unique(cells.numbers(target))
    values = values[~np.isnan(values)]
    return len(values) <= _MOST_NUMBERED_CLASSES and not (values % 1).any()


def fitted_features(
    cells: Cells,
    names: Sequence[str],
    categorical: Collection[str],
    training: np.ndarray,
    findings: Findings,
) -> list[Column]:
    columns = []
    for name in names:
        kind = "text" if name in categorical else cells.kind(name)
        if kind == "text":
            texts = cells.texts(name)
            counts = Counter(texts[row] for row in training if texts[row])
            usual = {name_key(text): text for text, _ in reversed(counts.most_common())}
            categories = [usual[key] for key in sorted(usual)]
            if name not in categorical and len(categories) > min(
                _MOST_CATEGORIES, max(len(training) / 2, 10)
            ):
                raise InputError(
                    f"{name!r} has {len(categories)} different texts, such as {categories[0]!r}, "
                    "so it looks like an id or a note. List the other columns in data.features, "
                    "or this one in data.categorical."
                )
            columns += [Column(name=name, kind=kind, categories=categories)] * bool(categories)
        elif not np.isnan(values := cells.numbers(name, kind)[training]).all():
            columns.append(Column.fitted(name, kind, values, may_log=True))
    used = [column.name for column in columns]
    findings.leave_out("columns without a value to train on", *(n for n in names if n not in used))
    if not columns:
        raise InputError(f"{cells.origin} has no feature column beside the task and the target.")
    return columns
