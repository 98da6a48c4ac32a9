import importlib
import os
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="session")
def device():
    """A GPU, or else a second torch device that computes on the CPU, if one is provided."""
    if torch.cuda.is_available():
        return "cuda"
    folder = Path(os.environ.get("METALEARN_STANDIN", "")).absolute()
    if not (folder / "standin.py").is_file():
        pytest.skip("needs a GPU, or a stand-in device in the folder METALEARN_STANDIN")
    sys.path.append(str(folder))
    importlib.import_module("standin")
    return "gpu"


@pytest.fixture
def counts(device):
    if device == "cuda":
        pytest.skip("only the stand-in counts waits and uploads")
    return sys.modules["standin"].counts
