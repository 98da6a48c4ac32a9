"""Tasks from tensors, or from any torch ``Dataset`` with labels."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, default_collate

from metalearn.core.errors import InputError, require_choice
from metalearn.core.introspection import show_inherited_arguments
from metalearn.core.names import label_names
from metalearn.core.randomness import seeded_by
from metalearn.core.targets.labels import names_of, read_labels
from metalearn.core.trees import Batch, map_tensors, rows_of, tensors_in
from metalearn.tasks.classes import ClassTasks
from metalearn.tasks.copies import digest_of
from metalearn.tasks.images.decoding import on_white
from metalearn.tasks.input_format import InputFormat, scale_bytes
from metalearn.tasks.source import remembering_arguments
from metalearn.tasks.splits import SPLITS, Findings, one_for_each


@remembering_arguments
class Labelled(ClassTasks):
    """Tasks from labelled examples. Whole classes are held out for validation and the test.

    Args:
        data: A tensor or a dict of tensors with a row for each example, or a ``Dataset`` of
            ``(input, label)``. PIL images and uint8 tensors are scaled to run from 0 to 1.
        labels: One for each example; or for several labels a list for each, or a matrix of 0 and 1.
            A ``Dataset``'s own are the default.
        splits: The labels of ``"val"`` and ``"test"``, if they are not to be drawn.
        input_format: How a predictor reads files. By default it takes tensors like these.

    Examples:
        >>> tasks = Labelled(torch.randn(200, 8), torch.arange(200) % 20, shots=2)
        >>> tasks.task("train", 0).support_x.shape
        torch.Size([10, 8])
    """

    def __init__(
        self,
        data: Tensor | np.ndarray | Mapping[str, Tensor] | Dataset | Sequence[object],
        labels: Iterable[object] | None = None,
        *,
        splits: Mapping[str, Iterable[object]] | None = None,
        input_format: InputFormat | None = None,
        **options: Any,
    ) -> None:
        self._declared_format = input_format
        self._data: Any = torch.as_tensor(data) if isinstance(data, np.ndarray) else data
        self._is_dataset = not isinstance(self._data, Tensor | Mapping)
        if isinstance(data, IterableDataset) or not isinstance(data, Sized):
            raise InputError("data must be tensors, or a Dataset that has a length and an index.")
        if labels is None and not self._is_dataset:
            raise InputError("Tensors need their labels: Labelled(x, y).")
        labels = _labels_in(data) if labels is None else labels
        names = read_labels(labels, options.get("label_separator"))
        lengths = {len(data)} if self._is_dataset else set(map(len, tensors_in(self._data)))
        if lengths != {len(names)}:
            raise InputError(f"There are {len(names)} labels for {sorted(lengths)} examples.")
        classes = {name for own in names for name in names_of(own)}
        claims = [(n, split) for split, own in (splits or {}).items() for n in label_names(own)]
        for name, split in claims:
            require_choice("A split", split, SPLITS)
            require_choice(f"A label of the {split} split", name, classes)
        given = one_for_each(claims, "split", "Keep each class to one")
        contents = ((f"example {n}", self._content_of(n)) for n in range(len(names)))
        super().__init__(names, contents, given, Findings(), **options)

    def make_input_format(self) -> InputFormat | None:
        return self._declared_format

    def _content_of(self, number: int) -> bytes:
        # With the same key, a data set that augments its examples changes copies alike.
        return digest_of(self.read_examples(torch.tensor([number]), 0))

    def count_views(self, split: str) -> int | None:
        return None if self._is_dataset else 1

    def read_examples(self, numbers: Tensor, key: int | None = None) -> Batch:
        if not self._is_dataset:
            return map_tensors(scale_bytes, rows_of(self._data, numbers))
        with seeded_by(key or 0):  # the data set may augment
            inputs = [_as_tensors(_parts(self._data[number])[0]) for number in numbers.tolist()]
        try:
            return map_tensors(scale_bytes, default_collate(inputs))
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"The data set's inputs cannot be stacked ({error}). Give it a transform that "
                "makes tensors of one shape."
            ) from error


def _labels_in(dataset: Any) -> Iterable[object]:
    """torchvision's data sets list their labels in ``targets``, which saves reading the items."""
    stored = getattr(dataset, "targets", None)
    is_as_stored = getattr(dataset, "target_transform", None) is None
    if is_as_stored and isinstance(stored, Collection) and len(stored) == len(dataset):
        return stored
    labels = [_parts(dataset[place])[1] for place in range(len(dataset))]
    if any(label is None for label in labels):
        raise InputError("The data set has no labels. Return (input, label), or pass labels.")
    return labels


def _parts(item: object) -> tuple[object, object]:
    """An item's input, and its label if it has one."""
    if isinstance(item, Mapping) and "label" in item:
        return {name: value for name, value in item.items() if name != "label"}, item["label"]
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _as_tensors(image: object) -> object:
    """Turn a PIL image, or those in a dict, into pixels."""
    if isinstance(image, Mapping):
        return {name: _as_tensors(value) for name, value in image.items()}
    if not isinstance(image, Image.Image):
        return image
    from torchvision.transforms.functional import pil_to_tensor  # slow to import

    if image.mode.startswith("I;16"):
        return torch.from_numpy(np.asarray(image, np.float32) / 65535).unsqueeze(0)
    if image.mode in ("P", "PA"):
        # The pixels are places in a palette. They are grey levels only if that is a plain ramp.
        is_grey = image.getpalette() == [level for level in range(256) for _ in "RGB"]
        return pil_to_tensor(on_white(image).convert("L" if is_grey else "RGB"))
    return pil_to_tensor(image.convert("L") if image.mode == "1" else image)


show_inherited_arguments(Labelled)
