"""The input format of tasks that come from no file."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.trees import Batch, map_tensors
from metalearn.tasks.images.format import ImageFormat
from metalearn.tasks.input_format import (
    FoundInputs,
    InputFormat,
    as_batch,
    random_batch,
    scale_bytes,
    stored_as,
)
from metalearn.tasks.source import TaskSource
from metalearn.tasks.tables.cells import Cells
from metalearn.tasks.tables.format import TableFormat
from metalearn.tasks.tables.reading import TableReader, parts_of, table_of

log = logging.getLogger(__name__)


def input_format_of(tasks: TaskSource) -> InputFormat:
    """The format that a source declares, or else plain tensors of its tasks' shape."""
    if (declared := tasks.make_input_format()) is not None:
        if not isinstance(declared, InputFormat):
            raise InputError(
                f"The input format of {type(tasks).__name__} is {declared!r}. It must be an "
                "instance of a subclass of metalearn.tasks.InputFormat."
            )
        return declared
    task = tasks.task("train", 0)
    x, y = task.support_x, task.support_y
    if not (isinstance(x, Tensor) and x.is_floating_point() and isinstance(y, Tensor)):
        return TensorFormat()
    has_pixels = x.ndim == 4 and bool(((x >= 0) & (x <= 1)).all())
    form = TensorFormat(shape=[*x.shape[1:]], target_shape=[*y.shape[1:]], has_pixels=has_pixels)
    return replace(form, has_classes=task.target.reported().has_probabilities)


@stored_as("tensors")
@dataclass(frozen=True, kw_only=True)
class TensorFormat(TableReader):
    """Tensors, as the tasks hold them.

    If the user gives files instead, vectors are read from a table with the columns x and y, or
    x1, x2 and so on, and inputs of shape (1 or 3, height, width) are read from stretched images.

    Args:
        shape: The shape of one input, if it is a single floating-point tensor.
        target_shape: The shape of one target.
        has_classes: Whether the targets are labels, and not values.
        has_pixels: Whether the inputs run from 0 to 1, so that image files can stand for them.
    """

    shape: list[int] | None = None
    target_shape: list[int] | None = None
    has_classes: bool = False
    has_pixels: bool = True

    def read(self, inputs: object, **options: str | None) -> Batch:
        if self.shape is not None and isinstance(inputs, Tensor | np.ndarray):
            return as_batch(inputs, self.shape)
        if self.shape is None and isinstance(inputs, Tensor | np.ndarray | Mapping | tuple):
            raw = torch.as_tensor(inputs) if isinstance(inputs, np.ndarray) else inputs
            return map_tensors(scale_bytes, raw)
        return self._files.encode(self._files.read(inputs, **options))

    def read_batches(self, inputs: object, **options: str | None) -> Iterator[Batch]:
        if isinstance(inputs, list):
            return map(self._files.encode, self._files.read_batches(inputs, **options))
        return super().read_batches(inputs, **options)

    def read_support(self, support: object, **options: str | None) -> tuple[Batch, object]:
        if isinstance(support, tuple):
            return super().read_support(support, **options)
        raw, targets = self._files.read_support(support, **options)
        return self._files.encode(raw), targets

    def open_table(self, source: object, **options: str | None) -> Cells:
        return table_of(self._files, source, **options)

    def open_parts(self, source: Path, **options: str | None) -> Iterator[object]:
        return parts_of(self._files, source, **options)

    def find_inputs(self, paths: Sequence[str]) -> FoundInputs:
        return self._files.find_inputs(paths)

    def encode_targets(self, targets: Tensor) -> Tensor:
        fits = self.target_shape is not None and targets[0].numel() == np.prod(self.target_shape)
        return targets.reshape(len(targets), *self.target_shape or ()) if fits else targets

    def example_inputs(self) -> Tensor | None:
        return None if self.shape is None else random_batch(self.shape)

    @cached_property
    def _files(self) -> InputFormat:
        """The format that reads files as tensors of this shape."""
        shape, target_shape = self.shape or [], self.target_shape
        if len(shape) == 1 and target_shape is not None and len(target_shape) <= 1:
            targets = None if self.has_classes else math.prod(target_shape)
            return TableFormat.of_plain_numbers(shape[0], targets)
        if len(shape) == 3 and shape[0] in (1, 3) and self.has_pixels:
            log.info("Images are stretched to %d by %d pixels, and run from 0 to 1.", *shape[1:])
            return ImageFormat(size=(shape[1], shape[2]), channels=shape[0])
        raise InputError(
            "This model was not trained on files. In Python, give it tensors, and a tuple of "
            "inputs and targets as the support set; or give its tasks an InputFormat."
        )
