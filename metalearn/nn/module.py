"""The base of functional modules, and ``functional`` for modules that lack it."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from metalearn.core.checkpointing import extend_checkpointing
from metalearn.core.errors import invalid
from metalearn.core.kernels import active_kernels, exact_kernels
from metalearn.core.modes import Args, Kwargs
from metalearn.nn.binding import bind
from metalearn.nn.weights import completed


class Module(torch.nn.Module):
    """A module whose call takes ``weights=``.

    Write ``forward`` as for any torch module. The weights reach every submodule and parameter
    without being passed along. A parameter that they do not name keeps its own value, and
    a tied one goes by its first name. Fused kernels without higher derivatives are replaced.

    The call runs on a shallow copy of the module, so what ``forward`` assigns to attributes is not
    kept. A model that refers to its own layers from a hook or a list, or that keeps state in plain
    attributes, cannot be copied. It is changed in place for the call, and threads take turns.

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
        self, *args: object, weights: Mapping[str, Tensor] | None = None, **kwargs: object
    ) -> Any:
        is_compiling = torch.compiler.is_dynamo_compiling()
        if weights is not None and is_compiling:
            return compilable_call(self, weights, args, kwargs)
        if weights is not None:
            return bind(self, weights).call(lambda bound: super().__call__(*args, **kwargs))
        if is_compiling or active_kernels() or torch.compiler.is_exporting():
            return super().__call__(*args, **kwargs)
        extend_checkpointing()
        with exact_kernels():
            return super().__call__(*args, **kwargs)

    def forward(
        self, *args: object, weights: Mapping[str, Tensor] | None = None, **kwargs: object
    ) -> Any:
        if weights is None:
            return super().forward(*args, **kwargs)
        return self(*args, weights=weights, **kwargs)


def compilable_call(
    module: torch.nn.Module, weights: Mapping[str, Tensor], args: Args, kwargs: Kwargs
) -> object:
    """In place of ``bind`` under ``torch.compile``, which understands only torch's own way."""
    weights = completed(module, dict(module.named_parameters()), weights)
    buffers = {name: weights.get(name, own).clone() for name, own in module.named_buffers()}
    return torch.func.functional_call(module, {**weights, **buffers}, args, kwargs)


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
        raise invalid("module", module, "an instance of an unscripted torch.nn.Module")
    view = _blank_view(type(module))
    view.__dict__ = module.__dict__
    return view


def call_model(model: torch.nn.Module, x: object) -> Any:
    """A dict or tuple is spread out if it holds the arguments of the model's ``forward``."""
    if not isinstance(x, Tensor) and isinstance(x, Mapping | tuple | list):
        names, required = _forward_arguments(model)
        if isinstance(x, Mapping) and len(names) > 1 and x.keys() <= set(names):
            return model(**x)
        if not isinstance(x, Mapping) and required > 1:
            return model(*x)
    return model(x)


def call_with(model: torch.nn.Module, args: Args, kwargs: Kwargs) -> object:
    """Pass on a user's call, in which a single input may need to be spread out."""
    return call_model(model, args[0]) if len(args) == 1 and not kwargs else model(*args, **kwargs)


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
    def reduce(self: Module, protocol: int) -> tuple[object, ...]:
        # Pickle cannot find a class that was made at run time by its name.
        return _blank_view, (original,), self.__getstate__()

    members = {"__reduce_ex__": reduce, "__module__": original.__module__}
    return type(original.__name__, (Module, original), members)
