"""What callers further out ask of the inner loop, without each algorithm passing it along."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from metalearn.core.context_variables import setting
from metalearn.core.weights import Weights


def aliases(weights: Weights) -> Weights:
    return {name: weight.view_as(weight) for name, weight in weights.items()}


@dataclass(frozen=True)
class Requests:
    """
    Attributes:
        keep_graph: False when nobody will differentiate the result.
        before_step: Is shown the weights that each step starts from.
        boundary: Is given the adapting weights between steps, and returns aliases of them.
        recompute: Drop each step's activations, and compute them again for the backward pass.
        masks: For each pruned weight, the entries that may differ from zero.
        first_order: Overrules the algorithm's own choice, for comparing the two.
        copy_unchanged: False when the result is dropped before the model can change.
    """

    keep_graph: bool = True
    before_step: Callable[[Weights], None] | None = None
    boundary: Callable[[Weights], Weights] = aliases
    recompute: bool = False
    masks: dict[str, Tensor] = field(default_factory=dict)
    first_order: bool | None = None
    copy_unchanged: bool = True


_requests: ContextVar[Requests | None] = ContextVar("requests", default=None)


def requests() -> Requests:
    return _requests.get() or Requests()


def requesting(**changes: Any) -> AbstractContextManager[None]:
    return setting(_requests, replace(requests(), **changes))


def watching_steps(watch: Callable[[Weights], None]) -> AbstractContextManager[None]:
    """Show ``watch`` the weights that each step starts from, beside whoever watches already."""
    outer = requests().before_step

    def both(weights: Weights) -> None:
        if outer is not None:
            outer(weights)
        watch(weights)

    return requesting(before_step=both)


@contextmanager
def autograd_enabled() -> Iterator[bool]:
    """Turn autograd on, even in inference mode. Yields whether the caller wants a graph."""
    keep_graph = torch.is_grad_enabled() and requests().keep_graph
    with torch.inference_mode(False), torch.enable_grad(), requesting(keep_graph=keep_graph):
        yield keep_graph


def usable_by_autograd(tensor: Tensor) -> Tensor:
    """Autograd cannot save a tensor that was made in inference mode, but it can save a copy."""
    return tensor.clone() if tensor.is_inference() else tensor
