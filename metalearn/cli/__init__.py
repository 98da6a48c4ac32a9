"""The ``metalearn`` command. Only this package knows Hydra."""

from metalearn.cli.entry import main

__all__ = ["main"]
