"""Features on disk, by the content of their example. Only those in use are in memory."""

import hashlib
import logging
import os
import sqlite3
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from metalearn.core.files import cache_folder
from metalearn.core.trees import tensors_in

log = logging.getLogger(__name__)

_FORMAT = 1
_SCHEMA = "CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)"


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def digest_of(tensors: Any, facts: object = None) -> bytes:
    digest = hashlib.sha256(ascii(facts).encode())
    for tensor in tensors_in(tensors):
        digest.update(ascii((tuple(tensor.shape), tensor.dtype)).encode())
        digest.update(bytes_of(tensor))
    return digest.digest()[:16]


class FeatureCache:
    """One model's features. SQLite lets runs share the file, and keeps it whole after a crash."""

    def __init__(self, model_digest: bytes) -> None:
        self.path = cache_folder() / "features" / f"{_FORMAT}-{model_digest.hex()}.sqlite"
        self._database: sqlite3.Connection | None = None

    def __del__(self) -> None:
        if self._database is not None:
            self._database.close()

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        query = "SELECT key, value FROM features WHERE key = ?"
        return dict(self._execute(query, [(key,) for key in keys]))

    def known(self, keys: Sequence[bytes]) -> set[bytes]:
        query = "SELECT key FROM features WHERE key = ?"
        return {key for (key,) in self._execute(query, [(key,) for key in keys])}

    def write(self, values: Mapping[bytes, bytes]) -> None:
        self._execute("INSERT OR REPLACE INTO features VALUES (?, ?)", list(values.items()))

    def clear(self) -> None:
        self._execute("DELETE FROM features", [()])

    def _execute(self, query: str, arguments: Sequence[tuple[bytes, ...]]) -> list[Any]:
        def rows_from(database: sqlite3.Connection) -> list[Any]:
            with database:
                return [row for each in arguments for row in database.execute(query, each)]

        try:
            if self._database is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._database = _opened(self.path)
            return rows_from(self._database)
        except (OSError, sqlite3.Error) as error:
            log.warning(
                "Warning: %s cannot be used (%s), so features are kept only for this run. Delete "
                "that file, or set METALEARN_CACHE to a writable folder.",
                *(self.path, error),
            )
            self._database = _opened("")  # a temporary file
            return rows_from(self._database)


def _opened(path: str | os.PathLike[str]) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=60, check_same_thread=False)
    database.execute(_SCHEMA)
    return database
