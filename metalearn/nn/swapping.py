"""Putting other tensors in the place of a module's own."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from metalearn.core.approximations import declare_opaque
from metalearn.core.errors import GradientError
from metalearn.core.trees import tensors_in
from metalearn.nn.kernels import exact_kernels
from metalearn.nn.weight_checks import check_weights

AnyModule = TypeVar("AnyModule", bound=torch.nn.Module)


@contextmanager
def swapped(module: AnyModule, weights: Mapping[str, Tensor]) -> Iterator[AnyModule]:
    """Make ``module`` use ``weights`` inside the block, for code that calls the module itself.

    The same ``Parameter`` objects return afterwards, on error too. Nothing in the block writes
    to the module's buffers or to ``weights``. One module serves one thread at a time.
    """
    check_weights(module, weights)
    by_identity = {id(own): weights[name] for name, own in module.named_parameters()}
    by_identity |= {id(own): weights.get(name, own) for name, own in module.named_buffers()}
    saved: list[tuple[dict[str, Any], dict[str, Any]]] = []
    try:
        for path, owner in module.named_modules():
            saved += [(table, dict(table)) for table in (owner._parameters, owner._buffers)]
            # Hooks and recurrent layers leave tensors derived from the weights in attributes.
            if owner._forward_pre_hooks or isinstance(owner, torch.nn.RNNBase):
                saved.append((vars(owner), _derived_tensors(owner)))
            _install(owner, path, weights, by_identity)
        with exact_kernels():
            yield module
    finally:
        for table, entries in saved:
            table.update(entries)


def _derived_tensors(owner: torch.nn.Module) -> dict[str, Any]:
    return {
        name: list(value) if isinstance(value, list) else value
        for name, value in vars(owner).items()
        if isinstance(value, Tensor) or name.startswith("_flat_weight")
    }


def _install(
    owner: torch.nn.Module, path: str, weights: Mapping[str, Tensor], by_identity: dict[int, Any]
) -> None:
    # An embedding with max_norm rescales its table in place.
    is_written = getattr(owner, "max_norm", None) is not None
    if isinstance(owner, torch.nn.Embedding | torch.nn.EmbeddingBag) and (
        is_written or owner.scale_grad_by_freq or owner.padding_idx is not None
    ):
        declare_opaque(f"the embedding options of {path or 'the model'}")
    for name, parameter in owner._parameters.items():
        if parameter is not None:
            value = by_identity[id(parameter)]
            owner._parameters[name] = value.clone() if is_written else value
    for name, buffer in owner._buffers.items():
        value = weights.get(f"{path}.{name}".lstrip("."), by_identity.get(id(buffer)))
        owner._buffers[name] = None if value is None else value.clone()


@contextmanager
def running_on(module: torch.nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """``swapped`` for a forward pass, which must not reach the parameters that were displaced."""
    parameters = list(module.named_parameters())
    with swapped(module, weights):
        given = {id(value) for value in weights.values()}
        displaced = {id(own): name for name, own in parameters if id(own) not in given}
        with _RefuseDisplaced(displaced):
            yield


class _RefuseDisplaced(TorchFunctionMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.names = names

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        # Reading a shape or a dtype is harmless.
        if self.names and next(tensors_in(result), None) is not None:
            for tensor in tensors_in((args, kwargs)):
                if id(tensor) in self.names:
                    raise GradientError(
                        f"The model ignores its fast weight {self.names[id(tensor)]!r}: it uses "
                        "the Parameter through a reference kept in a list, dict or closure. Read "
                        "it from its module in forward, or keep it in a torch.nn.ParameterList."
                    )
        return result


def materialize(module: AnyModule, weights: Mapping[str, Tensor]) -> AnyModule:
    """A separate copy of ``module`` that holds ``weights``, cut off from their graph."""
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
