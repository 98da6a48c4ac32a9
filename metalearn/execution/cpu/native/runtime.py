"""``runtime.cpp``, which loads compiled graphs and multiplies their small matrices."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import Target

from metalearn.execution.cpu.native.building import built

aten = torch.ops.aten

#: The right matrix stays in the cache, and the multiplications are too few for several threads.
_LARGEST_MATRIX, _MOST_PRODUCTS = 2**15, 2**22
_WIDEST_VECTOR = 16

torch.library.define(
    "metalearn::product", "(Tensor left, Tensor right) -> Tensor", tags=[torch.Tag.flexible_layout]
)
torch.library.register_fake(
    "metalearn::product", lambda left, right: left.new_empty(*left.shape[:-1], right.shape[-1])
)
PRODUCT = torch.ops.metalearn.product.default
_loaded: list[str] = []


def built_runtime(folder: Path) -> Path:
    """It takes some seconds to build, once for each version of torch."""
    root = Path(torch.__file__).parent
    flags = ["-std=c++20", "-O2", "-march=native", "-ffp-contract=fast", f"-I{root / 'include'}"]
    return built(["runtime.cpp"], [*flags, f"-L{root / 'lib'}", "-ltorch_cpu", "-lc10"], folder)


def load_runtime(folder: Path) -> None:
    if not _loaded:  # its class can be registered only once
        torch.classes.load_library(path := str(built_runtime(folder)))
        _loaded.append(path)


def load_library(path: Path) -> Callable[..., Sequence[Tensor]]:
    """Several threads may run the result at once."""
    load_runtime(path.parent)
    run = torch.classes.metalearn_compiled.Library(str(path), os.cpu_count() or 1).run
    return lambda *inputs: run(inputs)


def target_for(node: Node, threads: int) -> Target:
    """``PRODUCT`` for a small ``mm`` or ``bmm`` in float32, and else the node's own target."""
    if node.target not in (aten.mm.default, aten.bmm.default):
        return node.target
    left, right = (cast(Node, operand).meta["kind"] for operand in node.args)
    depth, width = right.shape[-2], max(right.shape[-1], _WIDEST_VECTOR)
    rows = left.shape[-2] if threads == 1 else math.prod(left.shape[:-1])
    is_small = depth * width <= _LARGEST_MATRIX and rows * depth * width <= _MOST_PRODUCTS
    return PRODUCT if is_small and left.dtype == torch.float32 else node.target
