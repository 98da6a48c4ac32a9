"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence) for the examples."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.datasets import FashionMNIST

FOLDER_HELP = "a folder with Fashion-MNIST's four .gz files; without it, they are downloaded"


def read(folder: Path | None, part: str) -> tuple[Tensor, Tensor]:
    """Images of 784 values from 0 to 1, and their labels. ``part`` is ``train`` or ``t10k``."""
    folder = folder or Path(FashionMNIST("data", download=True).raw_folder)

    def values(name: str, header: int) -> Tensor:
        content = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).copy())

    return values("images-idx3", 16).reshape(-1, 784) / 255, values("labels-idx1", 8).long()
