"""Listing a user's folders, and unpacking and fetching files safely."""

import hashlib
import http.client
import logging
import os
import pickle
import urllib.request
import zipfile
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from metalearn.core.errors import InputError, first_line
from metalearn.core.files import atomic_write, cache_folder, made_once

log = logging.getLogger(__name__)

_SYSTEM_FILES = (".", "__macosx", "thumbs.db", "desktop.ini", "@eadir")


class Unreadable(Exception):
    """A file cannot be decoded. The message gives the reason in a few words."""


@contextmanager
def required(name: object, noun: str) -> Iterator[None]:
    """Turn ``Unreadable`` into an error, for a file that cannot be left out."""
    try:
        yield
    except Unreadable as error:
        fix = "Check the path" if isinstance(error.__cause__, FileNotFoundError) else "Replace it"
        raise InputError(f"{name} is not a readable {noun} ({error}). {fix}.") from error


def entries_of(folder: Path) -> list[Path]:
    """A folder's files and folders by name, without those that operating systems leave behind."""
    names = sorted(entry.name for entry in folder.iterdir())
    return [folder / name for name in names if not name.lower().startswith(_SYSTEM_FILES)]


def files_in(folder: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    """The files at any depth, in order. A link back to an enclosing folder is not followed."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in entries_of(folder):
        if entry.is_dir():
            yield from files_in(entry, (*above, real))
        else:
            yield entry


#: The decoded values of all files, such as pixels, and a text about each file.
Decoded: TypeAlias = tuple[np.ndarray, list[str]]
_FORMAT = 4
Item = TypeVar("Item")
Result = TypeVar("Result")


def decoded_once(
    group: str, sources: Sequence[object], settings: object, decode: Callable[[], Decoded]
) -> Decoded:
    """Return the result of ``decode``, from the cache while the files and settings are the same."""
    if len(files := [source for source in sources if isinstance(source, Path)]) < len(sources):
        return decode()
    cache = cache_folder() / group / f"{_cache_key(files, settings)}.npz"
    with made_once(cache):
        # A damaged file raises every kind of error, and a changed byte fails the zip's checksum.
        with suppress(Exception), np.load(cache) as stored:
            return stored["pixels"], stored["texts"].tolist()
        log.info("Decoding the files, once, into %s", cache.parent)
        pixels, texts = decode()
        try:
            with atomic_write(cache) as scratch, scratch.open("wb") as file:
                np.savez(file, format=_FORMAT, pixels=pixels, texts=texts)
        except OSError as error:
            log.warning("Not cached (%s). Set METALEARN_CACHE to a writable folder.", error)
        return pixels, texts


def _cache_key(files: Iterable[Path], settings: object) -> str:
    digest = hashlib.sha256(repr((_FORMAT, settings)).encode())
    for file in files:
        digest.update(ascii(file.absolute()).encode())
        with suppress(OSError):
            found = file.stat()
            # A copy can keep the time of modification, but not the time of change.
            digest.update(ascii((found.st_size, found.st_mtime_ns, found.st_ctime_ns)).encode())
    return digest.hexdigest()[:24]


def in_threads(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int
) -> Iterator[Result]:
    """Like ``map``. It works in parts, since a pool would hold a future for every item."""
    with ThreadPoolExecutor(workers) as pool:
        for start in range(0, len(items), 256):
            yield from pool.map(function, items[start : start + 256])


MOST_UNPACKED_BYTES = 2**31
MOST_EXPANSION = 200
_ALWAYS_ALLOWED_BYTES = 2**25


def require_modest_zip(path: Path) -> None:
    """Refuse an archive that would unpack to too much. ``zipfile`` enforces the stated sizes."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
    limit = min(MOST_UNPACKED_BYTES, MOST_EXPANSION * path.stat().st_size)
    if size > max(limit, _ALWAYS_ALLOWED_BYTES):
        raise InputError(
            f"{path} would unpack to {size / 2**20:,.0f} MB, above the limit of "
            f"{MOST_EXPANSION} times its size or {MOST_UNPACKED_BYTES // 2**30} GB. If it is "
            "sound, unpack it yourself, or save a table as CSV."
        )


def read_data_pickle(path: Path) -> object:
    """Load a pickle of plain values and NumPy arrays, and refuse one that would run code."""
    try:
        with path.open("rb") as file:
            return _DataOnly(file, encoding="latin1").load()
    except Exception as error:  # a damaged pickle raises every kind
        raise InputError(
            f"{path} is not a pickle of plain data ({first_line(error)}). Fetch it again, or use "
            "folders of images."
        ) from error


def _plain_dtype(name: str, *flags: object) -> np.dtype:
    dtype = np.dtype(name, *map(bool, flags))
    if dtype.kind not in "biufSU":
        raise pickle.UnpicklingError(f"it holds an array of {dtype}")
    return dtype


def _array(
    data: str | bytes, dtype: np.dtype, shape: tuple[int, ...] = (), order: Literal["C", "F"] = "C"
) -> np.ndarray:
    content = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(content, dtype).reshape(shape, order=order)


#: What a pickle may name, and the harmless function that is called in its place.
_STAND_INS: dict[str, object] = {
    "numpy.dtype": _plain_dtype,
    "numpy.ndarray": None,
    "numpy.core.multiarray._reconstruct": lambda *args: np.empty(0, np.uint8),
    "numpy.core.multiarray.scalar": lambda dtype, data: _array(data, dtype).item(),
    "numpy.core.numeric._frombuffer": _array,
    "_codecs.encode": lambda text, encoding: text.encode("latin1"),
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *factory: defaultdict(list),
    "builtins.list": None,
    "__builtin__.list": None,
}


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        path = f"{module}.{name}".replace("numpy._core.", "numpy.core.")
        if path not in _STAND_INS:
            raise pickle.UnpicklingError(f"it would run {path}")
        return _STAND_INS[path]


def download(url: str, destination: Path, *, md5: str, by_hand: str) -> None:
    """Save ``url`` as ``destination``. ``by_hand`` tells the user what to do if that fails."""
    log.info("Downloading %s", url)
    try:
        with urllib.request.urlopen(url, timeout=30) as reply, atomic_write(destination) as scratch:
            scratch.write_bytes(content := reply.read())
            if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
                is_page = content.lstrip().startswith(b"<")
                got = "a web page" if is_page else f"{len(content)} bytes with the wrong checksum"
                raise InputError(f"{url} gave {got}, so nothing was kept. {by_hand}")
    except (OSError, http.client.HTTPException) as error:
        raise InputError(f"Could not download {url} ({error}). {by_hand}") from error
