"""Tasks from tensors, or from any torch ``Dataset`` with labels."""

from collections import Counter
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from metalearn.core.errors import InputError, require_choice
from metalearn.core.introspection import show_inherited_arguments
from metalearn.core.names import label_names
from metalearn.core.randomness import seeded_by
from metalearn.core.trees import map_tensors, tensors_in
from metalearn.tasks.classes import ClassTasks
from metalearn.tasks.images.decoding import on_white
from metalearn.tasks.input_format import InputFormat, scale_bytes
from metalearn.tasks.splits import SPLITS, Findings


class Labelled(ClassTasks):
    """Tasks from labelled examples. Whole classes are held out for validation and the test.

    Args:
        data: A tensor or a dict of tensors with a row for each example, or a ``Dataset`` of
            ``(input, label)``. PIL images and uint8 tensors are scaled to run from 0 to 1.
        labels: One for each example. A ``Dataset``'s own are the default.
        splits: The labels of ``"val"`` and ``"test"``, if they are not to be drawn.
        input_format: How a predictor reads files. By default it takes tensors like these.

    Examples:
        >>> tasks = Labelled(torch.randn(200, 8), torch.arange(200) % 20, shots=2)
        >>> tasks.task("train", 0).support_x.shape
        torch.Size([10, 8])
    """

    def __init__(
        self,
        data: Any,
        labels: Any = None,
        *,
        splits: Mapping[str, Any] | None = None,
        input_format: InputFormat | None = None,
        **options: Any,
    ) -> None:
        self._declared_format = input_format
        self._data = torch.as_tensor(data) if isinstance(data, np.ndarray) else data
        self._is_dataset = not isinstance(self._data, Tensor | Mapping)
        if isinstance(data, IterableDataset) or not isinstance(data, Sized):
            raise InputError("data must be tensors, or a Dataset that has a length and an index.")
        if labels is None and not self._is_dataset:
            raise InputError("Tensors need their labels: Labelled(x, y).")
        names = label_names(_labels_in(data) if labels is None else labels)
        lengths = {len(data)} if self._is_dataset else set(map(len, tensors_in(self._data)))
        if lengths != {len(names)}:
            raise InputError(f"There are {len(names)} labels for {sorted(lengths)} examples.")
        self._order = torch.tensor(sorted(range(len(names)), key=names.__getitem__))
        sizes, given = dict(sorted(Counter(names).items())), dict[str, str]()
        for split, members in (splits or {}).items():
            require_choice("A split", split, SPLITS)
            for name in label_names(members):
                require_choice(f"A label of the {split} split", name, sizes)
                if given.setdefault(name, split) != split:
                    raise InputError(f"{name!r} is in two splits. Keep each class to one.")
        super().__init__(sizes, given, Findings(), **options)

    def make_input_format(self) -> InputFormat | None:
        return self._declared_format

    def _has_fixed_examples(self, split: str) -> bool:
        return not self._is_dataset

    def _read_examples(self, numbers: Tensor) -> Any:
        return map_tensors(lambda tensor: scale_bytes(tensor[self._order[numbers]]), self._data)

    def _examples(self, rows: Tensor, split: str, key: int) -> Any:
        if not self._is_dataset:
            return self._read_examples(rows)
        places = self._order[rows]
        with seeded_by(key):  # the data set may augment
            inputs = [_as_tensors(_parts(self._data[place])[0]) for place in places.tolist()]
        try:
            return map_tensors(scale_bytes, default_collate(inputs))
        except (RuntimeError, TypeError) as error:
            raise InputError(
                f"The data set's inputs cannot be stacked ({error}). Give it a transform that "
                "makes tensors of one shape."
            ) from error


def _labels_in(dataset: Any) -> Any:
    stored = getattr(dataset, "targets", None)
    is_as_stored = getattr(dataset, "target_transform", None) is None
    if is_as_stored and isinstance(stored, Sized) and len(stored) == len(dataset):
        return stored
    labels = [_parts(dataset[place])[1] for place in range(len(dataset))]
    if any(label is None for label in labels):
        raise InputError(
            "The data set's items have no labels. Return (input, label), or pass labels."
        )
    return labels


def _parts(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping) and "label" in item:
        return {name: value for name, value in item.items() if name != "label"}, item["label"]
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _as_tensors(item: Any) -> Any:
    if isinstance(item, Image.Image):
        return _pixels_of(item)
    return (
        {name: _as_tensors(value) for name, value in item.items()}
        if isinstance(item, Mapping)
        else item
    )


def _pixels_of(image: Image.Image) -> Tensor:
    from torchvision.transforms.functional import pil_to_tensor  # slow to import

    if image.mode.startswith("I;16"):
        return torch.from_numpy(np.asarray(image, np.float32) / 65535).unsqueeze(0)
    if image.mode in ("P", "PA"):
        # The pixels are places in a palette. They are grey levels only if that is a plain ramp.
        is_grey = image.getpalette() == [level for level in range(256) for _ in "RGB"]
        return pil_to_tensor(on_white(image).convert("L" if is_grey else "RGB"))
    return pil_to_tensor(image.convert("L") if image.mode == "1" else image)


show_inherited_arguments(Labelled)
