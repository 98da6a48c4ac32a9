"""From an image file, as people have them, to pixels of one size."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from metalearn.core.errors import (
    InputError,
    first_line,
    require_choice,
    require_count,
    require_share,
)

MOST_PIXELS = 175_000_000
# Pillow knows more, but hands some of those to other programs.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
_SUFFIXES = ".png .jpg .jpeg .jpe .jfif .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .avif .jp2"

# It warns from half our limit on, and threads cannot filter warnings for a block.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class Unreadable(Exception):
    """Says why, in a few words."""


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES.split()


@dataclass(frozen=True, kw_only=True)
class ImageReader:
    """Decodes images and brings them to one size.

    Args:
        size: The height and the width.
        channels: 1 for grey, or 3 for colour.
        crop: Keep this share of the largest central region of ``size``'s shape. With ``None``,
            the whole image is stretched.
        interpolation: The name of one of Pillow's resampling filters.
    """

    size: tuple[int, int]
    channels: int = 3
    crop: float | None = None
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
        if self.crop is not None:
            require_share("crop", self.crop or -1)
        require_choice(
            "interpolation", self.interpolation, [r.name.lower() for r in Image.Resampling]
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, *self.size

    def pixels(self, source: Path | IO[bytes] | np.ndarray | Image.Image) -> np.ndarray:
        """uint8 of shape (channels, height, width)."""
        if isinstance(source, np.ndarray | Image.Image):
            return self._converted(
                Image.fromarray(source) if isinstance(source, np.ndarray) else source
            )
        Image.init()
        try:
            with Image.open(source, formats=[f for f in _FORMATS if f in Image.OPEN]) as image:
                if image.width * image.height > MOST_PIXELS:
                    raise Image.DecompressionBombError
                image.draft(None, (3 * max(self.size),) * 2)  # JPEG decodes smaller much faster
                return self._converted(image)
        except Image.DecompressionBombError as error:
            raise Unreadable(f"above the limit of {MOST_PIXELS // 10**6} megapixels") from error
        except UnidentifiedImageError as error:
            raise Unreadable("not in a known image format") from error
        except (OSError, SyntaxError, ValueError, EOFError) as error:
            raise Unreadable(getattr(error, "strerror", None) or first_line(error)) from error

    def _converted(self, image: Image.Image) -> np.ndarray:
        image = _on_white(_in_eight_bits(ImageOps.exif_transpose(image)))
        image = image.convert("L" if self.channels == 1 else "RGB")
        height, width = self.size
        if image.size != (width, height):
            box = None
            if self.crop is not None:
                zoom = self.crop * min(image.width / width, image.height / height)
                left, top = (
                    max(image.width - zoom * width, 0) / 2,
                    max(image.height - zoom * height, 0) / 2,
                )
                box = left, top, image.width - left, image.height - top
            image = image.resize((width, height), Image.Resampling[self.interpolation.upper()], box)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deeper images to white."""
    if not image.mode.startswith(("I", "F")):
        return image
    values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise Unreadable(f"its values leave the range from 0 to {white}")
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
