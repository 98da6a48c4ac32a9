"""``Images``: tasks from image files."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing, require_choice, require_count, require_number
from metalearn.core.introspection import show_inherited_arguments
from metalearn.core.randomness import seeded_by
from metalearn.core.wording import setting
from metalearn.tasks.classes import ClassTasks
from metalearn.tasks.images.decoding import warn_of_lost_contrast
from metalearn.tasks.images.format import ImageFormat
from metalearn.tasks.images.layouts import Example, find_examples
from metalearn.tasks.images.store import PixelStore
from metalearn.tasks.source import (
    DataFacts,
    PrefetchingSource,
    PreprocessingSource,
    keys_of,
    uniform,
)
from metalearn.tasks.splits import Findings, warn_of_copies

Transform: TypeAlias = Callable[[Tensor], Tensor]


class Images(ClassTasks, PrefetchingSource, PreprocessingSource):
    """Tasks from image files, of shape (channels, height, width) and from 0 to 1.

    Whole classes are held out for validation and for the test.

    Args:
        root: A folder of class folders, with or without ``train``, ``val`` and ``test`` above them;
            a table with the columns ``path`` and ``label``; or a folder in one of the layouts of
            miniImageNet and CIFAR-FS.
        size: A side, or a height and a width. By default a ``Pretrained`` model's own, with its
            crop and interpolation, or else 32.
        channels: 3 for colour, or 1 for grey.
        crop: Keep this share of the centre, at the shape of ``size``. By default the whole image is
            stretched. An image that has the size already is taken as it is.
        stretch: Take the crop from the stretched image, so that it has the image's own shape.
        interpolation: One of Pillow's, by name. By default ``"bilinear"``.
        augment: For training images: ``"crop"``, ``"flip"``, ``"colour"``, or torchvision
            transforms, which get uint8 tensors and must keep their shape.
        views: Give each training image this many fixed forms, of which the first is not augmented.
            A frozen trunk then runs once for each. By default every draw is augmented anew.
        split: ``"given"`` follows the splits that the data has; ``"random"`` pools them.
        memory: A set whose pixels take more gigabytes than this is not kept, but streamed.
        workers: Threads that read images.
        encoding: A text file's encoding, if it is not UTF-8, UTF-16 or Windows-1252.
        sheet: A workbook's sheet, if several have the columns.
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
        augment: Sequence[str | Transform] | Transform | None = None,
        views: int | None = None,
        split: str = "given",
        memory: float = 2.0,
        workers: int = 4,
        encoding: str | None = None,
        sheet: str | None = None,
        **options: Any,
    ) -> None:
        require_choice("split", split, ("given", "random"))
        require_number("memory", memory)
        require_count("workers", workers)
        if views is not None:
            require_count("views", views)
        framing = {"size": size, "crop": crop, "stretch": stretch, "interpolation": interpolation}
        self._given = {name: value for name, value in framing.items() if value}
        self._steps = augment if isinstance(augment, list | tuple) else [augment]
        self._channels, self._views, self._storing = channels, views, (memory, workers)
        self._set_format(framing)
        findings = Findings()
        examples = find_examples(Path(root).expanduser(), findings, encoding=encoding, sheet=sheet)
        given = _given_splits(examples) if split == "given" else {}
        self._sources = [example.source for example in examples]
        self._store = PixelStore(self._sources, self._form, *self._storing)
        for example, fault in zip(examples, self._store.faults, strict=True):
            if fault:
                findings.leave_out("unreadable images", f"{example.name} ({fault})")
        sound = [row for row, fault in enumerate(self._store.faults) if not fault]
        self._rows = torch.tensor(sound, dtype=torch.long)
        # The digest covers only what stays the same when the data set is copied or moved.
        facts = [(*examples[row][:2], self._store.checksums[row]) for row in sound]
        self._digest = hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
        if self._store.is_streamed:
            findings.lines.append(
                f"The images exceed {memory} GB, so {workers} workers stream them."
            )
        sizes = Counter(examples[row].label for row in sound)
        super().__init__(sizes, given, findings, **options)
        warn_of_lost_contrast([example.name for example in examples], self._store.peaks)
        split_of = {label: split for split, labels in self._splits.items() for label in labels}
        used = [(examples[row], self._store.digests[row]) for row in sound]
        warn_of_copies(
            ((e.name, split_of[e.label], d) for e, d in used if e.label in split_of), "images"
        )

    def prefetch(self, split: str, numbers: Sequence[int], *, seed: int = 0) -> None:
        if self._store.is_streamed:
            rows = torch.cat(self._rows_of(split, keys_of(split, numbers, seed)))
            self._store.prefetch(self._rows[rows].tolist())

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"content": self._digest}

    def use_preprocessing(self, preprocessing: Mapping[str, Any]) -> None:
        if "size" in preprocessing and "size" not in self._given:
            before = self._form
            self._set_format({**preprocessing, **self._given})
            if self._form != before:
                self._store = PixelStore(self._sources, self._form, *self._storing)

    def _has_fixed_examples(self, split: str) -> bool:
        return split != "train" or not self._augment or self._views is not None

    def _count_examples(self) -> int:
        return len(self._rows) * ((self._views or 1) if self._augment else 1)

    def _number_examples(self, rows: Tensor, split: str, key: int) -> Tensor:
        if split != "train" or not self._augment:
            return rows
        views = uniform(torch.tensor([key]), 2, len(rows))[0] * (self._views or 1)
        return rows + len(self._rows) * torch.from_numpy(views).long()

    def _read_examples(self, numbers: Tensor) -> Tensor:
        rows, views = self._rows[numbers % len(self._rows)].tolist(), numbers // len(self._rows)
        pixels = torch.from_numpy(self._store[rows])
        for place in views.nonzero().flatten().tolist():
            # By content, so that a view stays the same, and stays cached, as the data set grows.
            with seeded_by(int(self._store.digests[rows[place]][:8], 16) + int(views[place])):
                pixels[place] = self._augmented(pixels[place])
        return pixels / 255

    def _examples(self, rows: Tensor, split: str, key: int) -> Tensor:
        if self._has_fixed_examples(split):
            return super()._examples(rows, split, key)
        pixels = torch.from_numpy(self._store[self._rows[rows].tolist()])
        with seeded_by(key):
            return torch.stack([self._augmented(image) for image in pixels]) / 255

    def _set_format(self, framing: Mapping[str, Any]) -> None:
        size = 32 if framing["size"] is None else framing["size"]
        sides: Any = tuple(size) if isinstance(size, list | tuple) else (size, size)
        settings = {name: value for name, value in framing.items() if value is not None}
        self._form = ImageFormat(**settings | {"size": sides}, channels=self._channels)
        self._augment = [_transform(step, sides) for step in self._steps if step is not None]

    def _augmented(self, image: Tensor) -> Tensor:
        shape = image.shape
        for transform in self._augment:
            image = transform(image)
        if getattr(image, "shape", None) != shape or image.dtype != torch.uint8:
            raise InputError(
                f"augment must return uint8 tensors of shape {tuple(shape)}, as test images are. "
                "Leave resizing to size, and normalising to the model.",
                argument="augment",
            )
        return image

    def make_input_format(self) -> ImageFormat:
        return self._form

    def facts(self) -> DataFacts:
        height, width = self._form.size
        size = height if height == width else [height, width]
        facts = super().facts()
        return replace(facts, chosen_settings=facts.chosen_settings | {"size": size})


def _transform(step: Any, size: tuple[int, int]) -> Transform:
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


def _given_splits(examples: Sequence[Example]) -> dict[str, str]:
    splits: dict[str, set[str]] = defaultdict(set)
    for example in examples:
        if example.split is not None:
            splits[example.label].add(example.split)
    if shared := [label for label, found in splits.items() if len(found) > 1]:
        raise InputError(
            f"{listing(shared, 3)} are in more than one split, but few-shot tests need classes "
            f"that were never trained on. Set {setting('data.split', 'random')} to pool the "
            "images and hold out whole classes."
        )
    return {label: found.pop() for label, found in splits.items()}


show_inherited_arguments(Images)
