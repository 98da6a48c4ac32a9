"""Between a table's columns and a model's inputs and outputs."""

import hashlib
import logging
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing
from metalearn.core.names import name_key
from metalearn.tasks.tables.cells import Cells

log = logging.getLogger(__name__)

_MOST_SKEW = 2.0


@dataclass(frozen=True, kw_only=True)
class Column:
    """How one column is coded.

    Attributes:
        kind: ``"number"``, ``"date"``, ``"text"``, ``"array"``, or ``"lag"`` for an earlier target.
        log_unit: For a long-tailed column: ``sign(x) * log(1 + |x| / log_unit)`` is what is scaled.
        categories: Of a text column, in the order of their codes.
        limits: The lowest and the highest value in training, if they are known.
        spelling: The unit of its amounts, or the form of its local dates, in training.
        shape, channels: Of an array: its shape, and the mean and the scale of each first index.
    """

    name: str
    kind: str = "number"
    mean: float = 0.0
    scale: float = 1.0
    log_unit: float | None = None
    categories: list[str] = field(default_factory=list)
    limits: list[float] | None = None
    spelling: str | None = None
    shape: list[int] | None = None
    channels: list[list[float]] | None = None

    @property
    def width(self) -> int:
        """How many numbers it has in a raw input."""
        return math.prod(self.shape or ())

    @staticmethod
    def of(cells: Cells, name: str, kind: str = "number") -> "Column":
        """Unscaled, with the unit or the form of dates that the cells were read with."""
        return Column(name=name, kind=kind, spelling=cells.spellings.get(name) or None)

    @staticmethod
    def of_arrays(name: str, sample: np.ndarray) -> "Column":
        """Sparse counts get a logarithm, and stay sparse. A matrix is scaled by row."""
        shape, values = list(sample.shape[1:]), sample.astype(np.float64)
        limits = [float(np.nanmin(values)), float(np.nanmax(values))]
        whole = Column(name=name, kind="array", shape=shape, limits=limits)
        if limits[0] >= 0 and not (values % 1).any() and (values == 0).mean() > 0.5:
            return replace(whole, log_unit=1.0)
        by_channel = values.reshape(len(values), shape[0] if shape[1:] else 1, -1)
        mean, scale = np.nanmean(by_channel, (0, 2)), np.nanstd(by_channel, (0, 2))
        channels = np.nan_to_num([mean, np.where(scale > 0, scale, 1)])
        return replace(whole, channels=channels.tolist())

    def fitted(self, values: np.ndarray, *, may_log: bool) -> "Column":
        """With the scaling of these training values."""
        values, log_unit = values[~np.isnan(values)], None
        limits = [float(values.min()), float(values.max())]
        if may_log and self.kind == "number" and _has_long_tail(values):
            log_unit = float(np.quantile(values[values > 0], 0.05))
            values = np.log1p(values / log_unit)
        mean, scale = float(values.mean()), float(values.std()) if np.ptp(values) else 1.0
        return replace(self, mean=mean, scale=scale, log_unit=log_unit, limits=limits)

    def raw(self, cells: Cells, *, quiet: bool = False) -> np.ndarray:
        """Numbers in the user's units, or a category's code; NaN for what is missing or unknown."""
        if self.kind == "lag":
            return np.full(len(cells.lines), np.nan)
        if self.kind == "array":
            if list((arrays := cells.arrays(self.name)).shape[1:]) != self.shape:
                fault = f"has the shape {list(arrays.shape[1:])}, but training had {self.shape}"
                raise InputError(f"{cells.where(self.name, 0)} {fault}.")
            return arrays
        if self.kind == "date":
            return cells.days(self.name, self.spelling)
        if self.kind == "number":
            if (cells.spellings.get(cells.title(self.name)) or self.spelling) != self.spelling:
                fix = f"Write numbers in the unit of training: {self.spelling or 'plain ones'}"
                raise InputError(f"{cells.where(self.name, 0)} has another unit. {fix}.")
            return cells.numbers(self.name)
        codes = {name_key(category): code for code, category in enumerate(self.categories)}
        texts = cells.texts(self.name)
        found = {text: codes.get(name_key(text), np.nan) for text in set(texts)}
        if not quiet and (unknown := sorted(t for t in found if t and np.isnan(found[t]))):
            log.warning(
                "%r was not trained on %s, which count as missing.", self.name, listing(unknown)
            )
        return np.array([found[text] for text in texts], np.float64)

    def typical(self, standard: Tensor) -> Tensor:
        """Raw values like this column's, from values near 1. A text gets its first category."""
        if self.kind == "text":
            return torch.zeros_like(standard)
        return (self.log_unit or self.scale) * standard + self.mean

    def is_far_outside(self, raw: Tensor) -> Tensor:
        """Which values lie beyond the training range by more than twice its width."""
        low, high = self.limits or (-math.inf, math.inf)
        raw = raw if raw.is_floating_point() else torch.stack(raw.aminmax(dim=1), 1).double()
        margin = 2 * ((high - low) or self.scale)
        return (raw < low - margin) | (raw > high + margin)

    def __str__(self) -> str:
        detail = {
            "text": f" ({len(self.categories)} categories)",
            "array": f" (arrays of {' by '.join(map(str, self.shape or ()))})",
            "lag": "",
        }.get(self.kind, f" ({'its logarithm' if self.log_unit else self.kind})")
        return self.name + detail


