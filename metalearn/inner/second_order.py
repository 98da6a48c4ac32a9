"""Finding the parts of a graph that would drop the second derivative without an error."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import once_differentiable

from metalearn.core.errors import GradientError

# Every function that the decorator returns shares one code object.
_ONCE_DIFFERENTIABLE = once_differentiable(lambda ctx: None).__code__


def nodes_behind(start: Any, stops: Container[Any]) -> Iterator[Any]:
    """The autograd nodes that ``start`` leads to, without going past ``stops``."""
    seen, pending = {None}, [start]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            if node not in stops:
                pending.extend(earlier for earlier, _ in node.next_functions)


def require_second_derivative(loss: Tensor, weights: Iterable[Tensor]) -> None:
    origins = {weight.grad_fn for weight in weights}
    for node in nodes_behind(loss.grad_fn, origins):
        fault = _fault(getattr(node, "_forward_cls", None))
        # What lies before every adapting weight is not part of the inner gradient.
        if fault and not origins.isdisjoint(nodes_behind(node, origins)):
            raise GradientError(f"{fault}, or ask for first_order=True.")


def _fault(function: Any) -> str | None:
    if function is None:
        return None
    if function.__name__ == "CompiledFunction":
        return (
            "Part of the model went through torch.compile, which has no second derivative. "
            "Take that off and use execution='compiled'"
        )
    if getattr(function.backward, "__code__", None) is _ONCE_DIFFERENTIABLE:
        return (
            f"{function.__name__}.backward is once_differentiable, so the second-order term would "
            "be lost. Write it with differentiable operations and remove the decorator"
        )
    return None
