"""Temporarily replacing a module's parameters and buffers with other tensors."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from metalearn.core.approximations import declare_opaque
from metalearn.core.modes import without_function_modes
from metalearn.core.trees import Weights
from metalearn.nn.checkpointing import replayable
from metalearn.nn.kernels import exact_kernels
from metalearn.nn.weight_checks import check_weights, require_swappable

AnyModule = TypeVar("AnyModule", bound=torch.nn.Module)


@contextmanager
def swapped(module: AnyModule, weights: Mapping[str, Tensor]) -> Iterator[AnyModule]:
    """Make ``module`` use ``weights`` inside the block, for code that calls the module itself.

    The same ``Parameter`` objects return afterwards, even after an error. Nothing in the block
    writes to the module's buffers or to ``weights``. One module serves one thread at a time.

    Args:
        module: Any torch module.
        weights: A tensor for each name of ``named_parameters()``, and for any of the buffers.
    """
    with replayable(_Swap(module, weights).installed), exact_kernels():
        yield module


@contextmanager
def running_on(module: torch.nn.Module, weights: Mapping[str, Tensor]) -> Iterator[Weights]:
    """``swapped`` for a forward pass, in which using a displaced parameter is an error.

    The dict that it yields receives, as the block ends, the buffers that the pass wrote to.
    """
    swap = _Swap(module, weights)
    with replayable(swap.installed) as written, exact_kernels(swap.displaced):
        yield written


class _Slot(NamedTuple):
    """One entry of a submodule's table of parameters or buffers, and what goes into it."""

    table: dict[str, Any]
    key: str
    value: Tensor
    is_copied: bool


class _Swap:
    def __init__(self, module: torch.nn.Module, weights: Mapping[str, Tensor]) -> None:
        owners = dict(module.named_modules())  # one walk, since this runs at every forward pass
        parameters, buffers = (_named(owners, table) for table in ("_parameters", "_buffers"))
        with without_function_modes():
            if not _fit_exactly(weights, parameters):
                check_weights(module, weights)
        given = set(map(id, weights.values()))
        self.displaced = {id(own): name for name, own in parameters.items() if id(own) not in given}
        # By identity, so that every use of a tied tensor gets its replacement.
        self._replacements = {id(own): weights[name] for name, own in parameters.items()}
        self._replacements |= {id(own): weights.get(n, own) for n, own in buffers.items()}
        self._slots: list[_Slot] = []
        self._persistent_buffers: dict[str, _Slot] = {}
        self._caching_modules: list[torch.nn.Module] = []
        for path, owner in owners.items():
            require_swappable(owner, path)
            self._add_slots(owner, path, weights)

    @contextmanager
    def installed(self) -> Iterator[Weights]:
        saved = [(slot.table, {slot.key: slot.table[slot.key]}) for slot in self._slots]
        saved += [(vars(owner), _cached_tensors(owner)) for owner in self._caching_modules]
        written: Weights = {}
        try:
            for table, key, value, is_copied in self._slots:
                table[key] = value.clone() if is_copied else value
            copies = {name: s.table[s.key] for name, s in self._persistent_buffers.items()}
            yield written
            for name, slot in self._persistent_buffers.items():
                if _was_written(slot.table[slot.key], copies[name]):
                    written[name] = slot.table[slot.key]
        finally:
            for table, entries in saved:
                table.update(entries)

    def _add_slots(self, owner: torch.nn.Module, path: str, weights: Mapping[str, Tensor]) -> None:
        # Hooks and recurrent layers leave tensors derived from the weights in attributes.
        if owner._forward_pre_hooks or isinstance(owner, torch.nn.RNNBase):
            self._caching_modules.append(owner)
        # An embedding with max_norm rescales its table in place.
        is_rescaled = getattr(owner, "max_norm", None) is not None
        if isinstance(owner, torch.nn.Embedding | torch.nn.EmbeddingBag) and (
            is_rescaled or owner.scale_grad_by_freq
        ):
            declare_opaque(f"the embedding options of {path or 'the model'}")
        for key, own in owner._parameters.items():
            if own is not None:
                value = self._replacements[id(own)]
                self._slots.append(_Slot(owner._parameters, key, value, is_rescaled))
        for key, buffer in owner._buffers.items():
            name = f"{path}.{key}".lstrip(".")
            if (new := weights.get(name, self._replacements.get(id(buffer)))) is not None:
                self._slots.append(_Slot(owner._buffers, key, new, is_copied=True))
                if key not in owner._non_persistent_buffers_set:
                    self._persistent_buffers[name] = self._slots[-1]


def _named(owners: Mapping[str, torch.nn.Module], table: str) -> Weights:
    """What ``named_parameters`` or ``named_buffers`` gives: each tensor under its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for path, owner in owners.items():
        for key, tensor in getattr(owner, table).items():
            if tensor is not None and id(tensor) not in found:
                found[id(tensor)] = f"{path}.{key}" if path else key, tensor
    return dict(found.values())


def _fit_exactly(weights: Any, parameters: Weights) -> bool:
    if not isinstance(weights, dict) or weights.keys() != parameters.keys():
        return False
    return all(isinstance(w, Tensor) and w.shape == parameters[n].shape for n, w in weights.items())


def _was_written(buffer: Tensor | None, installed: Tensor) -> bool:
    if buffer is None or buffer.shape != installed.shape or buffer.is_inference():
        return False
    return buffer is not installed or buffer._version > 0


def _cached_tensors(owner: torch.nn.Module) -> dict[str, Any]:
    return {
        name: list(value) if isinstance(value, list) else value
        for name, value in vars(owner).items()
        if isinstance(value, Tensor) or name.startswith("_flat_weight")
    }


def materialize(module: AnyModule, weights: Mapping[str, Tensor]) -> AnyModule:
    """A separate copy of ``module`` that holds ``weights``, detached from their graph.

    Args:
        module: Any torch module. It is left unchanged.
        weights: A tensor for each name of ``named_parameters()``, and for any of the buffers.
    """
    check_weights(module, weights)
    # deepcopy takes what it finds in the memo as already copied, which keeps ties.
    memo: dict[int, Any] = {
        id(own): torch.nn.Parameter(weights[name].detach().clone(), own.requires_grad)
        for name, own in module.named_parameters()
    }
    for owner in module.modules():
        derived = [value for value in vars(owner).values() if isinstance(value, Tensor)]
        memo |= {id(value): value.detach().clone() for value in derived if not value.is_leaf}
    duplicate = copy.deepcopy(module, memo)
    for path, owner in duplicate.named_modules():
        for name in owner._buffers:
            if (value := weights.get(f"{path}.{name}".lstrip("."))) is not None:
                owner._buffers[name] = value.detach().clone()
        if isinstance(owner, torch.nn.Linear) and "weight" in owner._parameters:
            owner.out_features = len(owner.weight)
    return duplicate
