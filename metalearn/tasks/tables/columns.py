"""Deciding what each column of a table is, from its cells and the training rows."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import chain

import numpy as np

from metalearn.core.errors import InputError, listing, quoted, require_choice, require_count
from metalearn.core.names import name_key, warn_of_look_alikes
from metalearn.core.wording import setting
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.coding import Column
from metalearn.tasks.tables.roles import Roles
from metalearn.tasks.tables.spellings import (
    ISO_DATE,
    MISSING,
    NUMBER_LIKE,
    count_matches,
    date_readings,
)

log = logging.getLogger(__name__)

_MOST_CATEGORIES, _LEAST_ROWS_FOR_AN_ID, _MOST_SAMPLED_VALUES = 100, 20, 10**7
#: So few different numbers may be the names of classes or categories.
_MOST_LEVELS = 10
_MOST_LABEL_CELLS = 2**30
_DAYS_TO_YEAR_9000 = 2_567_655

#: Texts such as 8GB and 1TB, which often name a few levels. The e of 1e5 is no suffix.
_WITH_SUFFIX = r".*\d[^\PLeE].*"


def target_values(cells: Cells, name: str) -> np.ndarray:
    advice = f" If the target has classes, set {setting('data.kind', 'classification')}."
    return cells.numbers(name, advice)


def kind_of(cells: Cells, name: str) -> str:
    """Whether most of a column's cells are a ``"number"``, a ``"date"`` or ``"text"``."""
    if cells.holds_numbers(name) or not len(written := cells.written(name).drop_null()):
        return "number"
    half = sum(text.lower() not in MISSING for text in cells.texts(name)) / 2
    if count_matches(written, ISO_DATE) > half:
        return "date"
    if len(written) - count_matches(written, NUMBER_LIKE) >= half:
        return "text"
    sample = written[:: len(written) // 100 + 1].to_pylist()
    may_be_dates = len(written) > half and not cells.legacy
    if may_be_dates and any(np.isnan(d).mean() < 0.5 for _, d in date_readings(sample)):
        return "date"
    is_few = len(written.unique()) <= _MOST_LEVELS
    return "text" if is_few and count_matches(written, _WITH_SUFFIX) > half else "number"


def names_in(cells: Cells, name: str) -> list[str]:
    """The cells of a column of names or ids, none of which a spreadsheet may have rounded."""
    texts = cells.texts(name)
    for text in sorted(t for t in set(texts) if re.fullmatch(r"\d[.,]\d+[eE]\+[1-9]\d", t))[:1]:
        fault = "looks like a long id that was rounded. Export that column as text"
        cells.how.doubt(f"{cells.where(name, texts.index(text))} {fault}.")
    return texts


def labels_in(cells: Cells, name: str) -> np.ndarray:
    """A target's labels. ``NA`` means no label in a column of numbers, but not among names."""
    if lists := cells.label_lists(name):
        return np.fromiter(lists, object)
    texts = names_in(cells, name)
    missing = MISSING if kind_of(cells, name) == "number" and not _has_codes(texts) else ()
    return np.array(["" if text.lower() in missing else text for text in texts], object)


def has_classes(cells: Cells, target: str, kind: str | None) -> bool:
    if kind is not None:
        require_choice("kind", kind, ("regression", "classification"))
        if kind == "regression" and cells.label_separator is not None:
            raise InputError("label_separator is for classes. Leave it out.")
        return kind == "classification"
    if cells.label_lists(target):
        return True
    texts = {text.lower() for text in set(cells.texts(target))} - set(MISSING)
    is_few = len(texts) <= _MOST_LEVELS
    has_words = is_few and any(re.search("[a-df-z]", text) for text in texts)
    if kind_of(cells, target) != "number" or _has_codes(texts) or has_words:
        return True
    values = np.unique(target_values(cells, target))
    values = values[~np.isnan(values)]
    return len(values) <= _MOST_LEVELS and not (values % 1).any()


def coded_classes(
    roles: Roles, labels: np.ndarray, used: np.ndarray, training: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """The classes of the ``training`` rows, and each row's code, or -1."""
    numbers = _numbered(roles.target, "classes", labels, labels[training])
    codes = np.array([numbers.get(label, -1) for label in labels])
    unseen = Counter(labels[used][codes[used] < 0])
    if unseen and 2 * unseen.total() > len(used) - len(training):
        raise InputError(
            f"Most held-out rows have a {roles.target!r} that no training group has, such as "
            f"{listing(unseen, 3)}. If each group has its own classes, set {setting('data.ways')}. "
            f"If these are amounts, set {setting('data.kind', 'regression')}."
        )
    why = "rows of a class that no training group has"
    roles.cells.findings.leave_out(why, *unseen.items())
    return list(numbers), codes


def coded_labels(roles: Roles, y: np.ndarray, training: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The labels of the ``training`` rows, and whether each row has each."""
    counts = Counter(chain.from_iterable(y))
    numbers = _numbered(roles.target, "labels", counts, chain.from_iterable(y[training]))
    if len(numbers) * len(y) > _MOST_LABEL_CELLS:
        fault = f"has {len(numbers):,} labels in {len(y):,} rows, which is too many"
        raise InputError(f"{roles.target!r} {fault}. Check that they are not ids, or use a part.")
    unseen = ((label, count) for label, count in counts.items() if label not in numbers)
    roles.cells.findings.leave_out("labels that no training group has", *unseen)
    members = np.zeros((len(y), len(numbers)), bool)
    for row, own in zip(members, y, strict=True):
        row[[numbers[label] for label in own if label in numbers]] = True
    return list(numbers), members


def _numbered(name: str, what: str, every: Iterable[str], trained: Iterable[str]) -> dict[str, int]:
    classes = sorted(set(trained) - {""})
    require_count(f"The number of {what} in {name!r}", len(classes), minimum=2)
    warn_of_look_alikes(sorted(set(every) - {""}), what)
    return {label: code for code, label in enumerate(classes)}


def fitted_features(roles: Roles, training: np.ndarray) -> list[Column]:
    """How to code each feature that has a value in the ``training`` rows. Arrays come last."""
    cells, columns = roles.cells, dict[str, Column | None]()
    for name in sorted(roles.features, key=cells.holds_arrays):
        if cells.holds_arrays(name):
            columns[name] = _fitted_arrays(cells, name, training)
        elif name in roles.categorical or (kind := kind_of(cells, name)) == "text":
            columns[name] = _fitted_categories(roles, name, training)
        else:
            columns[name] = _fitted_numbers(cells, name, kind, training)
    empty = (name for name in columns if columns[name] is None)
    cells.findings.leave_out("columns without a value to train on", *empty)
    return [column for column in columns.values() if column]


def _fitted_arrays(cells: Cells, name: str, training: np.ndarray) -> Column:
    values = cells.arrays(name)
    if values.dtype.kind == "f" and np.isinf(values).any():
        row = np.isinf(values).reshape(len(values), -1).any(1).argmax()
        raise InputError(f"{cells.where(name, row)} is not finite. Correct it.")
    every = len(training) * values[0].size // _MOST_SAMPLED_VALUES + 1
    return Column.of_arrays(name, values[training[::every]])


def warn_if_identifier(name: str, values: np.ndarray) -> None:
    """An id has whole numbers that never repeat, and that rise, are dense or are named as one."""
    if len(values) < _LEAST_ROWS_FOR_AN_ID or (values % 1 != 0).any():
        return
    is_named = re.search(r"(?i:(^|[\W_])(id|index|no|key|rownames|unnamed.*))$|[a-z]I[dD]$", name)
    is_dense, is_rising = np.ptp(values) < 1.5 * len(values), (np.diff(values) > 0).all()
    if len(np.unique(values)) == len(values) and (is_named or is_dense or is_rising):
        log.warning(
            "Warning: the feature %r looks like a row counter or an id, which says nothing about "
            "a new group. List the other columns in %s.",
            *(name, setting("data.features")),
        )


def _fitted_numbers(cells: Cells, name: str, kind: str, training: np.ndarray) -> Column | None:
    advice = f" If this feature has categories, list it in {setting('data.categorical')}."
    values = cells.days(name) if kind == "date" else cells.numbers(name, advice)
    if kind == "date" and (is_far := values >= _DAYS_TO_YEAR_9000).any():
        fault = "would count as a real date, and dwarf the others. If it means no date, empty it"
        cells.how.doubt(f"{cells.where(name, is_far.argmax())} {fault}.")
    is_empty = np.isnan(values[training]).all()
    return None if is_empty else Column.of(cells, name, kind).fitted(values[training], may_log=True)


def _fitted_categories(roles: Roles, name: str, training: np.ndarray) -> Column | None:
    texts, is_declared = names_in(roles.cells, name), name in roles.categorical
    counts = Counter(texts[row] for row in training if texts[row])
    usual = {name_key(text): text for text, _ in reversed(counts.most_common())}
    categories = [usual[key] for key in sorted(usual)]
    if not is_declared and len(categories) > min(_MOST_CATEGORIES, max(len(training) / 2, 10)):
        raise InputError(
            f"{name!r} has {len(categories)} different texts, such as {quoted(categories[0])}, so "
            f"it looks like an id or a note. List the other columns in {setting('data.features')}"
            f", or this one in {setting('data.categorical')}."
        )
    warn_of_look_alikes(categories, f"categories of {name!r}")
    if not is_declared and count_matches(categories, NUMBER_LIKE) > max(len(categories) / 2, 1):
        log.warning(
            "The numbers in %r count as categories: %s. If they are amounts or dates, write them "
            "plainly and empty the other cells. If not, list the column in %s.",
            *(name, listing(categories, 3), setting("data.categorical")),
        )
    return Column(name=name, kind="text", categories=categories) if categories else None


def _has_codes(texts: Collection[str]) -> bool:
    """Whether any text is a code with leading zeros, such as 007, and not a number."""
    return any(re.fullmatch("0[0-9]+", text) for text in texts)
