"""From an image file, as people have them, to pixels of one size."""

import importlib.util
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from metalearn.core.errors import (
    InputError,
    first_line,
    require_choice,
    require_count,
    require_flag,
    require_share,
)
from metalearn.tasks.files import Unreadable

Source: TypeAlias = Path | IO[bytes] | np.ndarray | Image.Image

MOST_PIXELS, MOST_SIDE = 175_000_000, 8192
# Pillow knows more formats, but it runs other programs to read some of them.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
_SUFFIXES = ".png .jpg .jpeg .jpe .jfif .bmp .gif .tif .tiff .webp .ppm .pgm .pbm .avif .jp2"
_HEIC_SUFFIXES = (".heic", ".heif", ".hif")
_FILTERS = {member.name.lower(): member for member in Image.Resampling}
_BIT_DEPTHS = (8, 10, 12, 14, 16)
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


def is_image(path: Path) -> bool:
    return path.suffix.lower() in (*_SUFFIXES.split(), *_HEIC_SUFFIXES)


def can_read_heic() -> bool:
    return importlib.util.find_spec("pillow_heif") is not None


@contextmanager
def opened(source: Source, least_side: int) -> Iterator[Image.Image]:
    """Open an image, and turn any failure to open or decode it into ``Unreadable``.

    A large JPEG is decoded at a fraction of its size, down to ``least_side``, which is much faster.
    """
    try:
        if isinstance(source, np.ndarray | Image.Image):
            yield Image.fromarray(source) if isinstance(source, np.ndarray) else source
            return
        with _open_file(source) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (least_side, least_side))
            yield image
    except Image.DecompressionBombError as error:
        raise Unreadable(f"above the limit of {MOST_PIXELS // 10**6} megapixels") from error
    except Exception as error:  # a damaged file raises every kind
        reason = error.strerror if isinstance(error, OSError) else None
        raise Unreadable(reason or first_line(error)) from error


def _open_file(file: Path | IO[bytes]) -> Image.Image:
    if isinstance(file, Path) and file.is_fifo():  # opening it would wait for ever
        raise Unreadable("a pipe")
    Image.init()
    with suppress(UnidentifiedImageError):
        return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    if can_read_heic():
        # Registering the plugin would change what Pillow opens in the whole process.
        with suppress(SyntaxError):
            return importlib.import_module("pillow_heif").HeifImageFile(file)
    elif str(file).lower().endswith(_HEIC_SUFFIXES):
        raise Unreadable("HEIC needs 'pip install pillow-heif'")
    raise Unreadable("not in a known image format")


def bits_used(image: Image.Image) -> int:
    """How many of a 16-bit image's bits its brightest pixel needs; 0 for any other image."""
    # Pillow keeps only the high byte of 16-bit colour, which just its decoder's arguments show.
    is_colour = isinstance(image, ImageFile.ImageFile) and re.search(";16[BLN]", str(image.tile))
    if image.mode.startswith("I"):
        return max(int(np.asarray(image).max()).bit_length(), 1)
    return 8 + int(np.asarray(image.convert("RGB")).max()).bit_length() if is_colour else 0


def bit_depth_for(bits: Iterable[int]) -> int | None:
    """The least usual depth that holds every result of ``bits_used``, if any image has 16 bits."""
    most = min(max(bits, default=0), 16)
    return min(depth for depth in _BIT_DEPTHS if depth >= most) if most else None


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
        bit_depth: How many bits of a 16-bit image are in use, such as a camera's 12. With ``None``
            it is unknown, so an image that uses 12 or fewer is refused.
    """

    size: tuple[int, int]
    channels: int = 3
    crop: float | None = None
    stretch: bool = False
    interpolation: str = "bilinear"
    bit_depth: int | None = None

    def __post_init__(self) -> None:
        for side in self.size:
            require_count("size", side)
        if len(self.size) != 2 or max(self.size) > MOST_SIDE:
            wanted = f"a number, or a height and a width, of at most {MOST_SIDE}"
            raise InputError(f"size must be {wanted}, not {self.size}.", argument="size")
        if self.bit_depth not in (None, *_BIT_DEPTHS):
            raise InputError(f"bit_depth must be one of {_BIT_DEPTHS}.", argument="bit_depth")
        if self.channels not in (1, 3):
            raise InputError("channels must be 1 for grey or 3 for colour.", argument="channels")
        require_flag("stretch", self.stretch)
        if self.crop is not None:
            require_share("crop", self.crop or -1)
        require_choice("interpolation", self.interpolation, _FILTERS)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, *self.size

    @property
    def least_side(self) -> int:
        """How far a JPEG may shrink as it is decoded."""
        return 3 * max(self.size)

    def pixels(self, source: Source) -> np.ndarray:
        """Return uint8 pixels of shape (channels, height, width), or raise ``Unreadable``."""
        with opened(source, self.least_side) as image:
            bits = bits_used(image)
            return self._resized(on_white(self._in_eight_bits(upright(image), bits)))

    def _in_eight_bits(self, image: Image.Image, bits: int) -> Image.Image:
        """Scale a deeper grey image to eight bits. Pillow's own conversion would clip it."""
        is_grey, depth = image.mode.startswith(("I", "F")), self.bit_depth or 16
        if bits and self.bit_depth is None and bits <= 12:
            raise Unreadable(f"it uses {bits} of 16 bits, unlike the model's examples")
        if bits and not is_grey and depth < 16:
            raise Unreadable(f"{depth}-bit colour would lose its levels, so save it with 8 bits")
        if not is_grey:
            return image
        values, white = np.asarray(image, np.float32), 1 if image.mode == "F" else 2**depth - 1
        if not 0 <= values.min() <= values.max() <= white:
            raise Unreadable(f"its values leave the range from 0 to {white}")
        return Image.fromarray((values * (255 / white)).round().astype(np.uint8))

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
            image = image.resize((width, height), _FILTERS[self.interpolation], box)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def content_of(image: Image.Image) -> tuple[bytes, int]:
    """An image's pixels, which are equal for its copies in other formats, and ``bits_used``."""
    bits, image = bits_used(image), on_white(upright(image))
    if is_deep := image.mode.startswith(("I", "F")):
        ImageReader(size=(1, 1), bit_depth=16).pixels(image)  # checks its range
    return image.convert("F" if is_deep else "RGB").tobytes(), bits


def upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. Pillow's ``exif_transpose`` fails if any tag has a wrong type."""
    image.load()  # Pillow turns a TIFF as it loads it, and drops the tag
    tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    tag = tag[0] if isinstance(tag, bytes) and tag else tag
    turn = _TURNS.get(int(tag) if isinstance(tag, str) and tag.isdecimal() else tag)
    return image if turn is None else image.transpose(turn)


def on_white(image: Image.Image) -> Image.Image:
    """Make what is transparent white."""
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
