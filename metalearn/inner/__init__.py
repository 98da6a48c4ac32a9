"""The inner loop and its update rules."""

from metalearn.inner.clipping import Clipped
from metalearn.inner.loop import trajectory, unroll
from metalearn.inner.rules import SGD, Adam, AdamW, RMSprop, UpdateRule
from metalearn.inner.solvers import conjugate_gradient

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Clipped",
    "RMSprop",
    "UpdateRule",
    "conjugate_gradient",
    "trajectory",
    "unroll",
]
