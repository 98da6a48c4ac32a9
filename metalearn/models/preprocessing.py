"""Finding the settings with which we prepare an image as a backbone's own processor does."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NotRequired, TypedDict

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.tasks.images.decoding import ImageReader

#: The mean difference, in pixel values from 0 to 1, that rounding and other resamplers explain.
_TOLERANCE = 0.01


class Preprocessing(TypedDict):
    """``preprocessing`` has the arguments of the source of tasks, and is empty for texts."""

    preprocessing: dict[str, Any]
    mean: NotRequired[list[float]]
    std: NotRequired[list[float]]
    is_bgr: NotRequired[bool]


def image_size_in(arguments: Mapping[str, int | list[int]]) -> list[int]:
    return [size] * 2 if isinstance(size := arguments["size"], int) else list(size)


def matching_preprocessing(
    process: Callable[[Image.Image], Tensor], crops: Iterable[float], interpolation: str
) -> Preprocessing:
    """Our settings that give the same input as ``process``, or else an error.

    Processors have too many options to interpret, so this measures what ``process`` does.

    Args:
        process: The model's own function from an image to its input (3, height, width).
        crops: The shares of the centre that it may keep, the likeliest first.
    """
    black, white, red = (
        process(Image.new("RGB", (640, 480), colour)).double().mean((1, 2), keepdim=True)
        for colour in ("black", "white", "red")
    )
    std, is_bgr = 1 / (white - black), bool((red - black).argmax() == 2)
    images = _pattern(640, 480), _pattern(450, 700)
    expected = [((process(image) - black) * std).flip([0] if is_bgr else []) for image in images]
    height, width = expected[0].shape[1:]

    def error_of(framing: dict[str, Any]) -> float:
        reader = ImageReader(size=(height, width), interpolation=interpolation, **framing)
        ours = torch.from_numpy(np.stack([reader.pixels(image) for image in images])) / 255
        return (ours - torch.stack(expected)).abs().mean().item()

    shares = [min(crop, 1.0) for crop in crops]
    framings: list[dict[str, Any]] = [{"crop": None}, *({"crop": share} for share in shares)]
    framings += [{"crop": share, "stretch": True} for share in shares]
    if expected[0].shape != expected[1].shape or not (
        error_of(best := min(framings, key=error_of)) <= _TOLERANCE
    ):
        raise InputError(
            "This model's own processor does more than resize, crop and normalise an image, so "
            "metalearn would give it other inputs than it was trained on. Choose another model, "
            "or prepare the images yourself and use tasks.Labelled with the model's own class."
        )
    size = height if height == width else [height, width]
    arguments = {"size": size, **best, "interpolation": interpolation}
    return Preprocessing(
        preprocessing=arguments, mean=_rounded(-black * std), std=_rounded(std), is_bgr=is_bgr
    )


def _pattern(width: int, height: int) -> Image.Image:
    """Smooth waves, which show a wrong crop but not the details of a resampling filter."""
    x, y = np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, height))
    waves = np.sin(np.stack([7 * x, 6 * y + 1, 4 * (x + y)], axis=2))
    return Image.fromarray((127.5 + 127 * waves).round().astype(np.uint8))


def _rounded(values: Tensor) -> list[float]:
    """Without the processor's rounding errors in float32."""
    return [round(value, 6) + 0.0 for value in values.flatten().tolist()]
