"""The inner loop and its update rules."""

from metalearn.inner.loop import unroll
from metalearn.inner.rules import SGD, UpdateRule

__all__ = ["SGD", "UpdateRule", "unroll"]
