"""The input format of tables."""

import logging
from collections.abc import Iterator, Mapping, Sequence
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
from metalearn.tasks.tables.reading import read_table

log = logging.getLogger(__name__)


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
            return as_batch(inputs, [len(self.features)])
        cells = self._cells(inputs, options)
        if len(skipped := np.setdiff1d(np.arange(cells.lines[0], cells.lines[-1]), cells.lines)):
            log.warning(
                "%s has no input in lines %s, so they get no answer.",
                cells.origin,
                listing(skipped.tolist()),
            )
        return self._raw(cells)

    def read_support(self, support: Any, **options: Any) -> tuple[Any, Any]:
        if isinstance(support, tuple):
            return super().read_support(support, **options)
        cells, task, targets = self._cells(support, options), self.task_column, self.targets
        tasks = {name_key(t): t for t in cells.texts(task) if t} if task and task in cells else {}
        if len(tasks) > 1:
            raise InputError(
                f"{cells.origin} has rows of {len(tasks)} tasks ({listing(tasks.values(), 3)}), "
                f"but a predictor serves one. Keep one's rows, or drop {task!r} to pool them."
            )
        if targets[0].kind == "text":
            y = cells.labels(targets[0].name)
            is_whole = y != ""
        else:
            y = np.stack([target.raw(cells) for target in targets], 1)
            is_whole = ~np.isnan(y).any(1)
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

    def _cells(self, source: Any, options: dict[str, Any]) -> Cells:
        columns = *self.features, *self.targets
        cells = read_table(source, expected=[column.name for column in columns], **options)
        cells.used = [c.name for c in columns if c.kind == "number" and c.name in cells]
        cells.trained_mark = self.decimal
        return cells

    def _raw(self, cells: Cells) -> Tensor:
        raw = raw_columns(self.features, cells)
        if gaps := cells.lines[raw.isnan().any(1).numpy()].tolist():
            log.warning(
                "%s lacks a feature in lines %s. It counts as the training mean, or no category.",
                cells.origin,
                listing(gaps),
            )
        return raw
