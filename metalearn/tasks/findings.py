"""Telling the user what was found in their data, and what was left out."""

import logging
from collections import defaultdict
from collections.abc import Collection
from statistics import median_low
from typing import Any

from metalearn.core.errors import listing

log = logging.getLogger(__name__)


class Findings:
    """What a source found in its data, and what it left out, by reason."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.left_out: dict[str, list[str]] = defaultdict(list)

    def leave_out(self, why: str, *what: str) -> None:
        if what:
            self.left_out[why] += what

    def omissions(self) -> list[str]:
        return [f"Left out, {why}: {listing(what)}." for why, what in self.left_out.items()]

    def and_omissions(self) -> str:
        """The last omissions, to append to an error that they may have caused."""
        return "".join(f"\n{line}" for line in self.omissions()[-3:])

    def as_dict(self) -> dict[str, Any]:
        return {"found": self.lines, "left_out": dict(self.left_out)}

    def report(self) -> None:
        for line in self.lines:
            log.info("%s", line)
        for line in self.omissions():
            log.warning("%s", line)


def spread(sizes: Collection[int]) -> str:
    """Describe sizes as "8", or as "8 to 12 (median 9)"."""
    low, high = min(sizes), max(sizes)
    return f"{low}" if low == high else f"{low} to {high} (median {median_low(sizes)})"
