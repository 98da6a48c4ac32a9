"""Adding up named tensors over the ranks of a job, in one all-reduce."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from metalearn.execution.ranks import all_reduce, from_every_rank


class Reducer:
    """A rank may lack some of the names, or all of them. What no rank has stays absent."""

    def __init__(self) -> None:
        self._layout: dict[Hashable, tuple[torch.Size, torch.dtype]] = {}

    def sum_over_ranks(self, own: Mapping[Any, Tensor], like: Tensor) -> dict[Any, Tensor]:
        """``like`` gives the device, and the least precision, of the exchange."""
        layout = {name: (tensor.shape, tensor.dtype) for name, tensor in own.items()}
        if self._layout and (sums := self._exchange(own, layout, like)) is not None:
            return sums
        for other in from_every_rank(layout):
            self._layout |= other
        return self._exchange(own, {}, like) or {}

    def _exchange(
        self, own: Mapping[Any, Tensor], layout: Mapping[Any, Any], like: Tensor
    ) -> dict[Any, Tensor] | None:
        """Return ``None`` if any rank has a tensor that the agreed layout has no place for."""
        is_stale = any(self._layout.get(name) != entry for name, entry in layout.items())
        own = {} if is_stale else own
        parts = [
            own[name] if name in own else like.new_zeros(shape, dtype=dtype)
            for name, (shape, dtype) in self._layout.items()
        ]
        parts = [torch.view_as_real(p.resolve_conj()) if p.is_complex() else p for p in parts]
        parts.append(torch.tensor([*(name in own for name in self._layout), is_stale]))
        dtype = torch.promote_types(like.dtype, torch.float32)
        flat = torch.cat([part.reshape(-1).to(like.device, dtype) for part in parts])
        all_reduce(flat)
        *sums, flags = flat.split([part.numel() for part in parts])
        *holders, stale_ranks = flags.tolist()
        if stale_ranks:
            return None
        return {
            name: _restored(summed, *entry)
            for (name, entry), summed, count in zip(
                self._layout.items(), sums, holders, strict=True
            )
            if count
        }


def _restored(flat: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    values = torch.complex(flat[0::2], flat[1::2]) if dtype.is_complex else flat
    return values.view(shape).to(dtype)
