"""From an image file, as people have them, to pixels of one size."""

import importlib
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from metalearn.core.errors import (
    InputError,
    first_line,
    listing,
    require_choice,
    require_count,
    require_flag,
    require_share,
)

log = logging.getLogger(__name__)

Source: TypeAlias = Path | IO[bytes] | np.ndarray | Image.Image

MOST_PIXELS = 175_000_000
# Pillow knows more formats, but it runs other programs to read some of them.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000", "HEIF")
_SUFFIXES = ".png .jpg .jpeg .jpe .jfif .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .avif .jp2"
_HEIC_SUFFIXES = (".heic", ".heif", ".hif")
#: What makes an image upright, for each value of its EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Unreadable(Exception):
    """An image cannot be read. The message gives the reason in a few words."""


def is_image(path: Path) -> bool:
    return path.suffix.lower() in (*_SUFFIXES.split(), *_HEIC_SUFFIXES)


@cache
def readable_formats() -> tuple[str, ...]:
    """The formats that Pillow can open here. HEIC needs the optional package pillow-heif."""
    Image.init()
    with suppress(ImportError):
        importlib.import_module("pillow_heif").register_heif_opener()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def warn_of_lost_contrast(names: Sequence[object], peaks: Sequence[int | None]) -> None:
    """Warn if no 16-bit image comes near white, as when the files hold a camera's 12 bits.

    ``peaks`` are the second results of ``ImageReader.pixels_and_peak``.
    """
    deep = {str(name): peak for name, peak in zip(names, peaks, strict=True) if peak is not None}
    if deep and (peak := max(deep.values())) <= 64:
        log.warning(
            "Warning: the 16-bit images %s are nearly black: their brightest pixel becomes %d of "
            "255. If they hold fewer bits, such as 12, scale them so that 65535 is white.",
            listing(deep, 3),
            peak,
        )


@dataclass(frozen=True, kw_only=True)
class ImageReader:
    """Decodes images and brings them to one size.

    Args:
        size: The height and the width.
        channels: 1 for grey, or 3 for colour.
        crop: Keep this share of the largest central region of ``size``'s shape. With ``None``,
            the whole image is stretched.
        stretch: Take the crop from the stretched image, so that it has the image's own shape.
        interpolation: The name of one of Pillow's resampling filters.
    """

    size: tuple[int, int]
    channels: int = 3
    crop: float | None = None
    stretch: bool = False
    interpolation: str = "bilinear"

    def __post_init__(self) -> None:
        if len(self.size) != 2:
            raise InputError(
                f"size must be a number, or a height and a width, not {self.size}.", argument="size"
            )
        for side in self.size:
            require_count("size", side)
        if self.channels not in (1, 3):
            raise InputError(
                f"channels must be 1 for grey or 3 for colour, not {self.channels!r}.",
                argument="channels",
            )
        require_flag("stretch", self.stretch)
        if self.crop is not None:
            require_share("crop", self.crop or -1)
        require_choice(
            "interpolation", self.interpolation, [r.name.lower() for r in Image.Resampling]
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, *self.size

    def pixels(self, source: Source) -> np.ndarray:
        """Return uint8 pixels of shape (channels, height, width), or raise ``Unreadable``."""
        return self.pixels_and_peak(source)[0]

    def pixels_and_peak(self, source: Source) -> tuple[np.ndarray, int | None]:
        """Return ``pixels``, and their highest value if the image has more than eight bits."""
        try:
            if isinstance(source, np.ndarray):
                return self._decoded(Image.fromarray(source))
            if isinstance(source, Image.Image):
                return self._decoded(source)
            if isinstance(source, Path) and source.is_fifo():  # opening it would wait for ever
                raise Unreadable("a pipe")
            with Image.open(source, formats=readable_formats()) as image:
                if image.width * image.height > MOST_PIXELS:
                    raise Image.DecompressionBombError
                image.draft(None, (3 * max(self.size),) * 2)  # JPEG decodes smaller much faster
                return self._decoded(image)
        except Image.DecompressionBombError as error:
            raise Unreadable(f"above the limit of {MOST_PIXELS // 10**6} megapixels") from error
        except UnidentifiedImageError as error:
            if str(source).lower().endswith(_HEIC_SUFFIXES) and "HEIF" not in readable_formats():
                raise Unreadable("HEIC needs 'pip install pillow-heif'") from error
            raise Unreadable("not in a known image format") from error
        except Exception as error:  # a damaged file raises every kind
            raise Unreadable(getattr(error, "strerror", None) or first_line(error)) from error

    def _decoded(self, image: Image.Image) -> tuple[np.ndarray, int | None]:
        # Pillow opens 16-bit colour in an 8-bit mode, so only its decoder's arguments tell.
        decoders = str(getattr(image, "tile", ""))
        is_deep = image.mode.startswith("I") or re.search(";16[BLN]", decoders)
        pixels = self._resized(on_white(_in_eight_bits(_upright(image))))
        return pixels, int(pixels.max()) if is_deep else None

    def _resized(self, image: Image.Image) -> np.ndarray:
        image = image.convert("L" if self.channels == 1 else "RGB")
        height, width = self.size
        if image.size != (width, height):
            box = None
            if self.crop is not None:
                zoom = min(image.width / width, image.height / height)
                whole = image.size if self.stretch else (zoom * width, zoom * height)
                left, top = (
                    max(side - self.crop * kept, 0) / 2
                    for side, kept in zip(image.size, whole, strict=True)
                )
                box = left, top, image.width - left, image.height - top
            image = image.resize((width, height), Image.Resampling[self.interpolation.upper()], box)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _upright(image: Image.Image) -> Image.Image:
    """Unlike ``exif_transpose``, this does not write the tags back, which fails on a wrong type."""
    image.load()  # Pillow turns a TIFF as it loads it, and drops the tag
    tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    tag = tag[0] if isinstance(tag, bytes) and tag else tag
    turn = _TURNS.get(int(tag) if isinstance(tag, str) and tag.isdecimal() else tag)
    return image if turn is None else image.transpose(turn)


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a deeper grey image to eight bits. Pillow's own conversion would clip it to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise Unreadable(f"its values leave the range from 0 to {white}")
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def on_white(image: Image.Image) -> Image.Image:
    """Make what is transparent white."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
