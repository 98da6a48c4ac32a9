"""Omniglot's files: finding, decoding and caching them, and the three ways to split them."""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from metalearn.core.errors import InputError
from metalearn.core.files import cache_folder, made_once
from metalearn.core.wording import setting
from metalearn.tasks.files import (
    Decoded,
    decoded_once,
    download,
    files_in,
    require_modest_zip,
    required,
)
from metalearn.tasks.images.format import ImageFormat

FORMAT = ImageFormat(size=(28, 28), channels=1, interpolation="lanczos", inverted=True)
PARTS = ("images_background", "images_evaluation")


def load_drawings(root: Path, *, may_download: bool) -> Decoded:
    """uint8 images of light ink on black, and each one's ``PART/ALPHABET/CHARACTER/FILE``."""
    if root.is_file():
        raise InputError(f"{root} is a file. Give the folder that holds Omniglot's two parts.")
    with made_once(cache_folder() / "omniglot" / "download"):
        places = [_locate(root, part, may_download) for part in PARTS]
    files = [file for place in places for file in (files_in(place) if place.is_dir() else [place])]
    return decoded_once("omniglot", files, FORMAT, lambda: _decode_all(places))


def _locate(root: Path, part: str, may_download: bool) -> Path:
    for folder in (root, root / "omniglot-py"):
        # The archive comes first: unpacking it may have been cut short.
        for place in (folder / f"{part}.zip", folder / part):
            if place.exists():
                return place
    by_hand = (
        f"Put {PARTS[0]}.zip and {PARTS[1]}.zip, from the python folder of "
        f"https://github.com/brendenlake/omniglot, in {root}, or point {setting('data.root')} at "
        "them."
    )
    if not may_download:
        raise InputError(f"There is no {part} in {root}. {by_hand}")
    from torchvision.datasets import Omniglot  # slow to import, and seldom needed

    url = f"{Omniglot.download_url_prefix}/{part}.zip"
    download(url, root / f"{part}.zip", md5=Omniglot.zips_md5[part], by_hand=by_hand)
    return root / f"{part}.zip"


def _is_drawing(name: str) -> bool:
    is_litter = any(part.startswith((".", "__MACOSX")) for part in name.split("/"))
    return name.lower().endswith(".png") and name.count("/") >= 2 and not is_litter


def _decode_all(places: list[Path]) -> Decoded:
    drawings: dict[str, tuple[str, np.ndarray]] = {}
    for part, place in zip(PARTS, places, strict=True):
        before = len(drawings)
        for name, content in _contents(place):
            if (key := "/".join(name.split("/")[-3:])) in drawings:
                raise InputError(f"{place} holds {key}, which was found before. Remove one copy.")
            with required(f"{name} in {place}", "image"):
                drawings[key] = part, 255 - FORMAT.pixels(io.BytesIO(content))[0]
        if len(drawings) == before:
            raise InputError(f"{place} holds no ALPHABET/CHARACTER/*.png. Fetch it again.")
    keys = sorted(drawings)
    return np.stack([drawings[k][1] for k in keys]), [f"{drawings[k][0]}/{k}" for k in keys]


def _contents(place: Path) -> Iterator[tuple[str, bytes]]:
    if place.is_dir():
        names = (file.relative_to(place).as_posix() for file in files_in(place))
        yield from ((name, (place / name).read_bytes()) for name in names if _is_drawing(name))
        return
    try:
        require_modest_zip(place)
        with zipfile.ZipFile(place) as archive:
            for member in archive.namelist():
                if _is_drawing(name := member.replace("\\", "/")):
                    yield name, archive.read(member)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise InputError(
            f"{place} is not a whole zip file ({error}). Delete it and fetch it again."
        ) from error


SPLIT_KINDS = ("vinyals", "lake", "random")
CHARACTER_COUNT = 1623

_VINYALS_VAL = ("Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)")
#: The test has the evaluation characters from this one on, in alphabetical order.
_VINYALS_TEST = "Gurmukhi/character42"


def split_characters(paths: list[str], kind: str, seed: int) -> dict[str, list[str]]:
    """``paths`` are those from ``load_drawings``."""
    parts = {character_of(path): path.partition("/")[0] for path in paths}
    names, test = set(parts), {name for name, part in parts.items() if part == PARTS[1]}
    if kind == "random":
        order = _shuffled(names, seed)
        val_from, test_from = (round(len(names) * n / CHARACTER_COUNT) for n in (1100, 1200))
        val, test = set(order[val_from:test_from]), set(order[test_from:])
    elif kind == "lake":
        alphabets = _shuffled(set(map(alphabet_of, names - test)), seed)
        val = {n for n in names if alphabet_of(n) in alphabets[: max(1, len(alphabets) // 6)]}
    else:
        val = {name for name in names if alphabet_of(name) in _VINYALS_VAL}
        test = {name for name in test if name >= _VINYALS_TEST}
        if lacking := sorted({*_VINYALS_VAL, _VINYALS_TEST} - set(map(alphabet_of, val)) - test):
            raise InputError(
                f"The vinyals split needs {lacking[0]}, which this copy of Omniglot lacks. Fetch "
                "it again, or choose the split 'lake' or 'random'."
            )
    return {"train": sorted(names - val - test), "val": sorted(val), "test": sorted(test)}


def character_of(path: str) -> str:
    return "/".join(path.split("/")[1:3])


def alphabet_of(character: str) -> str:
    return character.partition("/")[0]


def _shuffled(names: Iterable[str], seed: int) -> list[str]:
    """Sorting by a hash gives the same order on every machine and with every library version."""
    return sorted(names, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())
