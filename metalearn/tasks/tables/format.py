"""The input format of tables."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing
from metalearn.core.names import listed_names
from metalearn.core.targets import Classes, Target, Values
from metalearn.tasks.input_format import as_batch, random_batch, stored_as
from metalearn.tasks.tables.arrays import for_torch, read_array
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.coding import (
    Column,
    by_column,
    encode_columns,
    is_lone_array,
    raw_columns,
)
from metalearn.tasks.tables.columns import labels_in, names_in
from metalearn.tasks.tables.grouping import rows_by_name
from metalearn.tasks.tables.lags import Lags
from metalearn.tasks.tables.reading import (
    TableReader,
    one_file,
    read_parts,
    read_table,
    settled_parts,
)
from metalearn.tasks.tables.settings import Reading
from metalearn.tasks.tables.times import SortedRows, order_in
from metalearn.tasks.timeline import Frequency

log = logging.getLogger(__name__)

#: What is stored only if it is in use: of a column, and of the format.
_OPTIONAL_SETTINGS = {"spelling", "shape", "channels", "order_column", "lags", "order_form"}
_OPTIONAL_SETTINGS |= {"frequency", "unit", "persistence", "legacy"}


@dataclass(frozen=True)
class Rows:
    """A table's rows, by group.

    Attributes:
        groups: Each group's rows; with lags, in their order. Rows without one are under ``""``.
        y: Labels, or values of shape (rows, targets) with NaN for those that are not given.
        is_usable: Whether a row has its target, and all its lags.
    """

    raw: Tensor
    groups: dict[str, np.ndarray]
    y: np.ndarray
    times: np.ndarray
    is_usable: np.ndarray
    lines: np.ndarray


@stored_as("table")
@dataclass(frozen=True, kw_only=True)
class TableFormat(TableReader, Lags):
    """A table's file or a DataFrame. A raw input has the numbers of each feature in turn.

    Args:
        features: The input columns, in the order of a raw input.
        targets: A target of the kind ``"text"`` has classes. If it lists no categories, each task
            has its own.
        task_column: The column that grouped the training rows into tasks.
        decimal: The decimal mark of the training file, if it showed one.
    """

    features: list[Column] = field(default_factory=list)
    targets: list[Column] = field(default_factory=list)
    task_column: str | None = None
    decimal: str | None = None

    @classmethod
    def of_plain_numbers(cls, features: int, targets: int | None) -> Self:
        """Unscaled columns x and y, or x1, x2 and so on. With ``targets=None``, y has labels."""

        def columns(name: str, count: int) -> list[Column]:
            return [Column(name=f"{name}{n + 1}" if count > 1 else name) for n in range(count)]

        y = [Column(name="y", kind="text")] if targets is None else columns("y", targets)
        return cls(features=columns("x", features), targets=y)

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        columns = {key: [Column(**c) for c in settings[key]] for key in ("features", "targets")}
        frequency = Frequency(**settings["frequency"]) if "frequency" in settings else None
        return cls(**{**settings, **columns, "frequency": frequency})

    def settings(self) -> dict[str, object]:
        def without_unused(pairs: list[tuple[str, object]]) -> dict[str, object]:
            return {key: value for key, value in pairs if value or key not in _OPTIONAL_SETTINGS}

        return asdict(self, dict_factory=without_unused)

    @property
    def classes(self) -> Sequence[str]:  # type: ignore[override]
        return self.targets[0].categories

    @property
    def target(self) -> Target:
        return Classes() if self.targets[0].kind == "text" else Values()

    def read(self, inputs: object, **options: str | None) -> Tensor:
        if (given := self.as_tensor(inputs)) is not None:
            _warn_of_outliers(self.features, given, lambda name, row: f"Row {row + 1}: {name!r}")
            return given
        return self.read_rows(inputs, options, is_labelled=False).raw

    def as_tensor(self, inputs: object) -> Tensor | None:
        """Raw inputs from a tensor, an array or a plain ``.npy`` file; ``None`` for a table."""
        inputs = one_file(inputs)
        if isinstance(inputs, str | Path) and str(inputs).lower().endswith(".npy"):
            if (array := read_array(Path(inputs).expanduser())).dtype.names:
                return None
            if self.task_column is not None and self.task_column.isdecimal():
                return None  # it was trained on such a file, as a table
            inputs = array[None] if list(array.shape) == self._shape else array
        if not isinstance(inputs, Tensor | np.ndarray):
            return None
        if any(column.kind == "array" for column in self.features):  # uint8 is a count, no pixel
            inputs = inputs if isinstance(inputs, Tensor) else torch.as_tensor(for_torch(inputs))
            inputs = inputs.double()
        return as_batch(inputs, self._shape)

    def read_support(self, support: object, **options: str | None) -> tuple[Tensor, object]:
        if isinstance(support, tuple):
            return super().read_support(support, **options)
        rows = self.read_rows(support, options, is_labelled=True)
        if len(rows.groups) > 1:
            raise InputError(
                f"The support set has rows of {len(rows.groups)} groups "
                f"({listing(rows.groups, 3)}). Keep one group's rows."
            )
        return rows.raw[rows.is_usable], rows.y[rows.is_usable]

    def read_rows(
        self, source: object, options: Mapping[str, str | None], *, is_labelled: bool
    ) -> Rows:
        cells = self.open_table(source, **options)
        if not is_labelled:
            cells.report_skipped()
        count, task = len(cells.lines), self.task_column
        groups = rows_by_name(names_in(cells, task) if task and task in cells else [""] * count)
        if is_labelled and "" in groups and len(groups) == 2:  # only the first row names the group
            groups = {max(groups): np.arange(count)}
        y, is_usable = np.full((count, 1), np.nan), np.ones(count, bool)
        if is_labelled or (self.lags and self.targets[0].name in cells):
            y, is_usable = self._targets(cells, is_needed=is_labelled)
        if "" in groups and len(groups) > 1:
            is_usable[groups[""]] = False
        raw, times = self._raw(cells), np.arange(count)
        if order := self.order_column:
            form = next((column.spelling for column in self.features if column.name == order), None)
            times = order_in(cells, order, form or self.order_form)
            found = SortedRows(cells, order, groups, times)
            if self.frequency:
                found.require_steps(self.frequency)
            groups, (earlier, has_lags) = found.groups, self.lagged(found, times, y[:, 0])
            raw, is_usable = self.with_lags(raw, earlier), is_usable & has_lags
        return Rows(raw, groups, y, times, is_usable, cells.lines)

    @property
    def lag_places(self) -> slice:
        """Where the lags are in a raw input."""
        first = [column.kind for column in self.features].index("lag")
        return slice(first, first + len(self.lags))

    def with_lags(self, raw: Tensor, earlier: np.ndarray | Tensor) -> Tensor:
        places, lags = self.lag_places, torch.as_tensor(earlier).to(raw)
        return torch.cat([raw[:, : places.start], lags, raw[:, places.stop :]], 1)

    def in_scale(self, raw: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs with lags as ``encode`` needs them, and each row's baseline."""
        start = self.baselines(earlier := raw[:, self.lag_places], scale[:, :1])
        return self.with_lags(raw, (earlier - start) / scale[:, 1:]), start

    def open_table(self, source: object, **options: str | None) -> Cells:
        cells, columns = read_table(source, self._reading(options)), self.features + self.targets
        numeric = [c.name for c in columns if c.kind == "number" and c.name in cells]
        cells.settle_mark(numeric + listed_names(self.order_column), self.decimal)
        return cells

    def open_parts(self, source: Path, **options: str | None) -> Iterator[object]:
        if self.lags or source.suffix.lower() == ".npy":  # a lag may lie in any part
            return iter([source])
        dates = {column.name: column.spelling for column in self.features if column.kind == "date"}
        read = partial(read_parts, source, self._reading(options))
        numbers = [column.name for column in self.features if column.kind == "number"]
        return settled_parts(read, lambda c: self.open_table(c, **options).survey(numbers, dates))

    def _reading(self, options: Mapping[str, str | None]) -> Reading:
        names = [column.name for column in self.features + self.targets]
        return Reading(names, options, legacy=self.legacy)

    def encode(self, raw: Tensor) -> Tensor:
        return encode_columns(self.features, raw)

    def encode_targets(self, targets: Tensor) -> Tensor:
        return encode_columns(self.targets, targets.reshape(len(targets), -1))

    def decode(self, outputs: Tensor) -> Tensor:
        scale = outputs.new_tensor([column.scale for column in self.targets])
        mean = outputs.new_tensor([column.mean for column in self.targets])
        return outputs[:, : len(self.targets)] * scale + mean

    def example_inputs(self) -> Tensor:
        examples = random_batch(self._shape)
        for column, values in by_column(self.features, examples):
            values.copy_(column.typical(values))
        return examples

    @property
    def needs_float64(self) -> bool:
        """Whether float32 would round some values noticeably, as it does timestamps."""
        columns = *self.features, *self.targets
        return any(np.spacing(np.float32(abs(c.mean))) > c.scale / 1000 for c in columns)

    @property
    def _shape(self) -> list[int]:
        """Of one raw input."""
        if is_lone_array(self.features):
            return self.features[0].shape or []
        return [sum(column.width for column in self.features)]

    def _targets(self, cells: Cells, *, is_needed: bool) -> tuple[np.ndarray, np.ndarray]:
        """The targets, and which rows have them."""
        name = self.targets[0].name
        if self.target.is_continuous:
            y = np.stack([target.raw(cells) for target in self.targets], 1)
            _warn_of_outliers(self.targets, torch.from_numpy(y), cells.where)
        else:
            y = labels_in(cells, name)
        is_whole = self.target.are_given(y)
        if is_needed and not is_whole.any():
            raise InputError(f"{cells.origin} has no row with a {name!r}. Fill some in.")
        if is_needed and (lines := cells.lines[~is_whole].tolist()):
            log.warning("Left out, without a target: lines %s.", listing(lines))
        return y, is_whole

    def _raw(self, cells: Cells) -> Tensor:
        raw = raw_columns(self.features, cells)
        gaps = [x.isnan().any(1) & (c.kind != "lag") for c, x in by_column(self.features, raw)]
        if lines := listing(cells.lines[torch.stack(gaps).any(0).numpy()].tolist()):
            outcome = "It counts as the training mean, or no category"
            log.warning("%s lacks a feature in lines %s. %s.", cells.origin, lines, outcome)
        _warn_of_outliers(self.features, raw, cells.where)
        return raw


def _warn_of_outliers(
    columns: Sequence[Column], raw: Tensor, where: Callable[[str, int], str]
) -> None:
    far = torch.stack([c.is_far_outside(x).any(1) for c, x in by_column(columns, raw)], 1)
    if far.any():
        names = [column.name for column, is_far in zip(columns, far.any(0), strict=True) if is_far]
        first = where(names[0], int(far[:, far.any(0)][:, 0].nonzero()[0]))
        rest = f", as are {more} more in {listing(names)}" if (more := int(far.sum()) - 1) else ""
        log.warning("%s is far outside what was trained on%s. Check the unit.", first, rest)
