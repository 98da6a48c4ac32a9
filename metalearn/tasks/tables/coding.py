"""Between a table's columns and a model's inputs and outputs."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import listing
from metalearn.tasks.names import name_key
from metalearn.tasks.tables.cells import Cells

log = logging.getLogger(__name__)

_MOST_SKEW = 2.0


@dataclass(frozen=True, kw_only=True)
class Column:
    """How one column is coded.

    Attributes:
        kind: ``"number"``, ``"date"`` or ``"text"``.
        log_unit: For a long-tailed column: ``sign(x) * log(1 + |x| / log_unit)`` is what is scaled.
        categories: Of a text column, in the order of their codes.
        limits: The lowest and the highest value in training, if they are known.
    """

    name: str
    kind: str = "number"
    mean: float = 0.0
    scale: float = 1.0
    log_unit: float | None = None
    categories: list[str] = field(default_factory=list)
    limits: list[float] | None = None

    @staticmethod
    def fitted(name: str, kind: str, values: np.ndarray, *, may_log: bool) -> "Column":
        values, log_unit = values[~np.isnan(values)], None
        limits = [float(values.min()), float(values.max())]
        if may_log and kind == "number" and _has_long_tail(values):
            log_unit = float(np.quantile(values[values > 0], 0.05))
            values = np.log1p(values / log_unit)
        scale = float(values.std()) if values.min() < values.max() else 1.0
        return Column(
            name=name,
            kind=kind,
            mean=float(values.mean()),
            scale=scale,
            log_unit=log_unit,
            limits=limits,
        )

    def raw(self, cells: Cells, *, quiet: bool = False) -> np.ndarray:
        """Numbers in the user's units, or a category's code; NaN for what is missing or unknown."""
        if self.kind != "text":
            return cells.numbers(self.name, self.kind)
        codes = {name_key(category): code for code, category in enumerate(self.categories)}
        texts = cells.texts(self.name)
        found = {text: codes.get(name_key(text), np.nan) for text in set(texts)}
        if not quiet and (unknown := sorted(t for t in found if t and np.isnan(found[t]))):
            log.warning(
                "%r was not trained on %s, which count as missing.", self.name, listing(unknown)
            )
        return np.array([found[text] for text in texts], np.float64)

    def is_far_outside(self, raw: Tensor) -> Tensor:
        """Which values lie beyond the training range by more than twice its width."""
        if self.limits is not None:
            low, high = self.limits
            margin = 2 * ((high - low) or self.scale)
            return (raw < low - margin) | (raw > high + margin)
        # Older descriptions have only the scaling, and categories and plain numbers not even that.
        if (self.mean, self.scale) == (0, 1):
            return torch.zeros_like(raw, dtype=torch.bool)
        return _coded(self, raw).abs() > 100

    def __str__(self) -> str:
        if self.kind == "text":
            return f"{self.name} ({len(self.categories)} categories)"
        return f"{self.name} ({'its logarithm' if self.log_unit else self.kind})"


def raw_columns(columns: Sequence[Column], cells: Cells, *, quiet: bool = False) -> Tensor:
    """The raw values of each column, of shape (rows, columns)."""
    return torch.from_numpy(np.stack([column.raw(cells, quiet=quiet) for column in columns], 1))


def encode_columns(columns: Sequence[Column], raw: Tensor) -> Tensor:
    """Turn raw values into scaled numbers and one-hot categories.

    A missing value becomes zero, which is the training mean, or no category.
    """
    return torch.cat([_coded(c, raw[:, at : at + 1]) for at, c in enumerate(columns)], 1)


class EncodedRows:
    """A table's encoded rows in float32. Categories become one-hot only in the rows that are taken.

    Attributes:
        compact: One number for each cell: its scaled value, or its category's code.
        width: The length of an encoded row.
    """

    def __init__(self, columns: Sequence[Column], raw: Tensor) -> None:
        parts = (
            x if c.kind == "text" else _coded(c, x) for c, x in zip(columns, raw.T, strict=True)
        )
        self.compact = torch.stack([part.float() for part in parts], 1)
        self._is_text = torch.tensor([column.kind == "text" for column in columns])
        widths = torch.tensor([len(column.categories) or 1 for column in columns])
        self._starts, self.width = widths.cumsum(0) - widths, int(widths.sum())

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        cells = self.compact[rows]
        if not self._is_text.any():
            return cells
        places = self._starts + torch.where(self._is_text, cells.nan_to_num(), 0).long()
        values = torch.where(self._is_text, cells.isfinite(), cells)
        return cells.new_zeros(len(cells), self.width).scatter_(1, places, values)


def _has_long_tail(values: np.ndarray) -> bool:
    if values.min() < 0 or len(np.unique(values)) <= 10:
        return False
    return bool((((values - values.mean()) / values.std()) ** 3).mean() > _MOST_SKEW)


def _coded(column: Column, x: Tensor) -> Tensor:
    if column.kind == "text":
        return (x == torch.arange(len(column.categories), device=x.device).to(x.dtype)).to(x.dtype)
    if column.log_unit is not None:
        x = x.sign() * (x.abs() / column.log_unit).log1p()
    return torch.where(x.isnan(), 0, (x - column.mean) / column.scale)
