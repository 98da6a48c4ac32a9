"""The input format of images."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing
from metalearn.tasks.files import read_data_pickle, required
from metalearn.tasks.images.decoding import (
    ImageReader,
    Source,
    Unreadable,
    bit_depth_for,
    bits_used,
    is_image,
    opened,
)
from metalearn.tasks.input_format import as_batch, random_batch, stored_as
from metalearn.tasks.layouts import Example, FileFormat, FileKind, Layout, as_path

_IMAGES_AT_A_TIME = 64


def _pickled(file: Path, split: str | None) -> Iterator[Example]:
    content = read_data_pickle(file)
    try:
        if not isinstance(content, dict):
            raise TypeError("it is not a dict")
        if "image_data" in content:
            images = np.asarray(content["image_data"])
            rows = [(str(c), row) for c, own in content["class_dict"].items() for row in own]
        else:
            # Some of these files number the classes of each split from 0.
            images = np.asarray(content["data"])
            rows = [(f"{split}/{label}", row) for row, label in enumerate(content["labels"])]
        if images.dtype != np.uint8 or images.ndim != 4 or images.shape[-1] != 3:
            raise TypeError(f"the images are {images.dtype} of shape {images.shape}")
        if sorted(row for _, row in rows) != list(range(len(images))):
            raise TypeError(f"there are {len(rows)} labels for {len(images)} images")
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        found = listing(content) if isinstance(content, dict) else type(content).__name__
        raise InputError(
            f"{file} holds {found} ({error}). It needs image_data and class_dict, or data and "
            "labels, with uint8 images of shape (count, height, width, 3)."
        ) from error
    return (Example(label, f"{file.name}:{row:08}", split, images[row]) for label, row in rows)


@stored_as("images")
@dataclass(frozen=True, kw_only=True)
class ImageFormat(ImageReader, FileFormat):
    """Image files or PIL images. A raw input is (channels, height, width), from 0 to 1.

    Args:
        inverted: Whether the model takes 1 minus the pixels.
        legacy: Read a table of images as before format 3, when it was trained.
    """

    file_kind: ClassVar[FileKind] = FileKind("image", is_image, "images", _pickled)
    inverted: bool = False
    legacy: bool = False

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        sides = size if isinstance(size := settings["size"], list | tuple) else (size, size)
        return cls(**{**settings, "size": tuple(sides)})

    def fitted_to(self, support: object, **options: str | None) -> Self:
        """Take the bit depth from a support set, unless training has already fixed it."""
        layout, bits = Layout(self, options), []
        inputs = None if self.bit_depth else layout.support_set(support)[0]
        # An iterator can be read only once, and a bad file is reported when it is read.
        for source in layout.sources(inputs) if isinstance(inputs, Collection | Path) else ():
            with suppress(Unreadable), opened(as_path(source), 1) as image:
                bits.append(bits_used(image))
        return replace(self, bit_depth=depth) if (depth := bit_depth_for(bits)) else self

    def read(self, inputs: object, **options: str | None) -> Tensor:
        return torch.cat(list(self.read_batches(inputs)))

    def read_batches(self, inputs: object, **options: str | None) -> Iterator[Tensor]:
        if isinstance(inputs, Tensor | np.ndarray):
            yield as_batch(inputs, self.shape)
            return
        sources = self._sources(inputs)
        for start in range(0, len(sources), _IMAGES_AT_A_TIME):
            yield torch.cat(list(map(self._read_one, sources[start : start + _IMAGES_AT_A_TIME])))

    def encode(self, raw: Tensor) -> Tensor:
        return 1 - raw if self.inverted else raw

    def example_inputs(self) -> Tensor:
        return random_batch(self.shape)

    def _read_one(self, source: Source | str | Tensor) -> Tensor:
        if isinstance(source, Tensor):
            return as_batch(source[None], self.shape)
        with required(source, "image"):
            return torch.tensor(self.pixels(as_path(source))[None]) / 255
