"""Magnitude pruning, in which a pruned entry stays zero."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import (
    GradientError,
    InputError,
    listing,
    require_choice,
    require_count,
    require_flag,
    require_format,
    require_share,
)
from metalearn.core.introspection import repr_of
from metalearn.core.parameters import mask_of, masks_of, matching, set_mask
from metalearn.learner.algorithm import Algorithm


class Pruner:
    """Sets the smallest entries to zero, and keeps them there.

    It hooks the optimizer and the parameters, so the training loop needs no further call.

    Args:
        module: A model, or an algorithm, whose model is then pruned.
        optimizer: The optimizer that trains it.
        include: Shell patterns over the model's parameter names. By default, every parameter of two
            or more dimensions.
        scope: ``"global"`` ranks all included entries together, ``"tensor"`` each tensor alone.
        rewind: At each pruning, return the survivors to the values that they have now.

    Examples:
        >>> model = torch.nn.Linear(10, 10)
        >>> pruner = Pruner(model, torch.optim.Adam(model.parameters()))
        >>> pruner.prune(0.8)
        >>> int(model.weight.count_nonzero())
        20
    """

    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        include: Sequence[str] | None = None,
        scope: str = "global",
        rewind: bool = False,
    ) -> None:
        require_choice("scope", scope, ("global", "tensor"))
        require_flag("rewind", rewind)
        self._model = module.model if isinstance(module, Algorithm) else module
        self._optimizer, self._scope = optimizer, scope
        self._known = dict(self._model.named_parameters())
        matrices = [name for name, parameter in self._known.items() if parameter.ndim >= 2]
        names = matrices if include is None else matching(self._known, include, "include")
        if not names:
            raise InputError(f"include selects nothing. Give patterns over {listing(self._known)}.")
        self._included = {name: self._known[name] for name in names}
        self._initial = {n: p.detach().clone() for n, p in self._included.items() if rewind}
        held = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if loose := [n for n, p in self._included.items() if p.requires_grad and id(p) not in held]:
            raise InputError(
                f"The optimizer does not hold {listing(loose)}. Build it after the model has all "
                "its parameters, or leave those out of include."
            )
        existing = masks_of(self._model)
        for name, parameter in self._included.items():
            set_mask(self._model, name, existing.get(name, torch.ones_like(parameter)))
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(partial(self._zero_gradient, name))
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._zero_weights)

    def __repr__(self) -> str:
        include = list(self._included)
        return repr_of(self, sparsity=round(self.sparsity, 4), scope=self._scope, include=include)

    @property
    def masks(self) -> dict[str, Tensor]:
        """For each included parameter, ``True`` where an entry survives."""
        return {name: mask_of(self._model, name) for name in self._included}

    @property
    def sparsity(self) -> float:
        """The share of the included entries that is pruned."""
        masks = self.masks.values()
        return sum(int((~mask).sum()) for mask in masks) / sum(mask.numel() for mask in masks)

    @torch.no_grad()
    def prune(self, share: float, *, of: str = "all") -> None:
        """Set the smallest of the included entries to zero.

        Args:
            share: A number from 0 to 1.
            of: With ``"all"``, that share is zero afterwards. With ``"remaining"``, that share of
                the survivors is pruned.
        """
        require_share("The share to prune", share)
        require_choice("of", of, ("all", "remaining"))
        self._require_same_parameters()
        names, kept = list(self._included), dict[str, Tensor]()
        for group in [names] if self._scope == "global" else [[name] for name in names]:
            kept |= self._survivors(group, share, of)
        if self._initial:
            self._rewind()
        self._apply(kept)

    def state_dict(self) -> dict[str, Any]:
        """Return the masks, and the values to rewind to."""
        return {"format": 1, "masks": self.masks, "initial": dict(self._initial)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the masks, and apply them.

        Args:
            state: What ``state_dict`` returned.
        """
        require_format(state, 1, "This pruner's state")
        shapes = [{n: t.shape for n, t in each.items()} for each in (state["masks"], self.masks)]
        if shapes[0] != shapes[1] or state["initial"].keys() != self._initial.keys():
            raise InputError(
                f"The state is of a pruner of {listing(state['masks'])} with rewind="
                f"{bool(state['initial'])}. Use the same model, include and rewind."
            )
        self._initial = {name: value.clone() for name, value in state["initial"].items()}
        self._apply(state["masks"])

    def _survivors(self, names: list[str], share: float, of: str) -> dict[str, Tensor]:
        masks = self.masks
        if broken := [name for name in names if self._included[name].isnan().any()]:
            raise InputError(f"{listing(broken)} holds NaN, which has no magnitude. Retrain it.")
        # What is pruned already comes first, even before a survivor that happens to be 0.
        sizes = [self._included[n].abs().double().where(masks[n], -1).flatten() for n in names]
        magnitudes = torch.cat(sizes)
        total, gone = len(magnitudes), int((magnitudes < 0).sum())
        count = round(share * total) if of == "all" else gone + round(share * (total - gone))
        if count < gone:
            raise InputError(
                f"{gone / total:.1%} of {listing(names)} is pruned already, and stays so. Ask for "
                f"more than that, or for prune({share}, of='remaining')."
            )
        kept = torch.ones_like(magnitudes, dtype=torch.bool)
        kept[magnitudes.argsort(stable=True)[:count]] = False  # by rank, so ties cannot overshoot
        parts = kept.split([len(size) for size in sizes])
        return {n: part.view(masks[n].shape) for n, part in zip(names, parts, strict=True)}

    def _rewind(self) -> None:
        """The optimizer starts afresh too, its bias correction included."""
        optimizer = self._optimizer
        for name, parameter in self._included.items():
            parameter.copy_(self._initial[name])
            had_state = optimizer.state.pop(parameter, None)
            # An older Adagrad makes its state only when it is built.
            if had_state and isinstance(optimizer, torch.optim.Adagrad):
                optimizer.state.update(torch.optim.Adagrad([parameter], **optimizer.defaults).state)

    @torch.no_grad()
    def _apply(self, masks: Mapping[str, Tensor]) -> None:
        if isinstance(self._optimizer, torch.optim.LBFGS):
            self._optimizer.state.clear()  # its history mixes all parameters
        for name, parameter in self._included.items():
            set_mask(self._model, name, masks[name])
            self._zero_gradient(name, parameter)
            for key, moment in self._optimizer.state.get(parameter, {}).items():
                if isinstance(moment, Tensor) and moment.shape == parameter.shape and key != "step":
                    moment.masked_fill_(~mask_of(self._model, name), 0)
        self._zero_weights()

    def _before_step(self, *_: object) -> None:
        self._require_same_parameters()
        for name, parameter in self._included.items():
            self._zero_gradient(name, parameter)

    def _zero_gradient(self, name: str, parameter: Tensor) -> None:
        if (found := parameter.grad) is not None:
            kept = mask_of(self._model, name)
            parameter.grad = found * kept if found.is_sparse else found.masked_fill_(~kept, 0)

    @torch.no_grad()
    def _zero_weights(self, *_: object) -> None:
        for name, mask in self.masks.items():
            self._included[name].masked_fill_(~mask, 0)

    def _require_same_parameters(self) -> None:
        now = dict(self._model.named_parameters())
        for name, parameter in self._known.items():
            if now.get(name) is not parameter:
                raise GradientError(
                    f"The parameter {name!r} was replaced, and the optimizer still trains the old "
                    "one. Change it in place with copy_() under torch.no_grad(), or build the "
                    "optimizer and the pruner anew."
                )


def gradual_sparsity(sparsity: float, *, start: int, end: int, rounds: int) -> dict[int, float]:
    """The sparsity to reach after each outer step that prunes. It rises fast, and then slowly.

    Round k of n reaches ``sparsity * (1 - (1 - k / n) ** 3)``.
    """
    require_share("sparsity", sparsity)
    require_count("start", start, minimum=0)
    require_count("end", end, minimum=start)
    require_count("rounds", rounds)
    steps = [start + (end - start) * done // max(rounds - 1, 1) for done in range(rounds)]
    return {step: sparsity * (1 - (1 - n / rounds) ** 3) for n, step in enumerate(steps, start=1)}
