"""Exact, fast meta-learning for PyTorch."""

import importlib
import os

import lazy_loader

# Lazily, so that the command line can answer --help without importing torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

if "RANK" in os.environ:  # it must be imported before the user's script joins a process group
    importlib.import_module("metalearn.execution.ranks")
