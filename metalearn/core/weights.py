"""The type of fast weights."""

from typing import TypeAlias

from torch import Tensor

#: Tensors under the names that ``named_parameters()`` and ``named_buffers()`` give.
Weights: TypeAlias = dict[str, Tensor]
