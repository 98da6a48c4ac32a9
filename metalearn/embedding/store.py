"""``FeatureStore``: an embedder whose results are kept on disk."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from metalearn.core.trees import count_of, rows_of
from metalearn.embedding.cache import FeatureCache, bytes_of, digest_of
from metalearn.embedding.embedder import Embedder, are_close
from metalearn.nn.trunk import Embedded
from metalearn.tasks.input_format import in_batches

log = logging.getLogger(__name__)

#: Hears how many more examples are done.
Advance = Callable[[int], object]


class FeatureStore:
    """An example's key is a digest of its prepared input, so it covers the preprocessing."""

    def __init__(self, embedder: Embedder) -> None:
        self.embedder, self.cache = embedder, FeatureCache(embedder.digest())

    def embed(self, x: Any, advance: Advance | None = None) -> Embedded:
        return self.load(self.compute(x, advance)) or self.embedder(x)

    def compute(self, x: Any, advance: Advance | None = None) -> list[bytes]:
        """Make sure that the cache has these examples, and return their keys."""
        keys = [b""] * count_of(x)
        for row, example in in_batches(self.embedder.inputs, x, 1):
            keys[int(row)] = digest_of(example)
        known = self.cache.known(keys)
        missing = [row for row, key in enumerate(keys) if key not in known]
        batches = self.embedder.batches(rows_of(x, missing)) if missing else ()
        for rows, features in batches:
            values = (b"".join(map(bytes_of, parts)) for parts in zip(*features, strict=True))
            done = (keys[missing[row]] for row in rows.tolist())
            self.cache.write(dict(zip(done, values, strict=True)))
            if advance is not None:
                advance(len(rows))
        if advance is not None:
            advance(len(keys) - len(missing))
        return keys

    def load(self, keys: Sequence[bytes]) -> Embedded | None:
        """``None`` if the cache has been emptied since they were computed."""
        stored = self.cache.read(keys)
        if not stored.keys() >= set(keys):
            return None
        joined = bytearray().join(stored[key] for key in keys)
        rows = torch.frombuffer(joined, dtype=torch.uint8).view(len(keys), -1)
        layout = self.embedder.layout
        parts = zip(rows.split([like.nbytes for like in layout], 1), layout, strict=True)
        features = (p.flatten().clone().view(f.dtype).view(-1, *f.shape[1:]) for p, f in parts)
        return Embedded(tuple(features), self.embedder.trunk)

    def drop_if_stale(self, examples: Any) -> None:
        """The digest covers the weights, but the model's code may have changed too."""
        if not are_close(self.embedder(examples).features, self.embed(examples).features):
            log.info("The model's code has changed, so its cached features are computed again.")
            self.cache.clear()