def raw_columns(columns: Sequence[Column], cells: Cells, *, quiet: bool = False) -> Tensor:
    """The raw values, of shape (rows, width). A lone array column keeps its shape and type."""
    parts = [column.raw(cells, quiet=quiet) for column in columns]
    if is_lone_array(columns):
        return torch.from_numpy(np.require(parts[0], requirements="W"))
    rows = len(cells.lines)
    flat = [np.empty((rows, 0)), *(part.reshape(rows, -1) for part in parts)]
    return torch.from_numpy(np.concatenate(flat, 1))


def is_lone_array(columns: Sequence[Column]) -> bool:
    return [column.kind for column in columns] == ["array"]


def by_column(columns: Sequence[Column], raw: Tensor) -> list[tuple[Column, Tensor]]:
    return list(zip(columns, raw.flatten(1).split([c.width for c in columns], 1), strict=True))


def encode_columns(columns: Sequence[Column], raw: Tensor) -> Tensor:
    """Turn raw values into scaled numbers and one-hot categories.

    A missing value becomes zero, which is the training mean, or no category.
    """
    coded = torch.cat([_coded(column, x) for column, x in by_column(columns, raw)], 1)
    return coded.unflatten(1, columns[0].shape or ()) if is_lone_array(columns) else coded


class EncodedRows:
    """A table's encoded rows in float32. Only the rows that are taken are expanded.

    Args:
        columns: With any arrays last.
        raw: The raw values of the others.

    Attributes:
        compact: One number for each cell: its scaled value, its category's code, or its checksum.
        width: The length of an encoded row.
    """

    def __init__(self, columns: Sequence[Column], raw: Tensor, cells: Cells) -> None:
        plain, self._is_lone = columns[: raw.shape[1]], is_lone_array(columns)
        self._arrays = [(column, column.raw(cells)) for column in columns[len(plain) :]]
        parts = [x if c.kind == "text" else _coded(c, x) for c, x in zip(plain, raw.T, strict=True)]
        for _, array in self._arrays:
            parts.append(torch.tensor([zlib.crc32(row.tobytes()) % 2**24 for row in array]))
        self.compact = torch.stack([part.float() for part in parts], 1)
        self._is_text = torch.tensor([column.kind == "text" for column in plain], dtype=torch.bool)
        widths = torch.tensor([len(column.categories) or 1 for column in plain], dtype=torch.long)
        self._starts, self._plain_width = widths.cumsum(0) - widths, int(widths.sum())
        self.width = self._plain_width + sum(column.width for column, _ in self._arrays)

    def __getitem__(self, rows: np.ndarray) -> Tensor:
        parts = [encode_columns([c], torch.from_numpy(a[rows])).float() for c, a in self._arrays]
        if self._is_lone:
            return parts[0]
        plain = self._plain(rows)
        return torch.cat([plain, *(part.flatten(1) for part in parts)], 1) if parts else plain

    def digest(self, rows: np.ndarray, y: Tensor) -> str:
        """Identifies these rows and targets in a stored run, so its value must never change."""
        is_dense = len(rows) * self.width <= 2**31 and not self._arrays
        digest, step = hashlib.sha256(), 2**22 // self.width + 1
        for table in (self if is_dense else self.compact, y):
            for part in np.split(rows, range(step, len(rows), step)):
                digest.update(np.round(table[part].float().numpy(), 3) + 0.0)  # -0 becomes 0
        return digest.hexdigest()[:16]

    def _plain(self, rows: np.ndarray) -> Tensor:
        cells = self.compact[rows][:, : len(self._is_text)]
        if not self._is_text.any():
            return cells
        places = self._starts + torch.where(self._is_text, cells.nan_to_num(), 0).long()
        values = torch.where(self._is_text, cells.isfinite(), cells)
        return cells.new_zeros(len(cells), self._plain_width).scatter_(1, places, values)


def _has_long_tail(values: np.ndarray) -> bool:
    if values.min() < 0 or len(np.unique(values)) <= 10:
        return False
    return bool((((values - values.mean()) / values.std()) ** 3).mean() > _MOST_SKEW)


def _coded(column: Column, x: Tensor) -> Tensor:
    if column.kind == "text":
        return (x == torch.arange(len(column.categories), device=x.device).to(x.dtype)).to(x.dtype)
    if column.kind == "array":
        if x.dtype not in (torch.float32, torch.float64):
            x = x.float()
        if column.channels is not None:
            mean, scale = torch.tensor(column.channels, dtype=x.dtype, device=x.device).unsqueeze(2)
            x = ((x.unflatten(1, (len(mean), -1)) - mean) / scale).flatten(1)
        return torch.where(x.isnan(), 0, x if column.log_unit is None else x.clamp(min=0).log1p())
    if column.log_unit is not None:
        x = x.sign() * (x.abs() / column.log_unit).log1p()
    # ONNX would store a Python number as float32, which rounds the mean of timestamps.
    return torch.where(x.isnan(), 0, (x - x.new_tensor(column.mean)) / column.scale)
