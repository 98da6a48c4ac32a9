"""The input format of tables."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing
from metalearn.tasks.batches import as_batch, random_batch
from metalearn.tasks.input_format import InputFormat
from metalearn.tasks.names import name_key
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.coding import Column, encode_columns, raw_columns
from metalearn.tasks.tables.columns import labels_in
from metalearn.tasks.tables.reading import read_table

log = logging.getLogger(__name__)

_MOST_OUTLIER_WARNINGS = 5


@dataclass(frozen=True, kw_only=True)
class TableFormat(InputFormat):
    """A table's file or a DataFrame. A raw input has one number for each feature.

    Args:
        features: The input columns, in the order of a raw input.
        targets: A target of the kind ``"text"`` has classes. If it lists no categories, each task
            has its own.
        task_column: The column that grouped the training rows into tasks.
        decimal: The decimal mark of the training file, if it showed one.
    """

    _kind = "table"

    features: list[Column]
    targets: list[Column]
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
        return cls(**{**settings, **columns})

    def settings(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def classes(self) -> Sequence[str]:  # type: ignore[override]
        return self.targets[0].categories

    @property
    def target_scale(self) -> float:  # type: ignore[override]
        return self.targets[0].scale

    def read(self, inputs: Any, **options: Any) -> Tensor:
        if isinstance(inputs, Tensor | np.ndarray):
            raw = as_batch(inputs, [len(self.features)])
            _warn_of_outliers(self.features, raw, lambda name, row: f"Row {row + 1}: {name!r}")
            return raw
        cells = self._cells(inputs, **options)
        if len(cells.skipped):
            log.warning(
                "%s has no input in lines %s, so they get no answer.",
                cells.origin,
                listing(cells.skipped.tolist()),
            )
        return self._raw(cells)

    def read_support(self, support: Any, **options: Any) -> tuple[Any, Any]:
        if isinstance(support, tuple):
            return super().read_support(support, **options)
        cells, task, targets = self._cells(support, **options), self.task_column, self.targets
        tasks = {name_key(t): t for t in cells.texts(task) if t} if task and task in cells else {}
        if len(tasks) > 1:
            raise InputError(
                f"{cells.origin} has rows of {len(tasks)} tasks ({listing(tasks.values(), 3)}), "
                f"but a predictor serves one. Keep one's rows, or drop {task!r} to pool them."
            )
        if targets[0].kind == "text":
            y = labels_in(cells, targets[0].name)
            is_whole = y != ""
        else:
            y = np.stack([target.raw(cells) for target in targets], 1)
            is_whole = ~np.isnan(y).any(1)
            _warn_of_outliers(targets, torch.from_numpy(y), cells.where)
        if not is_whole.any():
            raise InputError(f"{cells.origin} has no row with a {targets[0].name!r}. Fill some in.")
        if not is_whole.all():
            log.warning(
                "Left out, without a target: lines %s.", listing(cells.lines[~is_whole].tolist())
            )
        return self._raw(cells)[is_whole], y[is_whole]

    def find_inputs(self, paths: Sequence[str]) -> Iterator[tuple[Any, dict[str, list[str]]]]:
        return ((path, {}) for path in paths)

    def encode(self, raw: Tensor) -> Tensor:
        return encode_columns(self.features, raw)

    def encode_targets(self, targets: Tensor) -> Tensor:
        return encode_columns(self.targets, targets.reshape(len(targets), -1))

    def decode(self, outputs: Tensor) -> Tensor:
        columns = enumerate(self.targets)
        return torch.stack([outputs[:, at] * c.scale + c.mean for at, c in columns], 1)

    def example_inputs(self) -> Tensor:
        examples = random_batch([len(self.features)])
        for place, column in enumerate(self.features):
            typical = (column.log_unit or column.scale) * examples[:, place] + column.mean
            examples[:, place] = 0 if column.kind == "text" else typical
        return examples

    def export_warnings(self) -> list[str]:
        coarse = [
            column.name
            for column in (*self.features, *self.targets)
            if np.spacing(np.float32(abs(column.mean))) > column.scale / 1000
        ]
        warning = (
            f"An export works in float32, which rounds {listing(coarse)} by a noticeable part of "
            "their spread, so its answers will differ from the predictor's. Subtract a constant "
            "from those columns, and train again."
        )
        return [warning] if coarse else []

    def _cells(self, source: Any, decimal: str | None = None, **options: Any) -> Cells:
        columns = *self.features, *self.targets
        cells = read_table(source, expected=[column.name for column in columns], **options)
        numeric = [c.name for c in columns if c.kind == "number" and c.name in cells]
        cells.settle_mark(numeric, decimal, self.decimal)
        return cells

    def _raw(self, cells: Cells) -> Tensor:
        raw = raw_columns(self.features, cells)
        if gaps := cells.lines[raw.isnan().any(1).numpy()].tolist():
            log.warning(
                "%s lacks a feature in lines %s. It counts as the training mean, or no category.",
                cells.origin,
                listing(gaps),
            )
        _warn_of_outliers(self.features, raw, cells.where)
        return raw


def _warn_of_outliers(
    columns: Sequence[Column], raw: Tensor, where: Callable[[str, int], str]
) -> None:
    far = torch.stack([c.is_far_outside(x) for c, x in zip(columns, raw.T, strict=True)], 1)
    places = far.any(0).nonzero().flatten().tolist()
    for place in places[:_MOST_OUTLIER_WARNINGS]:
        first, *others = far[:, place].nonzero().flatten().tolist()
        log.warning(
            "Warning: %s is far outside what was trained on%s. Check its value and its unit.",
            where(columns[place].name, first),
            f", as are {len(others)} more in that column" if others else "",
        )
    if rest := [columns[place].name for place in places[_MOST_OUTLIER_WARNINGS:]]:
        log.warning("Warning: %s have such values too.", listing(rest))
