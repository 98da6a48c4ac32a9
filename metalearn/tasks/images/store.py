"""The pixels of a data set: in memory and cached on disk, or read from their files when needed."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from metalearn.tasks.files import Decoded, decoded_once, in_threads, required
from metalearn.tasks.images.decoding import ImageReader


@dataclass
class PixelStore:
    """Images at one size. They are decoded on first use or, if they are streamed, at every use."""

    sources: Sequence[Path | np.ndarray]
    form: ImageReader
    is_streamed: bool
    workers: int
    _pool: ThreadPoolExecutor | None = None
    _coming: dict[int, Future[np.ndarray]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_pool": None, "_coming": {}}

    def prefetch(self, rows: Iterable[int]) -> None:
        """Start reading these, and forget an earlier request."""
        self._coming = self._started(rows)

    def __getitem__(self, rows: list[int]) -> np.ndarray:
        if not self.is_streamed:
            return self.pixels[rows]
        coming = self._started(rows)
        return np.stack([coming[row].result() for row in rows])

    def _started(self, rows: Iterable[int]) -> dict[int, Future[np.ndarray]]:
        self._pool = self._pool or ThreadPoolExecutor(self.workers)
        return {row: self._coming.get(row) or self._pool.submit(self._read, row) for row in rows}

    def _read(self, row: int) -> np.ndarray:
        with required(self.sources[row], "image"):
            return self.form.pixels(self.sources[row])

    @cached_property
    def pixels(self) -> np.ndarray:
        """All the images, unless a caller that has decoded them already assigns them here."""

        def read_all() -> Decoded:
            images = in_threads(self._read, range(count := len(self.sources)), self.workers)
            return np.fromiter(images, np.dtype((np.uint8, self.form.shape)), count), []

        return decoded_once("resized images", self.sources, self.form, read_all)[0]
