"""How to read a table's file: what to look for in it, and what to accept."""

import logging
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from metalearn.core.errors import InputError
from metalearn.core.names import name_key
from metalearn.core.wording import setting

log = logging.getLogger(__name__)

MOST_CELLS = 500_000_000
#: The most rows and cells in one part of a table that is read in parts.
_ROWS_IN_A_PART, _CELLS_IN_A_PART = 16_001, 500_000


@dataclass(frozen=True)
class Reading:
    """The settings with which a table is read.

    Attributes:
        expected: The header is the row with the most of these names.
        options: Of these, ``decimal``, ``encoding``, ``sheet`` and ``label_separator`` are read.
        of_texts: Every line of a single column is one text, even an empty one.
        strict: Refuse what may be misread, instead of warning of it. Only training has that
            setting. Without it, only ``legacy`` reading is lenient.
        legacy: Read as before format 3, for what was trained then: merged ranges, escapes, binary
            strings, lists, durations, amounts and local dates are not interpreted.
        in_parts: Read some rows at a time. A workbook, an array or a DataFrame still comes whole.
        delimiter: That of a text file of several columns, once it is known.
    """

    expected: Collection[str]
    options: Mapping[str, str | None] = field(default_factory=dict)
    of_texts: bool = False
    strict: bool | None = None
    legacy: bool = False
    in_parts: bool = False
    delimiter: str = ""

    def doubt(self, message: str) -> None:
        """Refuse input that may be misread, unless the user has chosen to accept it."""
        if self.strict:
            way_out = f"To train on it as it is, or to resume, set {setting('data.strict', False)}."
            raise InputError(f"{message} {way_out}")
        if self.strict is None and not self.legacy:
            raise InputError(message)
        log.warning("%s", message)

    def rows_in_a_part(self, width: int) -> int:
        fitting = _CELLS_IN_A_PART // max(width, 1) + 1
        return min(_ROWS_IN_A_PART, fitting) if self.in_parts else sys.maxsize

    def rank_header(self, rows: Iterable[Sequence[object]]) -> tuple[int, int, int]:
        """Score the likeliest header: its expected names, its other words, and minus its place."""
        names = set(map(name_key, self.expected))
        keys = ({name_key(cell or "") for cell in row} for row in islice(rows, 50))
        words = ({key for key in row if key in names or any(map(str.isalpha, key))} for row in keys)
        # In a table of texts every row has words, so those do not count beside an expected name.
        ranks = (
            (len(row & names), 0 if self.of_texts and row & names else len(row - names), -place)
            for place, row in enumerate(words)
        )
        return max(ranks, default=(0, 0, 0))


def require_few_cells(path: Path, count: int) -> None:
    if count > MOST_CELLS:
        raise InputError(f"{path} is above the limit of {MOST_CELLS:,} cells. Use a part of it.")
