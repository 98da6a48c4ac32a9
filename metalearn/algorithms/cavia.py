"""Context adaptation (Zintgraf, Shiarlis, Kurin, Hofmann and Whiteson, 2019; arXiv:1810.03642)."""

from typing import Any

import torch

from metalearn.core.patterns import freeze_matching
from metalearn.core.weights import Weights
from metalearn.learner.gradient_based import Descent, refuse_options
from metalearn.nn.wrappers import WithContext


class CAVIA(Descent):
    """Adapts only a context vector, which starts at zero for each task and is not meta-learned.

    ``algorithm.model`` is a wrapper that holds the given model as ``network``, and ``context``.

    Args:
        context_size: The length of the context.
        layer: The layer whose output it changes: a convolution's by a scale and a shift (FiLM), a
            linear layer's by a shift, which equals joining it to that layer's input. By default
            the third convolution, else the first linear layer.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        lr: float = 1.0,
        context_size: int = 100,
        layer: str | None = None,
        **options: Any,
    ) -> None:
        refuse_options("CAVIA", options, "adapt", because="adapts only its context")
        wrapper = WithContext(model, size=context_size, layer=layer)
        freeze_matching(model, options.pop("freeze", ()))
        super().__init__(wrapper, lr=lr, adapt=["context"], **options)

    def adapt(
        self, x: Any, y: Any, *, steps: int | None = None, ways: int | None = None
    ) -> Weights:
        context = torch.zeros_like(self.model.get_parameter("context")).requires_grad_()
        return self._descend(x, y, steps, start={"context": context})
