"""Meta-SGD (Li, Zhou, Chen and Li, 2017; arXiv:1707.09835)."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from metalearn import GradientBased


class MetaSGD(GradientBased):
    """MAML with a learnt rate for every element, which starts at ``lr`` and may turn negative."""

    unsupported_arguments: ClassVar[Mapping[str, str]] = {"learn_rates": "it learns every rate"}

    def __init__(self, model: torch.nn.Module, **options: Any) -> None:
        super().__init__(model, **options)
        zeros = {name: torch.zeros_like(p) for name, p in self.adapting_parameters().items()}
        self.rate_offsets = self.make_weight_table(zeros)

    def rates(self) -> dict[str, float | Tensor]:
        rates = super().rates()
        return rates | {n: rates[n] + offset for n, offset in self.rate_offsets.tensors().items()}
