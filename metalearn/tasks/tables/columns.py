"""Deciding what each column of a table is, from its cells and the training rows."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow.compute as pc

from metalearn.core.errors import InputError, listing, require_choice
from metalearn.core.names import name_key, warn_of_look_alikes
from metalearn.core.wording import setting
from metalearn.tasks.splits import Findings
from metalearn.tasks.tables.cells import ISO_DATE, MISSING, SPACERS, Cells
from metalearn.tasks.tables.coding import Column

log = logging.getLogger(__name__)

_MOST_CATEGORIES, _LEAST_ROWS_FOR_AN_ID, _MOST_SAMPLED_VALUES = 100, 20, 10**7
#: So few different numbers may be the names of classes or categories.
_MOST_LEVELS = 10
_DAYS_TO_YEAR_9000 = 2_567_655
_CLEAR_DATE_FORMS = ("%m.%Y", "%Y.%m", "%m%Y", "%d%m%Y", "%m%d%Y")

_CURRENCY = r"[A-Z]{0,3}\p{Sc}|USD|EUR|GBP|JPY|CNY|INR|CHF|CAD|AUD|BRL|SEK|NOK|DKK|PLN|Rs\.?|kr\.?"
_UNIT = r"[kmµ]?[gml]|cm|lbs?|oz|ft|min|ms|h|kWh?|Hz|[kKMGT]B|k|°[CF]?|zł|円|元|원"
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
#: Texts such as 8GB and 5mg, which often name a few levels. The e of 1e5 is no suffix.
_WITH_SUFFIX = r".*\d[^\PLeE].*"
#: Numbers, amounts and local dates, which must not silently pass for categories.
_NUMBER_LIKE = "|".join(
    (
        rf"[-+( ]*({_CURRENCY})?[-+( ]*[.,]?\d[-\d.,:/{SPACERS}]*([eE][-+]?\d+)?"
        rf"([-)%\p{{Sc}}{SPACERS}]*|[ \xa0][\pL°/²³]{{1,4}}\.?|{_UNIT}|{_CURRENCY})",
        rf"(\pL{{2,9}}, )?[-\d. ]*{_MONTH}[-\d., ]*\d\d(:.*)?",
        r"\d\d?(\.|st|nd|rd|th)? (de )?\pL{3,9}\.?,? (de )?(19|20)\d\d",
        r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}[T, ]+\d\d?:.*|\d{4}[年년] ?\d.*",
        r"(19|20)\d\d[- ]?[WQM]\d\d?(-\d)?|Q[1-4][-/ ](19|20)\d\d",
    )
)


def target_values(cells: Cells, name: str) -> np.ndarray:
    advice = f" If the target has classes, set {setting('data.kind', 'classification')}."
    return cells.numbers(name, advice=advice)


def kind_of(cells: Cells, name: str) -> str:
    """Whether most of a column's cells are a ``"number"``, a ``"date"`` or ``"text"``."""
    if cells.holds_numbers(name) or not len(written := cells.written(name).drop_null()):
        return "number"
    half = sum(text.lower() not in MISSING for text in cells.texts(name)) / 2
    if _count_matches(written, ISO_DATE) > half:
        return "date"
    if len(written.unique()) <= _MOST_LEVELS and _count_matches(written, _WITH_SUFFIX) > half:
        return "text"
    return "number" if len(written) - _count_matches(written, _NUMBER_LIKE) < half else "text"


def labels_in(cells: Cells, name: str) -> np.ndarray:
    """A target's texts. A word such as NA is empty among numbers, but is a label among codes."""
    texts = cells.texts(name)
    missing = MISSING if kind_of(cells, name) == "number" and not _has_codes(texts) else ()
    return np.array(["" if text.lower() in missing else text for text in texts], object)


def has_classes(cells: Cells, target: str, kind: str | None) -> bool:
    if kind is not None:
        require_choice("kind", kind, ("regression", "classification"))
        return kind == "classification"
    texts = {text.lower() for text in set(cells.texts(target))} - set(MISSING)
    is_few = len(texts) <= _MOST_LEVELS
    has_words = is_few and any(re.search("[a-df-z]", text) for text in texts)
    if kind_of(cells, target) != "number" or _has_codes(texts) or has_words:
        return True
    values = np.unique(target_values(cells, target))
    values = values[~np.isnan(values)]
    return len(values) <= _MOST_LEVELS and not (values % 1).any()


def order_in(cells: Cells, name: str, *, is_mark_given: bool) -> np.ndarray:
    """The order column's values. Dates that look like numbers and sort wrongly are named."""
    import pandas as pd  # slow to import

    values = cells.numbers(name, kind := kind_of(cells, name))
    if kind == "date" or is_mark_given:
        return values
    rows = np.argsort(values, kind="stable")[: np.isfinite(values).sum()]
    texts = pd.Series(cells.texts(name))[rows].drop_duplicates().str.replace(",", ".")
    has_zeros = texts.str.match("0[0-9]").any()  # without one, 10.23 is an ordinary number
    short_forms = ("%m.%y", "%d.%m", "%d%m%y", "%m%d%y") if has_zeros else ()
    for form in (*_CLEAR_DATE_FORMS, "%Y.%j", *short_forms):  # %j also fits a week's number
        dates = pd.to_datetime(texts, format=form, errors="coerce")
        if dates.dt.year.between(1900, 2100).all() and not dates.is_monotonic_increasing:
            message = (
                f"{cells.where(name, (dates < dates.cummax()).idxmax())} looks like a date, and "
                "as a number it would be out of order. Write dates as 2024-12 or 2024-12-31. If "
                f"these are numbers, set {setting('data.decimal')} to their decimal mark."
            )
            if form in _CLEAR_DATE_FORMS:
                raise InputError(message)
            log.warning("%s", message)
            break
    return values


