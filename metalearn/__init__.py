"""Exact, fast meta-learning for PyTorch."""

import importlib
import os

import lazy_loader

# Lazily, so that the command line can answer --help without importing torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# Under torchrun, before the user's script joins a process group. That module gives the reason.
if "RANK" in os.environ:
    importlib.import_module("metalearn.execution.ranks")
