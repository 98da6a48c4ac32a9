"""Tensors that an algorithm keeps for each of the model's weights."""

from collections.abc import Mapping

import torch
from torch import Tensor


class WeightTable(torch.nn.Module):
    """Parameters or buffers under the model's names. State dicts spell their dots as slashes."""

    def __init__(self, tensors: Mapping[str, Tensor], *, learnt: bool = True) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            if learnt:
                self.register_parameter(name.replace(".", "/"), torch.nn.Parameter(tensor))
            else:
                self.register_buffer(name.replace(".", "/"), tensor)

    def tensors(self) -> dict[str, Tensor]:
        held = *self.named_parameters(), *self.named_buffers()
        return {name.replace("/", "."): tensor for name, tensor in held}
