"""``Images``: tasks from image files."""

import hashlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_choice, require_count, require_number
from metalearn.core.introspection import show_inherited_arguments
from metalearn.core.randomness import seeded_by
from metalearn.tasks.file_tasks import FileTasks
from metalearn.tasks.images.decoding import bit_depth_for, can_read_heic, content_of, opened
from metalearn.tasks.images.format import ImageFormat
from metalearn.tasks.images.store import PixelStore
from metalearn.tasks.source import (
    PrefetchingSource,
    PreprocessingSource,
    keys_of,
    remembering_arguments,
)

log = logging.getLogger(__name__)

Transform: TypeAlias = Callable[[Tensor], Tensor]
_MOST_VIEWS = 1000


@remembering_arguments
class Images(FileTasks, PrefetchingSource, PreprocessingSource):
    """Tasks from image files, of shape (channels, height, width) and from 0 to 1.

    Whole classes are held out for validation and for the test. PNG, JPEG, BMP, GIF, TIFF, WebP,
    AVIF, JPEG 2000 and PNM are read, and HEIC with the extra ``heic``. EXIF rotation is applied,
    what is transparent becomes white, and hidden files are ignored.

    Args:
        root: A folder of class folders, with or without ``train``, ``val`` and ``test`` above them;
            a table with the columns ``path`` and ``label``; or a folder in one of the layouts of
            miniImageNet and CIFAR-FS.
        size: A side, or a height and a width. By default a ``Pretrained`` model's own, with its
            crop and interpolation, or else 32. Taking it from a model costs a second decoding
            of the files, which ``Images(root, **model.preprocessing)`` saves.
        channels: 3 for colour, or 1 for grey.
        crop: Keep this share of the centre, at the shape of ``size``. By default the whole image is
            stretched. An image that has the size already is taken as it is.
        stretch: Take the crop from the stretched image, so that it has the image's own shape.
        interpolation: One of Pillow's, by name. By default ``"bilinear"``.
        bit_depth: How many bits of 16-bit files are in use: 8, 10, 12, 14 or 16. By default the
            least that holds the brightest pixel of the whole set. A predictor refuses an image
            beyond that scale. If training saw no such file, its support set gives the scale.
        augment: For training images: ``"crop"``, ``"flip"``, ``"colour"``, or torchvision
            transforms, which get uint8 tensors and must keep their shape.
        views: Give each training image this many fixed forms, of which the first is not augmented.
            A frozen trunk then runs once for each. By default every draw is augmented anew.
        memory: A set whose pixels take more gigabytes than this is not kept, but streamed.
        legacy: Read the file as runs before format 3 did. Resuming such a run sets it.
    """

    def __init__(
        self,
        root: str | Path,
        *,
        size: int | Sequence[int] | None = None,
        channels: int = 3,
        crop: float | None = None,
        stretch: bool = False,
        interpolation: str | None = None,
        bit_depth: int | None = None,
        augment: Sequence[str | Transform] | Transform | None = None,
        views: int | None = None,
        memory: float = 2.0,
        legacy: bool = False,
        **options: Any,
    ) -> None:
        require_number("memory", memory)
        require_count("views", views, optional=True)
        if views and views > _MOST_VIEWS:
            raise InputError(f"views is above the limit of {_MOST_VIEWS}.", argument="views")
        framing = {"size": size, "crop": crop, "stretch": stretch, "interpolation": interpolation}
        self._given = {k: v for k, v in framing.items() if v is not None and v is not False}
        self._steps: Sequence[Any] = augment if isinstance(augment, list | tuple) else [augment]
        self._views, self._most_bytes = views, memory * 2**30
        # The depth in use is known only when all the files have been examined.
        self._reading: dict[str, object] = {"channels": channels, "bit_depth": 16, "legacy": legacy}
        self._form = ImageFormat.from_settings({"size": 32} | self._given | self._reading)
        super().__init__(root, self._form, (self._form, memory, can_read_heic()), **options)
        depth = bit_depth or bit_depth_for(self._bits)
        self._reading |= {"bit_depth": depth}
        self._set_format({"size": 32})
        if len(self._kept) and (depth == 16 or not any(self._bits)):
            self._store.pixels = self._kept.reshape(-1, *self._form.shape)
        del self._kept

    def prefetch(self, split: str, numbers: Sequence[int], *, seed: int = 0) -> None:
        if self._store.is_streamed:
            coming = [
                each.rows for each in self.draw_episodes(split, keys_of(split, numbers, seed))
            ]
            self._store.prefetch((torch.cat(coming) % len(self._sources)).tolist())

    def make_input_format(self) -> ImageFormat:
        return self._form

    def use_preprocessing(self, preprocessing: Mapping[str, object]) -> None:
        if "size" in preprocessing and "size" not in self._given:
            self._set_format(preprocessing)

    def count_views(self, split: str) -> int | None:
        return self._views if split == "train" and self._augment else 1

    def read_examples(self, numbers: Tensor, key: int | None = None) -> Tensor:
        pixels = torch.from_numpy(self._store[(numbers % len(self._sources)).tolist()])
        if key is not None:
            with seeded_by(key):
                return torch.stack([self._augmented(image) for image in pixels]) / 255
        for image, view in zip(pixels, (numbers // len(self._sources)).tolist(), strict=True):
            if view:
                # Seeded by content, so that a view stays the same, and cached, as the set grows.
                digest = hashlib.sha256(image.numpy().tobytes()).hexdigest()
                with seeded_by(int(digest[:8], 16) + view):
                    image.copy_(self._augmented(image))
        return pixels / 255

    def _set_format(self, defaults: Mapping[str, object]) -> None:
        self._form = ImageFormat.from_settings({**defaults, **self._given, **self._reading})
        height, width = self._form.size
        self._facts.chosen_settings["size"] = height if height == width else [height, width]
        self._augment = [_transform(step, self._form.size) for step in self._steps if step]
        self._store = PixelStore(self._sources, self._form, self._is_large(), self._workers)
        if self._store.is_streamed:
            log.info("The images exceed %g GB, so they are streamed.", self._most_bytes / 2**30)

    def _is_large(self) -> bool:
        return len(self._sources) * math.prod(self._form.shape) > self._most_bytes

    def _examine(self, source: Any) -> tuple[bytes, int, bytes]:
        """One decoding serves both purposes, unless a large JPEG shrinks differently for each."""
        with opened(source, 512) as image, opened(source, self._form.least_side) as other:
            decoded = image if other.size == image.size else other
            content, bits = content_of(image)
            return content, bits, b"" if self._is_large() else self._form.pixels(decoded).tobytes()

    def _augmented(self, image: Tensor) -> Tensor:
        shape = image.shape
        for transform in self._augment:
            image = transform(image)
        if not isinstance(image, Tensor) or (image.shape, image.dtype) != (shape, torch.uint8):
            raise InputError(
                f"augment must return uint8 tensors of shape {tuple(shape)}, as test images are. "
                "Leave resizing to size, and normalising to the model.",
                argument="augment",
            )
        return image


def _transform(step: str | Transform, size: tuple[int, int]) -> Transform:
    if callable(step):
        return step
    from torchvision.transforms import v2  # slow to import

    shape = size[1] / size[0]
    named = {
        "crop": v2.RandomResizedCrop(size, scale=(0.7, 1), ratio=(0.85 * shape, shape / 0.85)),
        "flip": v2.RandomHorizontalFlip(),
        "colour": v2.ColorJitter(0.4, 0.4, 0.4),
    }
    require_choice("augment", step, named)
    return named[step]


show_inherited_arguments(Images)
