"""Numbers, amounts and dates as people write them."""

import re
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = ["", "na", "n/a", "nan", "null", "none", "#n/a", "-", "?", ".", "\u2013", "\u2014"]
#: pandas would also take a bare year or 20240131, which are numbers here.
ISO_DATE = r"\d{4}([-/]\d\d|[-/.]\d\d?[-/.]\d\d?([T ][\d:.]+ ?(Z|[-+][\d:]+)?)?)"
YEAR_FIRST = "%y %m %d"
_DATE_FORMS = ("%d %m %Y", "%m %d %Y", "%Y %m %d", "%d %m %y", "%m %d %y", YEAR_FIRST, "%Y %m")
_NAMED_FORMS = ("%m %Y", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %Y", "%Y %b %d", "%G W %V %u")

_SPACERS = " '\u00a0\u202f\u2019"
_CURRENCY = r"[A-Z]{0,3}\p{Sc}|USD|EUR|GBP|JPY|CNY|INR|CHF|CAD|AUD|BRL|SEK|NOK|DKK|PLN|Rs\.?|kr\.?"
_UNIT = r"[kmµ]?[gml]|cm|lbs?|oz|ft|min|ms|h|kWh?|Hz|[kKMGT]B|k|°[CF]?|zł|円|元|원"
_SUFFIX = rf"[ \xa0\x{{202f}}][\pL\p{{Sc}}%°/²³]{{1,4}}\.?|%|{_UNIT}|{_CURRENCY}"
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_AMOUNT = rf"^([-+]?)({_CURRENCY})?[ \xa0]?([-+]?[.,]?\d(?:[\d.,{_SPACERS}]*\d)?)({_SUFFIX})?$"
#: Numbers, amounts and local dates, which must not silently pass for categories.
NUMBER_LIKE = (
    rf"[-+( ]*({_CURRENCY})?[-+( ]*[.,]?\d[-\d.,:/{_SPACERS}]*([eE][-+]?\d+)?"
    rf"([-)%\p{{Sc}}{_SPACERS}]*|{_SUFFIX})"
    rf"|(\pL{{2,9}}, )?[-\d. ]*{_MONTH}[-\d., ]*\d\d(:.*)?"
    r"|\d\d?(\.|st|nd|rd|th)? (de )?\pL{3,9}\.?,? (de )?(19|20)\d\d"
    r"|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}[T, ]+\d\d?:.*|\d{4}[年년] ?\d.*"
    r"|(19|20)\d\d[- ]?[WQM]\d\d?(-\d)?|Q[1-4][-/ ](19|20)\d\d"
)


def count_matches(texts: pa.Array, pattern: str) -> int:
    """How many of the texts match a pattern that needs a digit."""
    if not pc.any(pc.match_substring_regex(texts, r"\d")).as_py():  # saves compiling the pattern
        return 0
    return pc.sum(pc.match_substring_regex(texts, f"^({pattern})$")).as_py()


def number_readings(texts: pa.Array, marks: str) -> dict[str, np.ndarray]:
    """The texts as numbers, under each decimal mark that fits them all."""
    readings = {}
    # Trying the first hundred rules out most columns of words at once.
    for mark in marks if len(texts) <= 100 else number_readings(texts[:100], marks):
        plain, group = texts, f"[{'.,'.replace(mark, '')}{_SPACERS}]"
        # Thousands marks are removed only from where they belong, so that 1,5 is never 15.
        grouped = rf"^[-+]?[1-9]\d{{0,2}}({group}\d{{3}})+([{mark}]\d*)?([eE][-+]?\d+)?$"
        if pc.any(has_groups := pc.match_substring_regex(texts, grouped)).as_py():
            plain = pc.if_else(has_groups, pc.replace_substring_regex(texts, group, ""), texts)
        if mark == ",":
            plain = pc.replace_substring(pc.replace_substring(plain, ".", "?"), ",", ".")
        with suppress(pa.ArrowInvalid):
            readings[mark] = plain.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return readings


def split_unit(texts: pa.Array) -> tuple[pa.Array, str]:
    """If every text is an amount in one unit, as ``$5`` or ``12 kg``: the numbers, and the unit."""
    if count_matches(given := texts.drop_null(), _AMOUNT) == len(given):
        written = pc.replace_substring_regex(given, _AMOUNT, r"\2\4").unique().to_pylist()
        if len(units := {unit.strip() for unit in written}) == 1:
            return pc.replace_substring_regex(texts, _AMOUNT, r"\1\3"), units.pop()
    return texts, ""


def date_readings(texts: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each form of date, ISO's as ``""`` first, with the days since 1970 or else NaN."""
    import pandas as pd  # slow to import

    def days(written: object, form: str) -> np.ndarray:
        moments = pd.to_datetime(pd.Series(written), format=form, errors="coerce", utc=True)
        since_1970 = moments.dt.tz_localize(None).to_numpy() - np.datetime64(0, "D")
        return (since_1970 / np.timedelta64(1, "D"))[places]

    places, unique = pd.factorize(pd.Series(texts))
    yield "", days(unique.where(unique.str.fullmatch(ISO_DATE)), "ISO8601")
    dates, times = zip(*map(_date_and_time, unique), strict=True)
    time_of_day = days(times, "mixed")
    for form in (*_DATE_FORMS, *_NAMED_FORMS):
        yield form, days(dates, form) + time_of_day


def _date_and_time(text: str) -> tuple[str, str]:
    """Turn ``Mon, 3rd March 2024 9:30`` into ``3 Mar 2024`` and ``1970-01-01 9:30``."""
    date, time, *_ = *re.split(r"[T, ]+(?=\d\d?:\d\d)", text[:80], maxsplit=1), "00:00"
    date = re.sub(r"^[A-Za-z]{3,9}, (?=.*\D\d)|(?<=\d)(st|nd|rd|th)\b", "", date)
    date = re.sub(r"(?<=\b[A-Z][a-z]{2})(r?uary|ch|il|e|y|ust|t|t?ember|ober)\b", "", date)
    date = " ".join(re.findall("[0-9]+|[A-Za-z]+", date))
    date = re.sub(r"(W \d+)$", r"\1 1", date)  # a week counts from its Monday
    return re.sub(r"Q ([1-4])\b", lambda m: str(3 * int(m[1]) - 2), date), f"1970-01-01 {time}"
