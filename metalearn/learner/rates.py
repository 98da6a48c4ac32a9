"""Inner learning rates for groups of parameters, fixed or learnt."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_choice, require_number
from metalearn.core.patterns import matching
from metalearn.inner.rules import Rate

_THE_REST = "lr"


class RateGroups(torch.nn.Module):
    """A parameter belongs to the first pattern that it matches, else to the group ``"lr"``.

    A learnt rate is its setting plus an offset, so a new setting always takes effect.
    """

    def __init__(
        self,
        names: Collection[str],
        rates: Mapping[str, float],
        learn: bool | Sequence[str],
        like: Tensor,
    ) -> None:
        super().__init__()
        if not isinstance(rates, Mapping):
            raise InputError(
                f"rates must map name patterns to numbers, not be {rates!r}.", argument="rates"
            )
        self._settings = dict(rates)
        self._groups: dict[str, str] = {}
        for pattern, rate in rates.items():
            require_number(f"The rate of {pattern!r}", rate)
            members = [n for n in matching(names, [pattern], "rates") if n not in self._groups]
            if not members:
                raise InputError(
                    f"rates has {pattern!r}, but earlier patterns take all that it matches. Put it "
                    "first.",
                    argument="rates",
                )
            self._groups |= dict.fromkeys(members, pattern)
        self._groups = {name: self._groups.get(name, _THE_REST) for name in names}
        groups = list(dict.fromkeys(self._groups.values()))
        if isinstance(learn, bool):
            learn = groups if learn else []
        self._learnt: list[Any] = list(learn) if isinstance(learn, list | tuple) else [learn]
        for group in self._learnt:
            require_choice("learn_rates", group, groups)
        self.offsets = torch.nn.Parameter(like.new_zeros(len(self._learnt))) if learn else None

    def forward(self, lr: Rate) -> dict[str, Rate]:
        rates: dict[str, Rate] = {**self._settings, _THE_REST: lr}
        if self.offsets is not None:
            for group, offset in zip(self._learnt, self.offsets, strict=True):
                rates[group] = rates[group] + offset
        return {name: rates[group] for name, group in self._groups.items()}
