"""Finding the parts of a graph that would drop the second derivative without an error."""

from collections.abc import Container, Iterable
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction, once_differentiable
from torch.autograd.graph import Node

from metalearn.core.errors import GradientError
from metalearn.core.trees import tensors_in
from metalearn.core.wording import setting

# Every function that the decorator returns shares one code object.
_ONCE_DIFFERENTIABLE = once_differentiable(lambda ctx: None).__code__


def nodes_behind(start: Node | None, stops: Container[Node | None]) -> list[Any]:
    """The autograd nodes that ``start`` leads to, without going past ``stops``."""
    seen: dict[Node | None, None] = {None: None}
    pending = [start]
    while pending:
        if (node := pending.pop()) not in seen:
            seen[node] = None
            if node is not None and node not in stops:
                for earlier, _ in node.next_functions:
                    pending.append(earlier)
    return list(seen)[1:]


def require_second_derivative(loss: Tensor, weights: Iterable[Tensor]) -> None:
    origins = {weight.grad_fn for weight in weights}
    for node in nodes_behind(loss.grad_fn, origins):
        fault = isinstance(node, BackwardCFunction) and _fault(node)
        # What lies before every adapting weight is not part of the inner gradient.
        if fault and not origins.isdisjoint(nodes_behind(node, origins)):
            raise GradientError(f"{fault}, or ask for {setting('algorithm.first_order', True)}.")


def _fault(node: Any) -> str | None:
    function = node._forward_cls
    if function.__name__ == "CompiledFunction":
        return (
            "Part of the model went through torch.compile, which has no second derivative. Take "
            f"that off and use {setting('execution', 'compiled')}"
        )
    if getattr(function.backward, "__code__", None) is _ONCE_DIFFERENTIABLE:
        return (
            f"{function.__name__}.backward is once_differentiable, so the second-order term would "
            "be lost. Write it with differentiable operations and remove the decorator"
        )
    return None


def anchored(earlier: tuple[object, ...], results: object) -> tuple[object, ...]:
    """Keep the graph of thousands of steps from overflowing the stack when it is freed.

    Torch frees a node recursively once Python has looked at it, as ``nodes_behind`` does. So the
    nodes of every hundredth step hold those of the earlier such steps, which are then freed one at
    a time. Returns ``earlier`` with the new nodes.
    """
    fresh = {tensor.grad_fn for tensor in tensors_in(results)}.difference([None, *earlier])
    for node in fresh:
        node.metadata["earlier steps"] = list(earlier)  # type: ignore[union-attr,index]
    return *earlier, *fresh