def fitted_features(
    cells: Cells,
    names: Sequence[str],
    categorical: Collection[str],
    training: np.ndarray,
    findings: Findings,
    *,
    order: str | None,
    may_be_none: bool,
) -> list[Column]:
    """How to code each feature that has a value in the ``training`` rows. Arrays come last."""
    columns = []
    for name in sorted(names, key=cells.holds_arrays):
        if cells.holds_arrays(name):
            columns.append(_fitted_arrays(cells, name, training))
            continue
        kind = "text" if name in categorical else kind_of(cells, name)
        if kind == "text":
            column = _fitted_categories(cells, name, training, is_declared=name in categorical)
        else:
            column = _fitted_numbers(cells, name, kind, training)
            if kind == "number" and name != order:
                _warn_if_identifier(name, cells.numbers(name))
        if column is None:
            findings.leave_out("columns without a value to train on", name)
        else:
            columns.append(column)
    if not columns and not may_be_none:
        raise InputError(
            f"{cells.origin} has no feature column beside the task and the target."
            f"{findings.and_omissions()}"
        )
    return columns


def _fitted_arrays(cells: Cells, name: str, training: np.ndarray) -> Column:
    values = cells.arrays(name)
    if values.dtype.kind == "f" and np.isinf(values).any():
        row = int(np.isinf(values).reshape(len(values), -1).any(1).argmax())
        raise InputError(f"{cells.where(name, row)} is not finite. Correct it.")
    every = len(training) * values[0].size // _MOST_SAMPLED_VALUES + 1
    return Column.of_arrays(name, values[training[::every]])


def _warn_if_identifier(name: str, values: np.ndarray) -> None:
    """Whole numbers that never repeat, and that rise, fill their range or have an id's name."""
    if len(values) < _LEAST_ROWS_FOR_AN_ID or (values % 1 != 0).any():
        return
    is_named = re.search(r"(?i:(^|[\W_])(id|index|no|key|rownames|unnamed.*))$|[a-z]I[dD]$", name)
    is_dense, is_rising = np.ptp(values) < 1.5 * len(values), (np.diff(values) > 0).all()
    if len(np.unique(values)) == len(values) and (is_named or is_dense or is_rising):
        log.warning(
            "Warning: the feature %r looks like a row counter or an id, which says nothing about "
            "a new task. List the other columns in %s.",
            *(name, setting("data.features")),
        )


def _fitted_numbers(cells: Cells, name: str, kind: str, training: np.ndarray) -> Column | None:
    advice = f" If this feature has categories, list it in {setting('data.categorical')}."
    values = cells.numbers(name, kind, advice)
    if kind == "date" and (is_far := values >= _DAYS_TO_YEAR_9000).any():
        log.warning(
            "%s counts as a real date, and dwarfs the others. If it means no date, empty it.",
            cells.where(name, int(is_far.argmax())),
        )
    if np.isnan(values[training]).all():
        return None
    return Column.fitted(name, kind, values[training], may_log=True)


def _fitted_categories(
    cells: Cells, name: str, training: np.ndarray, *, is_declared: bool
) -> Column | None:
    texts = cells.texts(name)
    counts = Counter(texts[row] for row in training if texts[row])
    usual = {name_key(text): text for text, _ in reversed(counts.most_common())}
    categories = [usual[key] for key in sorted(usual)]
    if not is_declared and len(categories) > min(_MOST_CATEGORIES, max(len(training) / 2, 10)):
        raise InputError(
            f"{name!r} has {len(categories)} different texts, such as {categories[0]!r}, so it "
            f"looks like an id or a note. List the other columns in {setting('data.features')}, "
            f"or this one in {setting('data.categorical')}."
        )
    warn_of_look_alikes(categories, f"categories of {name!r}")
    if not is_declared and _count_matches(categories, _NUMBER_LIKE) > max(len(categories) / 2, 1):
        log.warning(
            "The numbers in %r count as categories: %s. If they are amounts or dates, write them "
            "plainly and empty the other cells. If not, list the column in %s.",
            name,
            listing((text for text, _ in counts.most_common()), 3),
            setting("data.categorical"),
        )
    return Column(name=name, kind="text", categories=categories) if categories else None


def _count_matches(texts: Sequence[str], pattern: str) -> int:
    if not pc.any(pc.match_substring_regex(texts, r"\d")).as_py():  # saves compiling the pattern
        return 0
    return pc.sum(pc.match_substring_regex(texts, f"^({pattern})$")).as_py()


def _has_codes(texts: Collection[str]) -> bool:
    """Whether any text is a code with leading zeros, such as 007, and not a number."""
    return any(re.fullmatch("0[0-9]+", text) for text in texts)
