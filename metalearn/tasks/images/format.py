"""The input format of images."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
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
    """

    inverted: bool = False

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        return cls(**{**settings, "size": tuple(settings["size"])})

    def settings(self) -> dict[str, object]:
        return {
            k: v for k, v in super().settings().items() if v or k not in ("stretch", "bit_depth")
        }

    def fitted_to(self, support: object, **options: str | None) -> Self:
        """Take the bit depth from a support set, unless training has already fixed it."""
        bits = []
        for source in () if self.bit_depth else _sources(_listing(support, options, Findings())[0]):
            with suppress(Unreadable), opened(_located(source), 1) as image:  # ``read`` reports it
                bits.append(bits_used(image))
        return replace(self, bit_depth=depth) if (depth := bit_depth_for(bits)) else self

    def read(self, inputs: object, **options: str | None) -> Tensor:
        return torch.cat(list(self.read_batches(inputs)))

    def read_batches(self, inputs: object, **options: str | None) -> Iterator[Tensor]:
        if isinstance(inputs, Tensor | np.ndarray):
            yield as_batch(inputs, self.shape)
            return
        if not (sources := _sources(inputs)):
            raise InputError("There are no images to read. Name at least one.")
        for start in range(0, len(sources), _IMAGES_AT_A_TIME):
            part = sources[start : start + _IMAGES_AT_A_TIME]
            yield (
                torch.from_numpy(np.stack([self.pixels_or_error(_located(s), s) for s in part]))
                / 255
            )

    def read_support(
        self, support: object, **options: str | None
    ) -> tuple[Tensor, Iterable[object]]:
        if isinstance(support, Mapping) and support:  # its values may be tensors
            groups = [self.read(images) for images in support.values()]
            labels = [label for label, group in zip(support, groups, strict=True) for _ in group]
            return torch.cat(groups), labels
        sources, given = _listing(support, options, findings := Findings())
        findings.report()
        return self.read(sources), given

    def list_labelled(self, labelled: object, **options: str | None) -> Examples | None:
        if not isinstance(labelled, str | Path):
            return None
        examples = _listing(labelled, options, findings := Findings())
        findings.report()
        return examples

    def find_inputs(self, paths: Sequence[str]) -> FoundInputs:
        images = [str(image) for image in _sources(paths)]
        yield images, {"path": images}

    def encode(self, raw: Tensor) -> Tensor:
        return 1 - raw if self.inverted else raw

    def example_inputs(self) -> Tensor:
        return random_batch(self.shape)


def _located(source: Source | str) -> Source:
    return Path(source).expanduser() if isinstance(source, str | Path) else source


def _sources(inputs: object) -> list[Source | str]:
    """One image or several as a list, with each folder replaced by its images."""
    if is_frame(inputs):
        raise InputError("This model takes images. Give it the DataFrame's column of paths.")
    findings, sources = Findings(), list[Source | str]()
    several: Iterable[Any] = (
        inputs if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    )
    for source in several:
        if isinstance(folder := _located(source), Path) and os.path.isdir(folder):  # noqa: PTH112
            files = list(files_in(folder))
            others = (str(file) for file in files if not is_image(file))
            findings.leave_out("files that are not of an image type", *others)
            sources += [file for file in files if is_image(file)]
        else:
            sources.append(source)
    findings.report()
    return sources


def _listing(support: object, options: Mapping[str, str | None], findings: Findings) -> Examples:
    """The images of a support set, not yet read, and their labels."""
    if isinstance(support, tuple) and len(support) == 2:
        return support
    if isinstance(support, Mapping):
        pairs = [(image, label) for label, own in support.items() for image in _sources(own)]
    elif isinstance(support, str | Path):
        how = {name: options.get(name) for name in ("encoding", "sheet")}
        examples = find_examples(Path(support).expanduser(), findings, as_support=True, **how)
        pairs = [(example.source, example.label) for example in examples]
    else:
        raise InputError(
            "The support set must be a folder of class folders, the file of a table or, in Python, "
            "a tuple such as (frame['path'], frame['label'])."
        )
    return [image for image, _ in pairs], [label for _, label in pairs]
