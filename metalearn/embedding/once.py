"""``EmbedOnce`` is in ``embedding.source``."""

from metalearn.embedding.source import EmbedOnce

__all__ = ["EmbedOnce"]
