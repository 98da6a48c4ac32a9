"""The input format of images."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.tasks.files import files_in
from metalearn.tasks.images.decoding import ImageReader, Unreadable, is_image, warn_of_lost_contrast
from metalearn.tasks.images.layouts import find_examples
from metalearn.tasks.input_format import ItemFormat, as_batch, random_batch, stored_as
from metalearn.tasks.splits import Findings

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

    def settings(self) -> dict[str, Any]:
        return {k: v for k, v in super().settings().items() if k != "stretch" or v}

    def read(self, inputs: Any, **options: Any) -> Tensor:
        if isinstance(inputs, Tensor | np.ndarray):
            return as_batch(inputs, self.shape)
        if hasattr(inputs, "columns"):
            raise InputError("This model takes images. Give it the DataFrame's column of paths.")
        sources = [inputs] if isinstance(inputs, str | Path | Image.Image) else list(inputs)
        if not sources:
            raise InputError("There are no images to read. Name at least one.")
        (batch,) = self._batches(sources, len(sources))
        return batch

    def read_batches(self, inputs: Any, **options: Any) -> Iterator[Tensor]:
        if isinstance(inputs := self._files_of_folder(inputs), list) and inputs:
            return self._batches(inputs, _IMAGES_AT_A_TIME)
        return super().read_batches(inputs)

    def read_support(self, support: Any, **options: Any) -> tuple[Any, Any]:
        if isinstance(support, Mapping):
            if not (groups := [self.read(self._files_of_folder(x)) for x in support.values()]):
                raise InputError("The support set is empty. Give images of two or more classes.")
            labels = [label for label, group in zip(support, groups, strict=True) for _ in group]
            return torch.cat(groups), labels
        if hasattr(support, "columns"):
            raise InputError(
                "For images, give a table by its file, or give (frame['path'], frame['label'])."
            )
        if not isinstance(support, str | Path):
            return super().read_support(support)
        sources, labels = self.list_labelled(support, **options) or ([], [])
        return self.read(sources), labels

    def list_labelled(self, labelled: Any, **options: Any) -> tuple[Any, Any] | None:
        if not isinstance(labelled, str | Path):
            return None
        findings = Findings()
        options.pop("decimal", None)  # a list of images has no numbers
        examples = find_examples(Path(labelled).expanduser(), findings, as_support=True, **options)
        findings.report()
        return [example.source for example in examples], [example.label for example in examples]

    def find_inputs(self, paths: Sequence[str]) -> Iterator[tuple[Any, dict[str, list[str]]]]:
        findings, images = Findings(), []
        for path in paths:
            if not Path(path).is_dir():
                images.append(path)
                continue
            for file in files_in(Path(path)):
                if is_image(file):
                    images.append(str(file))
                else:
                    findings.leave_out("files that are not of an image type", str(file))
        findings.report()
        yield images, {"path": images}

    def encode(self, raw: Tensor) -> Tensor:
        return 1 - raw if self.inverted else raw

    def example_inputs(self) -> Tensor:
        return random_batch(self.shape)

    def _files_of_folder(self, inputs: Any) -> Any:
        if isinstance(inputs, str | Path) and (folder := Path(inputs).expanduser()).is_dir():
            return next(self.find_inputs([str(folder)]))[0]
        return inputs

    def _batches(self, sources: list[Any], size: int) -> Iterator[Tensor]:
        peaks: list[int | None] = []
        for start in range(0, len(sources), size):
            pixels, more = zip(*map(self._read_one, sources[start : start + size]), strict=True)
            peaks += more
            yield torch.from_numpy(np.stack(pixels)) / 255
        warn_of_lost_contrast(sources, peaks)

    def _read_one(self, source: Any) -> tuple[np.ndarray, int | None]:
        image = Path(source).expanduser() if isinstance(source, str) else source
        try:
            return self.pixels_and_peak(image)
        except Unreadable as error:
            raise InputError(
                f"{source} is not a readable image ({error}). Fix or remove it."
            ) from error
