"""Finding the parts of a graph that would drop the second derivative without an error."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import once_differentiable

from metalearn.core.errors import GradientError
from metalearn.core.trees import tensors_in
from metalearn.core.wording import setting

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
            raise GradientError(f"{fault}, or ask for {setting('algorithm.first_order', True)}.")


def _fault(function: Any) -> str | None:
    if function is None:
        return None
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


class GraphAnchors:
    """Keeps the graph of thousands of steps from overflowing the stack when it is freed.

    Torch frees a node recursively once Python has looked at it, as ``nodes_behind`` does. So every
    hundredth step holds all the earlier ones of those, and lets them go one at a time.
    """

    def __init__(self) -> None:
        self._nodes: list[Any] = []

    def after_step(self, step: int, results: Any) -> None:
        if step % 100 == 99:
            earlier, nodes = list(self._nodes), {t.grad_fn for t in tensors_in(results)} - {None}
            for node in (fresh := nodes.difference(earlier)):
                node.metadata["earlier steps"] = earlier  # type: ignore[union-attr,index]
            self._nodes += fresh
