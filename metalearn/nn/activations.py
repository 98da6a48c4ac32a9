"""Getting hold of a submodule's output."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_choice
from metalearn.core.trees import map_tensors


class _Activations(dict[str, Any]):
    def __missing__(self, name: str) -> NoReturn:
        raise InputError(
            f"{name!r} was not captured. Name it in capture, and run the model inside."
        )


@contextmanager
def capture(module: torch.nn.Module, *names: str) -> Iterator[dict[str, Any]]:
    """Collect the latest output of each named submodule, ready to be an input of ``grad``.

    That holds even if everything before it is frozen, or a later layer works in place.

    Args:
        module: The module that is called inside the block.
        names: Names of its submodules, as in ``named_modules()``.

    Examples:
        >>> model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.ReLU(inplace=True))
        >>> with capture(model, "0") as activations:
        ...     total = model(torch.tensor([-1.0, 2.0])).sum()
        >>> activations["0"].tolist(), torch.autograd.grad(total, activations["0"])[0].tolist()
        ([-1.0, 2.0], [0.0, 1.0])
    """
    if not names:
        raise InputError("capture needs the name of a submodule, as in capture(model, 'body.0').")
    submodules = dict(module.named_modules(remove_duplicate=False))
    activations = _Activations()

    def keep(name: str, submodule: torch.nn.Module, args: object, output: object) -> object:
        activations[name] = map_tensors(_differentiable_copy, output)
        return map_tensors(Tensor.clone, activations[name])

    with ExitStack() as hooks:
        for name in names:
            require_choice("The submodule", name, submodules)
            hooks.enter_context(submodules[name].register_forward_hook(partial(keep, name)))
        yield activations


def _differentiable_copy(tensor: Tensor) -> Tensor:
    copy = tensor.clone()
    return copy.requires_grad_() if torch.is_grad_enabled() and copy.is_floating_point() else copy
