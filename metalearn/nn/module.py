"""The base of functional modules, and ``functional`` for modules that lack it."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.nn.frozen_trunk import Embedded
from metalearn.nn.kernels import exact_kernels
from metalearn.nn.swapping import running_on


class Module(torch.nn.Module):
    """A module whose call takes ``weights=``.

    Write ``forward`` as for any torch module. The weights reach every submodule and parameter
    without being passed along.

    Examples:
        >>> class Residual(Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.layer = torch.nn.Linear(1, 1, bias=False)
        ...     def forward(self, x):
        ...         return x + self.layer(x)
        >>> Residual()(torch.ones(1), weights={"layer.weight": torch.tensor([[2.0]])})
        tensor([3.])
    """

    def __call__(
        self, *args: Any, weights: Mapping[str, Tensor] | None = None, **kwargs: Any
    ) -> Any:
        # Around the whole call, since hooks such as weight norm's read parameters too.
        with exact_kernels() if weights is None else running_on(self, weights):
            return super().__call__(*args, **kwargs)

    def forward(
        self, *args: Any, weights: Mapping[str, Tensor] | None = None, **kwargs: Any
    ) -> Any:
        if weights is None:
            return super().forward(*args, **kwargs)
        return self(*args, weights=weights, **kwargs)


def functional(module: torch.nn.Module) -> Module:
    """A view of ``module`` whose call takes ``weights=``.

    The two share everything: names, ``Parameter`` objects, hooks and training mode.

    Args:
        module: Any torch module.

    Examples:
        >>> view = functional(torch.nn.Linear(1, 1, bias=False))
        >>> view(torch.ones(1), weights={"weight": torch.tensor([[2.0]])})
        tensor([2.])
    """
    if isinstance(module, Module):
        return module
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise InputError(
            f"functional needs an instance of an unscripted torch.nn.Module, not {module!r}."
        )
    view = _blank_view(type(module))
    view.__dict__ = module.__dict__
    return view


def call_model(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Call a model. A dict or tuple is spread out if it holds the arguments of ``forward``."""
    if args and isinstance(args[0], Embedded):
        with args[0].trunk.skipped(model, args[0].features) as x:
            return call_model(model, x)
    if len(args) == 1 and not kwargs and isinstance(args[0], Mapping | tuple | list):
        names, required = _forward_arguments(model)
        if isinstance(args[0], Mapping):
            if len(names) > 1 and args[0].keys() <= set(names):
                return model(**args[0])
        elif required > 1:
            return model(*args[0])
    return model(*args, **kwargs)


def _forward_arguments(model: torch.nn.Module) -> tuple[list[str], int]:
    """The names of the arguments of ``forward``, and how many of them are required."""
    original = next(c for c in type(model).__mro__ if "forward" in vars(c) and c is not Module)
    _, *parameters = inspect.signature(vars(original)["forward"]).parameters.values()
    variadic = [p for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    children = list(model.children())
    if len(variadic) == len(parameters) == 2 and len(children) == 1:
        return _forward_arguments(children[0])  # a wrapper that passes everything on
    required = [p for p in parameters if p.default is p.empty and p not in variadic]
    return [p.name for p in parameters if p.name != "weights"], len(required)


def _blank_view(original: type) -> Module:
    return object.__new__(_view_class(original))


@functools.cache
def _view_class(original: type) -> type[Module]:
    def reduce(self: Module, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find a class that was made at run time by its name.
        return _blank_view, (original,), self.__getstate__()

    members = {"__reduce_ex__": reduce, "__module__": original.__module__}
    return type(original.__name__, (Module, original), members)
