"""What all forecasts share: counting time in steps, holding out the future, and a series' scale.

A time is a float: an order column's number, or for a date the days since 1970. pandas is imported
on use, to keep ``import metalearn`` quick.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    import pandas as pd

#: A gap may differ from a whole number of steps by this share of a step, as with summer time.
_TOLERANCE = 0.15
#: A frequency is ruled out if rows are further apart than this many steps on average.
_MOST_MEAN_GAP = 10
_MILLISECONDS = 86_400_000
#: Dates that are written as whole numbers: their length, and their form. A week gets a weekday.
_DIGITS = {"%Y%m": 6, "%G%V": 6, "%Y%m%d": 8}
#: The lengths of the cycles of the calendar, in each unit. The first that fits is the season.
_CYCLES = {"month": (12,), "business day": (5,), "day": (1 / 24, 1, 7, 364), "number": ()}


@dataclass(frozen=True)
class Frequency:
    """The regular spacing of some series.

    Attributes:
        unit: ``"month"``, ``"day"``, ``"business day"``, or ``"number"`` if there are no dates.
        size: The units in one step.
        digits: The form of dates that are written as numbers, such as 202412.
    """

    unit: str
    size: float
    digits: str | None = None

    @staticmethod
    def inferred(times: np.ndarray, series: np.ndarray, *, are_dates: bool) -> "Frequency":
        """The frequency that fits best. Some rows may still be ``misplaced`` in it.

        The rows are sorted by series and time, and some series has two.
        """
        is_inner, ranks = np.diff(series) == 0, {}
        forms = [None] if are_dates else [f for f in _DIGITS if _are_digits(times, f)]
        rulers = [Frequency(u, 1, f) for f in forms for u in ("month", "day", "business day")]
        for ruler in rulers + [Frequency("number", 1)] * (not are_dates):
            gaps = np.diff(ruler.places(times))[is_inner]
            per_unit = _MILLISECONDS if ruler.unit == "day" else 10**8
            rounded = (gaps * per_unit).round() / per_unit
            sizes, counts = np.unique(rounded, return_counts=True)
            for size in filter(None, (sizes[counts.argmax()], sizes[0])):
                steps = (gaps / size).round().clip(1)
                error, share = np.abs(gaps / size - steps).max(), (steps == 1).mean()
                # A rare gap as the step must fit closely, or one mistyped date could set it.
                tolerance = _TOLERANCE if size == sizes[counts.argmax()] else _TOLERANCE / 3
                fits = error <= tolerance and steps.mean() <= _MOST_MEAN_GAP
                exact = (np.abs(gaps / size - 1) <= _TOLERANCE).mean()
                rank = (0, -round(share, 2), round(error, 2)) if fits else (1, -exact, 0)
                ranks[Frequency(ruler.unit, float(size), ruler.digits)] = rank
        return min(ranks, key=ranks.__getitem__)

    @property
    def season(self) -> int:
        """The steps in the shortest cycle of the calendar that they divide, or else 1."""
        counts = (cycle / self.size for cycle in _CYCLES[self.unit])
        # Half-hourly data has a daily season, and not one of two steps.
        fewest = 13 if self.size < 1 / 25 else 2
        return next((round(n) for n in counts if round(n) >= fewest and _is_whole(n)), 1)

    def __str__(self) -> str:
        if self.unit == "number":
            return f"{self.size:g}"
        count, unit = self.size, self.unit
        if unit == "day" and count < 1:
            count, unit = (24 * count, "hour") if count > 1 / 25 else (1440 * count, "minute")
        return f"{count:.4g} {unit}{'s' * (round(count, 4) != 1)}"

    def places(self, times: np.ndarray) -> np.ndarray:
        """The times, in steps since a fixed start. Any day of a month stands for that month."""
        if self.unit == "number" or (self.unit == "day" and not self.digits):
            return times / self.size
        dates = self._dates(times)
        if self.unit == "month":
            dates += np.timedelta64(2, "h")  # a local midnight may be the day before in UTC
            return (12 * dates.year + dates.month - 1).to_numpy() / self.size
        days = days_of(dates)
        if self.unit == "business day":  # a weekend lies between two of them
            whole = np.floor(np.nan_to_num(days)).astype("datetime64[D]")
            counted = np.busday_count(np.datetime64(0, "D"), whole) - ~np.is_busday(whole) / 2
            days = np.where(np.isnan(days), np.nan, counted)
        return days / self.size

    def steps(self, times: np.ndarray, series: np.ndarray) -> np.ndarray:
        """The whole step of each row, for rows that are sorted by series and time.

        Each series counts from its own first row, since its weeks may start on another day.
        """
        places, is_first = self.places(times), np.diff(series, prepend=-1) != 0
        counted = np.diff(places, prepend=places[:1]).round().cumsum()
        starts = (np.floor(places + 1e-3) - counted)[is_first]
        return (counted + starts[is_first.cumsum() - 1]).astype(np.int64)

    def misplaced(self, times: np.ndarray, series: np.ndarray) -> np.ndarray:
        """Which rows are not a whole number of steps after the row before, in the same series."""
        places = self.places(times)
        gaps = np.diff(places, prepend=places[:1])
        is_whole = np.abs(gaps - gaps.round().clip(1)) <= _TOLERANCE
        return np.isnan(places) | (~is_whole & (np.diff(series, prepend=-1) == 0))

    def skips_at_round_numbers(self, times: np.ndarray, series: np.ndarray) -> bool:
        """Whether plain numbers are codes, such as 20234 and 20241 for two quarters in a row."""
        is_inner = np.diff(series) == 0
        return self.unit == "number" and any(
            np.ptp(times % base) + self.size < 0.75 * base
            and np.diff(times // base)[is_inner].any()
            for base in (1, 10, 100, 1000)
            if base > 3 * self.size
        )

    def after(self, times: np.ndarray, counts: np.ndarray, like: np.ndarray) -> np.ndarray:
        """Each time, so many steps later. The times ``like`` show which day of a month is meant."""
        import pandas as pd

        if self.unit == "number" or (self.unit == "day" and not self.digits):
            return times + counts * self.size
        dates = pd.Series(self._dates(times))
        later, seen = dates.copy(), self._dates(np.unique(like)[-100:])
        anchors = pd.offsets.MonthEnd(), pd.offsets.BMonthEnd(), pd.offsets.BMonthBegin()
        anchor = next((a for a in anchors if all(map(a.is_on_offset, seen))), None)
        anchor = None if (seen.day == 1).all() else anchor
        for count in np.unique(counts):
            own, units = dates[counts == count], round(count * self.size)
            if self.unit == "month":
                moved = own + pd.DateOffset(months=units)
                if anchor is not None:  # the first such day after the month before
                    moved = moved - pd.to_timedelta(moved.dt.day, "D") + anchor
                elif seen.day.nunique() > 1:
                    moved = moved.mask(own.dt.is_month_end, moved + pd.offsets.MonthEnd(0))
            else:
                moved = own + (pd.offsets.Day if self.unit == "day" else pd.offsets.BDay)(units)
            later[own.index] = moved
        if self.digits:
            return later.dt.strftime(self.digits).to_numpy(float)
        return days_of(pd.DatetimeIndex(later))

    def _dates(self, times: np.ndarray) -> "pd.DatetimeIndex":
        return _parsed_digits(times, self.digits) if self.digits else dates_of(times)


def dates_of(days: np.ndarray) -> "pd.DatetimeIndex":
    import pandas as pd

    return pd.DatetimeIndex((days * _MILLISECONDS).round().astype("datetime64[ms]"))


def days_of(dates: "pd.DatetimeIndex") -> np.ndarray:
    return (dates.to_numpy() - np.datetime64(0, "D")) / np.timedelta64(1, "D")


def _is_whole(count: float) -> bool:
    return abs(count / round(count) - 1) < 1e-3


def _parsed_digits(numbers: np.ndarray, form: str) -> "pd.DatetimeIndex":
    import pandas as pd

    unique, places = np.unique(numbers, return_inverse=True)
    texts = [f"{number:.0f}{'1' * (form == '%G%V')}" for number in unique]
    return pd.to_datetime(texts, format=form.replace("%V", "%V%u"), errors="coerce")[places]


def _are_digits(numbers: np.ndarray, form: str) -> bool:
    years = numbers / 10 ** (_DIGITS[form] - 4)
    is_plausible = ((years > 1900) & (years < 2100) & (numbers % 1 == 0)).all()
    return bool(is_plausible and not _parsed_digits(numbers, form).hasnans)


class Periods(NamedTuple):
    """The steps at which validation and the test begin. Training sees only what is before both."""

    val: int
    test: int

    @staticmethod
    def before(firsts: np.ndarray, lasts: np.ndarray, length: int) -> "Periods":
        """Hold out the last ``length`` steps that half of the series reach, and some before them.

        The cuts are the same for all series, or one would show another's future. Validation is as
        long as the test, but takes at most a quarter of the time before it.
        """
        test = int(np.quantile(lasts, 0.5, method="higher")) + 1 - length
        earlier = test - firsts[firsts < test]
        return Periods(test - int(np.clip(np.median(earlier) // 4, 1, length)), test)


def mean_of(values: Tensor, dim: int = 1) -> Tensor:
    """The mean of what is not NaN, or 0. The axis is kept."""
    is_missing = values.isnan()
    count = values.shape[dim] - is_missing.to(values.dtype).sum(dim, keepdim=True)
    return values.masked_fill(is_missing, 0).sum(dim, keepdim=True) / count.clamp(min=1)


def zero_filled(values: Tensor) -> Tensor:
    return torch.where(values.isnan(), 0, values)


def scale_of(values: Tensor, deviations: Tensor, unit: float) -> Tensor:
    """For each row, the mean size of the deviations that are not NaN.

    A row that does not vary gets a tenth of its size, and a row of zeros gets ``unit``.
    """
    scale, size = mean_of(deviations.abs()), mean_of(values.abs())
    return torch.where(scale > 1e-9 * size, scale, torch.where(size > 0, size / 10, unit))


def smallest_unit(values: np.ndarray) -> float:
    """A small value that is not 0, such as 1 in counts: the scale of a series of zeros."""
    sizes = np.abs(values[np.nan_to_num(values) != 0])
    return float(np.quantile(sizes, 0.01)) if len(sizes) else 1.0
