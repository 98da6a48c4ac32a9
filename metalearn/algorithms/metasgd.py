"""Meta-SGD (Li, Zhou, Chen and Li, 2017; arXiv:1707.09835)."""

from typing import Any

import torch

from metalearn.inner.rules import Rate
from metalearn.learner.gradient_based import Descent, refuse_options
from metalearn.learner.weight_tables import ByName


class MetaSGD(Descent):
    """MAML with a learnt rate for every element, which starts at ``lr`` and may turn negative."""

    def __init__(self, model: torch.nn.Module, **options: Any) -> None:
        refuse_options("MetaSGD", options, "learn_rates", because="learns every rate")
        super().__init__(model, **options)
        self.rate_offsets = ByName({n: torch.zeros_like(p) for n, p in self._adapting().items()})

    def rates(self) -> dict[str, Rate]:
        rates = super().rates()
        return rates | {n: rates[n] + offset for n, offset in self.rate_offsets.tensors().items()}
