"""What callers further out ask of the inner loop, without each algorithm passing it along."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from metalearn.core.weights import Weights


@dataclass(frozen=True)
class Requests:
    """
    Attributes:
        keep_graph: False when nobody will differentiate the result.
        before_step: Is shown the weights that each step starts from.
    """

    keep_graph: bool = True
    before_step: Callable[[Weights], None] | None = None


_requests: ContextVar[Requests | None] = ContextVar("requests", default=None)


def requests() -> Requests:
    return _requests.get() or Requests()


@contextmanager
def requesting(**changes: Any) -> Iterator[None]:
    token = _requests.set(replace(requests(), **changes))
    try:
        yield
    finally:
        _requests.reset(token)


@contextmanager
def autograd_enabled() -> Iterator[bool]:
    """Turn autograd on, even in inference mode. Yields whether the caller wants a graph."""
    keep_graph = torch.is_grad_enabled() and requests().keep_graph
    with torch.inference_mode(False), torch.enable_grad(), requesting(keep_graph=keep_graph):
        yield keep_graph


def usable_by_autograd(tensor: Tensor) -> Tensor:
    """Autograd cannot save a tensor that was made in inference mode, but it can save a copy."""
    return tensor.clone() if tensor.is_inference() else tensor
