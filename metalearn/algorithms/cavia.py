"""Context adaptation (Zintgraf, Shiarlis, Kurin, Hofmann and Whiteson, 2019; arXiv:1810.03642)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from metalearn import GradientBased, SupportSet
from metalearn.nn import WithContext


class CAVIA(GradientBased):
    """Adapts only a context vector, which starts at zero for each task and is not meta-learned.

    ``algorithm.model`` is a ``WithContext``, which holds the given model as ``network``.

    Args:
        context_size: The length of the context.
        layer: The name of the layer whose output the context changes. By default the third
            convolution, or else the first linear layer.
    """

    unsupported_arguments: ClassVar[Mapping[str, str]] = {"adapt": "it adapts only its context"}

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        lr: float = 1.0,
        context_size: int = 100,
        layer: str | None = None,
        **options: Any,
    ) -> None:
        wrapper = WithContext(model, size=context_size, layer=layer)
        super().__init__(wrapper, lr=lr, adapt=["context"], **options)

    def starting_weights(self, support: SupportSet) -> dict[str, Tensor]:
        weights = super().starting_weights(support)
        return weights | {"context": torch.zeros_like(weights["context"]).requires_grad_()}
