"""The pixels of a data set: in memory and cached on disk, or read from their files when needed."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np

from metalearn.tasks.files import Decoded, decoded_once, in_threads
from metalearn.tasks.images.decoding import ImageReader


class PixelStore:
    """Images at one size. They are decoded on first use or, above ``memory``, at every use."""

    def __init__(
        self, sources: Sequence[Path | np.ndarray], form: ImageReader, memory: float, workers: int
    ) -> None:
        self._sources, self._form, self._workers = sources, form, workers
        self.is_streamed = len(sources) * math.prod(form.shape) > memory * 2**30
        self._pool: ThreadPoolExecutor | None = None
        self._coming: dict[int, Future[np.ndarray]] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_pool": None, "_coming": {}}

    def prefetch(self, rows: Iterable[int]) -> None:
        """Start reading these, and forget an earlier request."""
        self._coming = self._started(rows)

    def __getitem__(self, rows: list[int]) -> np.ndarray:
        if not self.is_streamed:
            return self._pixels[rows]
        coming = self._started(rows)
        return np.stack([coming[row].result() for row in rows])

    def _started(self, rows: Iterable[int]) -> dict[int, Future[np.ndarray]]:
        self._pool = self._pool or ThreadPoolExecutor(self._workers)
        return {row: self._coming.get(row) or self._pool.submit(self._read, row) for row in rows}

    def _read(self, row: int) -> np.ndarray:
        return self._form.pixels_or_error(self._sources[row], self._sources[row])

    @cached_property
    def _pixels(self) -> np.ndarray:
        def read_all() -> Decoded:
            images = in_threads(self._read, range(count := len(self._sources)), self._workers)
            return np.fromiter(images, np.dtype((np.uint8, self._form.shape)), count), []

        return decoded_once("images", self._sources, self._form, read_all)[0]
