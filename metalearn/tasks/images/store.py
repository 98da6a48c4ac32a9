"""The pixels of a data set: in memory and cached on disk, or read from their files when needed."""

import hashlib
import logging
import zipfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

import numpy as np

from metalearn.core.errors import InputError
from metalearn.core.files import atomic_write, cache_folder, made_once
from metalearn.tasks.images.decoding import ImageReader, Unreadable, readable_formats

log = logging.getLogger(__name__)

#: The pixels of all images, and a text about each.
Decoded: TypeAlias = tuple[np.ndarray, list[str]]
_FORMAT = 3


def decoded_once(
    group: str, files: Iterable[Path], settings: object, decode: Callable[[], Decoded]
) -> Decoded:
    cache = cache_folder() / group / f"{_fingerprint(files, settings)}.npz"
    with made_once(cache):
        damage = OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile
        with suppress(*damage), np.load(cache) as stored:
            return stored["pixels"], stored["texts"].tolist()
        log.info("Decoding the images, once, into %s", cache.parent)
        pixels, texts = decode()
        try:
            with atomic_write(cache) as scratch, scratch.open("wb") as file:
                np.savez(file, format=_FORMAT, pixels=pixels, texts=texts)
        except OSError as error:
            log.warning(
                "They are not cached (%s). Set METALEARN_CACHE to a writable folder.", error
            )
        return pixels, texts


def _fingerprint(files: Iterable[Path], settings: object) -> str:
    digest = hashlib.sha256(repr((_FORMAT, settings)).encode())
    for file in files:
        try:
            found = file.stat()
            # A copy can keep the time of modification, but not the time of change.
            facts = found.st_size, found.st_mtime_ns, found.st_ctime_ns
        except OSError:
            facts = 0, 0, 0
        digest.update(ascii((file.absolute(), facts)).encode())
    return digest.hexdigest()[:24]


_AT_A_TIME = 256


class PixelStore:
    """Reads every image once, so that a bad one is known before training.

    Attributes:
        faults: For each image, why it is unreadable, or an empty string.
        checksums: For each image, a checksum of its file.
        digests: For each image, a digest of its pixels.
        peaks: For each image of more than eight bits, its brightest pixel. Otherwise ``None``.
    """

    def __init__(
        self, sources: Sequence[Path | np.ndarray], form: ImageReader, memory: float, workers: int
    ) -> None:
        self._sources, self._form, self._workers = sources, form, workers
        self._shape = form.shape
        self.is_streamed = bool(len(sources) * np.prod(self._shape) > memory * 2**30)
        self._pool: ThreadPoolExecutor | None = None
        self._coming: dict[int, Future[np.ndarray]] = {}
        files = [source for source in sources if isinstance(source, Path)]
        settings = form, self.is_streamed, readable_formats()
        self._pixels, texts = (
            decoded_once("images", files, settings, self._read_all) if files else self._read_all()
        )
        facts = (text.split(" ", 3) for text in texts)
        self.checksums, self.digests, peaks, self.faults = zip(*facts, strict=True)
        self.peaks = [int(peak) if peak.isdecimal() else None for peak in peaks]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_pool": None, "_coming": {}}

    def prefetch(self, rows: Iterable[int]) -> None:
        """Start reading these, and forget an earlier request."""
        if self.is_streamed:
            self._coming = self._started(rows)

    def __getitem__(self, rows: list[int]) -> np.ndarray:
        if not self.is_streamed:
            return self._pixels[rows]
        coming = self._started(rows)
        return np.stack([coming[row].result() for row in rows])

    def _started(self, rows: Iterable[int]) -> dict[int, Future[np.ndarray]]:
        self._pool = self._pool or ThreadPoolExecutor(self._workers)
        return {r: self._coming.get(r) or self._pool.submit(self._read_again, r) for r in rows}

    def _read_again(self, row: int) -> np.ndarray:
        try:
            return self._form.pixels(self._sources[row])
        except Unreadable as error:
            raise InputError(
                f"{self._sources[row]} can no longer be read ({error}). Put it back, and resume."
            ) from error

    def _read_all(self) -> Decoded:
        count = len(self._sources)
        pixels = np.zeros((0 if self.is_streamed else count, *self._shape), np.uint8)

        def read(row: int) -> str:
            """The image's checksum, digest, peak and fault, with spaces between them."""
            source = self._sources[row]
            try:
                image, peak = self._form.pixels_and_peak(source)
            except Unreadable as error:
                return f"- - - {error}"
            if not self.is_streamed:
                pixels[row] = image
            content = source.read_bytes() if isinstance(source, Path) else source.tobytes()
            digest = hashlib.sha256(image.tobytes()).hexdigest()[:16]
            return f"{zlib.crc32(content):08x} {digest} {peak} "

        def read_from(start: int) -> list[str]:
            return [read(row) for row in range(start, min(start + _AT_A_TIME, count))]

        with ThreadPoolExecutor(self._workers) as pool:
            parts = pool.map(read_from, range(0, count, _AT_A_TIME))
            return pixels, [text for part in parts for text in part]
