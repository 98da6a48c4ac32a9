"""The input format of images."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.tasks.files import files_in
from metalearn.tasks.images.decoding import (
    ImageReader,
    Source,
    Unreadable,
    bit_depth_for,
    bits_used,
    is_image,
    opened,
)
from metalearn.tasks.images.layouts import find_examples
from metalearn.tasks.input_format import (
    Examples,
    FoundInputs,
    ItemFormat,
    as_batch,
    random_batch,
    stored_as,
)
from metalearn.tasks.splits import Findings
from metalearn.tasks.tables.reading import is_frame

_IMAGES_AT_A_TIME = 64


@stored_as("images")
@dataclass(frozen=True, kw_only=True)
class ImageFormat(ImageReader, ItemFormat):
    """Image files or PIL images. A raw input is (channels, height, width), from 0 to 1.

    Args:
        inverted: Whether the model takes 1 minus the pixels.
        legacy: Read a table of images as before format 3, when it was trained.
    """

    inverted: bool = False
    legacy: bool = False

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        return cls(**{**settings, "size": tuple(settings["size"])})

    def settings(self) -> dict[str, object]:
        optional = "stretch", "bit_depth", "legacy"
        return {k: v for k, v in super().settings().items() if v or k not in optional}

    def fitted_to(self, support: object, **options: str | None) -> Self:
        """Take the bit depth from a support set, unless training has already fixed it."""
        inputs = None if self.bit_depth else _listing(support, options, Findings(), self.legacy)[0]
        bits = []
        # An iterator can be read only once, and a bad file is reported when it is read.
        for source in _sources(inputs, Findings()) if isinstance(inputs, Collection | Path) else ():
            with suppress(Unreadable), opened(_located(source), 1) as image:
                bits.append(bits_used(image))
        return replace(self, bit_depth=depth) if (depth := bit_depth_for(bits)) else self

    def read(self, inputs: object, **options: str | None) -> Tensor:
        return torch.cat(list(self.read_batches(inputs)))

    def read_batches(self, inputs: object, **options: str | None) -> Iterator[Tensor]:
        if isinstance(inputs, Tensor | np.ndarray):
            yield as_batch(inputs, self.shape)
            return
        sources = _sources(inputs, findings := Findings())
        findings.report()
        if not sources:
            raise InputError("There are no images to read. Name at least one.")
        for start in range(0, len(sources), _IMAGES_AT_A_TIME):
            yield torch.cat(list(map(self._read_one, sources[start : start + _IMAGES_AT_A_TIME])))

    def list_labelled(self, labelled: object, **options: str | None) -> Examples:
        examples = _listing(labelled, options, findings := Findings(), self.legacy)
        findings.report()
        return examples

    def find_inputs(self, paths: Sequence[str]) -> FoundInputs:
        images = list(map(str, _sources(paths, findings := Findings())))
        findings.report()
        yield images, {"path": images}

    def encode(self, raw: Tensor) -> Tensor:
        return 1 - raw if self.inverted else raw

    def example_inputs(self) -> Tensor:
        return random_batch(self.shape)

    def _read_one(self, source: Source | str | Tensor) -> Tensor:
        if isinstance(source, Tensor):
            return as_batch(source[None], self.shape)
        return torch.tensor(self.pixels_or_error(_located(source), source)[None]) / 255


def _located(source: Source | str) -> Source:
    return Path(source).expanduser() if isinstance(source, str | Path) else source


def _sources(inputs: Any, findings: Findings) -> list[Any]:
    """One image or several as a list, with each folder replaced by its images."""
    if is_frame(inputs):
        raise InputError("This model takes images. Give it the DataFrame's column of paths.")
    if isinstance(inputs, Tensor | np.ndarray):
        return list(torch.as_tensor(inputs))
    sources = list[object]()
    for source in [inputs] if isinstance(inputs, str | Path | Image.Image) else inputs:
        if isinstance(folder := _located(source), Path) and os.path.isdir(folder):  # noqa: PTH112
            files = list(files_in(folder))
            others = (str(file) for file in files if not is_image(file))
            findings.leave_out("files that are not of an image type", *others)
            sources += [file for file in files if is_image(file)]
        else:
            sources.append(source)
    return sources


def _listing(
    support: object, options: Mapping[str, str | None], findings: Findings, legacy: bool
) -> Examples:
    """The images of a support set, not yet read, and their labels."""
    if isinstance(support, tuple) and len(support) == 2:
        return support
    if isinstance(support, Mapping):
        pairs = [(x, label) for label, own in support.items() for x in _sources(own, findings)]
    elif isinstance(support, str | Path):
        root = Path(support).expanduser()
        examples = find_examples(root, findings, options, as_support=True, legacy=legacy)
        pairs = [(example.source, example.label) for example in examples]
    else:
        raise InputError(
            "The support set must be a folder of class folders, the file of a table or, in Python, "
            "a tuple such as (frame['path'], frame['label'])."
        )
    return [image for image, _ in pairs], [label for _, label in pairs]
