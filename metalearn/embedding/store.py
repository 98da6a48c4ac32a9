"""``FeatureStore``: it keeps an embedder's features, under a digest of each example."""

import hashlib
import logging
import sqlite3
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence

import torch

from metalearn.core.files import cache_folder
from metalearn.core.trees import Batch, as_bytes, count_of, rows_of, tensors_in
from metalearn.embedding.embedder import Embedder, are_close
from metalearn.nn.trunk import Embedded
from metalearn.tasks.input_format import SequenceFormat, in_batches

log = logging.getLogger(__name__)

_FORMAT = 3
_SCHEMA = "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB, checksum INT)"
#: A store without a file is emptied when it reaches 1 GiB, in SQLite's pages of 4 KiB.
_MOST_PAGES_IN_MEMORY = 2**18

#: Is called with the number of further examples that are done.
Advance = Callable[[int], object]
#: A key, a value and their checksum.
_Entry = tuple[bytes, bytes, int]


class FeatureStore:
    """Features in an SQLite database, which threads and runs can share.

    An example's key is a digest of its prepared input, so it covers the preprocessing. An entry
    that is missing, damaged or unreadable is computed again.

    Args:
        on_disk: Keep them in the cache folder, in a file for this trunk, and not in memory.
    """

    def __init__(self, embedder: Embedder, *, on_disk: bool = True) -> None:
        self.embedder, self._lock, self._failures = embedder, threading.Lock(), 0
        self.digest = digest_of_trunk(embedder) if on_disk else ""
        path = cache_folder() / "features" / f"{_FORMAT}-{self.digest}.sqlite"
        self.path = path if on_disk else None
        self._database: sqlite3.Connection | None = None

    def keys_of(self, x: Batch) -> list[bytes]:
        inputs, keys = self.embedder.inputs, [b""] * count_of(x)
        # Sequences come one at a time, so that their padding is not part of the key.
        for rows, batch in in_batches(inputs, x, 1 if isinstance(inputs, SequenceFormat) else 1024):
            form = ascii([(t.shape[1:], t.dtype) for t in tensors_in(batch)]).encode()
            for row, content in zip(rows.tolist(), _bytes_by_row(batch), strict=True):
                keys[row] = hashlib.sha256(form + content).digest()[:16]
        return keys

    def embed(self, x: Batch, advance: Advance = lambda count: None) -> Embedded:
        return self.load(self.keys_of(x), lambda rows: rows_of(x, rows), advance)

    def load(
        self, keys: Sequence[bytes], read: Callable[[list[int]], Batch], advance: Advance
    ) -> Embedded:
        """The features of these examples. ``read(places)`` gives the inputs of missing ones."""
        query = "SELECT key, CAST(value AS BLOB), checksum FROM features WHERE key = ?"
        stored = self._execute(query, [(key,) for key in set(keys)])
        found = {key: value for key, value, crc in stored if zlib.crc32(key + value) == crc}
        missing = list({key: place for place, key in enumerate(keys) if key not in found}.values())
        for rows, features in self.embedder.batches(read(missing)) if missing else ():
            done = (keys[missing[row]] for row in rows.tolist())
            found |= (new := dict(zip(done, _bytes_by_row(features), strict=True)))
            entries = [(key, value, zlib.crc32(key + value)) for key, value in new.items()]
            self._execute("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", entries)
            advance(len(rows))
        advance(len(keys) - len(missing))
        joined, layout = bytearray().join(map(found.__getitem__, keys)), self.embedder.layout
        table = torch.frombuffer(joined, dtype=torch.uint8).view(len(keys), -1)
        parts = zip(table.split([like.nbytes for like in layout], 1), layout, strict=True)
        tensors = (p.flatten().clone().view(f.dtype).view(-1, *f.shape[1:]) for p, f in parts)
        return Embedded(tuple(tensors), self.embedder.trunk)

    def drop_if_stale(self, examples: Batch) -> None:
        """The file's name covers the trunk's layers and weights, but not its code."""
        fresh, stored = self.embedder(examples).features, self.embed(examples).features
        if not are_close(fresh, stored, self.embedder.tolerance()):
            log.info("The model's code has changed, so its cached features are computed again.")
            self._execute("DELETE FROM features", [()])

    def _execute(self, query: str, arguments: Iterable[Sequence[object]]) -> list[_Entry]:
        """After a failure there are no rows, and the next call starts a new database."""
        with self._lock:
            try:
                self._database = database = self._database or self._open()
                with database:
                    rows = [row for each in arguments for row in database.execute(query, each)]
                return [(bytes(key), bytes(value), checksum) for key, value, checksum in rows]
            except (OSError, TypeError, ValueError, sqlite3.Error) as error:
                if self._database is not None:
                    self._database.close()
                self._database, self._failures = None, self._failures + 1
                if self.path and self._failures == 2:
                    log.warning(
                        "Warning: %s cannot be used (%s), so features are kept only for this run. "
                        "Set METALEARN_CACHE to a writable folder with enough room.",
                        *(self.path, error),
                    )
                return []

    def _open(self) -> sqlite3.Connection:
        """A file that has failed once is replaced. If it fails again, a temporary one is used."""
        place = "" if self.path else ":memory:"
        if self.path and self._failures < 2:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self._failures:
                self.path.unlink(missing_ok=True)
            place = str(self.path)
        database = sqlite3.connect(place, timeout=60, check_same_thread=False)
        weakref.finalize(self, database.close)
        if self.path is None:
            database.execute(f"PRAGMA max_page_count = {_MOST_PAGES_IN_MEMORY}")
        database.execute(_SCHEMA)
        return database


def digest_of_trunk(embedder: Embedder) -> str:
    """Equal for trunks that have the same layers, weights and shapes of features."""
    layers = embedder.trunk.layers_of(embedder.algorithm.model)
    kinds = [type(part).__name__ for layer in layers for part in layer.modules()]
    shapes = [(feature.shape, feature.dtype) for feature in embedder.layout]
    digest = hashlib.sha256(ascii((list(embedder.trunk.calls), kinds, shapes)).encode())
    for tensor in tensors_in([layer.state_dict() for layer in layers]):
        digest.update(as_bytes(tensor).numpy().data)
    return digest.hexdigest()[:32]


def _bytes_by_row(batch: object) -> list[bytes]:
    table = torch.cat([as_bytes(tensor).view(len(tensor), -1) for tensor in tensors_in(batch)], 1)
    return [row.tobytes() for row in table.numpy()]
