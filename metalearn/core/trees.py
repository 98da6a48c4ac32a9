"""Tensors nested in dicts, tuples and lists: weights, batches and model outputs."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from types import NoneType
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

#: Tensors under the names that ``named_parameters()`` and ``named_buffers()`` give.
Weights: TypeAlias = dict[str, Tensor]
#: The inputs or the targets of some examples.
Batch: TypeAlias = Tensor | Mapping[str, "Batch"] | Sequence["Batch"] | None

Tree = TypeVar("Tree")
#: Ruled out first, since a test against an abstract class is slow.
_SCALARS = (NoneType, int, float, str)


def map_tensors(function: Callable[[Tensor], object], tree: object) -> Any:
    """Rebuild ``tree`` with ``function`` applied to each tensor; other values stay."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, (tuple, list)):
        items = [function(v) if isinstance(v, Tensor) else map_tensors(function, v) for v in tree]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    if isinstance(tree, _SCALARS) or not isinstance(tree, Mapping):
        return tree
    mapped = {name: map_tensors(function, value) for name, value in tree.items()}
    # Structured outputs are dicts whose fields are read as attributes.
    return type(tree)(**mapped) if is_dataclass(tree) else mapped


def tensors_in(tree: object) -> Iterator[Tensor]:
    """The tensors, in the order in which ``map_tensors`` visits them."""
    found, pending = [], [tree]
    while pending:
        if isinstance(value := pending.pop(), Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            pending += reversed(value)
        elif not isinstance(value, _SCALARS) and isinstance(value, Mapping):
            pending += reversed(list(value.values()))
    return iter(found)


def refilled(tree: Tree, tensors: Iterable[Tensor]) -> Tree:
    """The same tree with these tensors, in the order of ``tensors_in``."""
    return map_tensors(partial(next, iter(tensors)), tree)


def as_bytes(tensor: Tensor) -> Tensor:
    """Its values in row-major order, as a flat ``uint8`` tensor on the CPU, to hash."""
    values = tensor.detach().cpu().to_dense().resolve_conj().flatten()
    # Not contiguous(), which keeps the stride of a single value, and view() refuses that.
    return values.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def byte_size(tree: object) -> int:
    """The memory that the dense tensors in ``tree`` take."""
    return sum(tensor.nbytes for tensor in tensors_in(tree) if tensor.layout == torch.strided)


def layout_of(tree: object, skip: int = 0) -> Hashable:
    """A value that is equal for two trees that differ only in the contents of their tensors.

    The first ``skip`` axes of each tensor do not count.
    """
    if isinstance(tree, Tensor):
        return tree.shape[skip:], tree.dtype, tree.device, tree.layout
    if isinstance(tree, Mapping):
        return tuple((name, layout_of(value, skip)) for name, value in tree.items())
    if isinstance(tree, tuple | list):
        return type(tree), *[layout_of(value, skip) for value in tree]
    return tree if isinstance(tree, Hashable) else id(tree)


def dotted(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts: ``{"a": {"b": 1}}`` becomes ``{"a.b": 1}``."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        is_nested = isinstance(value, Mapping)
        flat |= dotted(value, f"{prefix}{name}.") if is_nested else {f"{prefix}{name}": value}
    return flat


def count_of(batch: object) -> int:
    return len(next(tensors_in(batch)))


def rows_of(batch: Tree, rows: Tensor | slice | list[int] | int) -> Tree:
    return map_tensors(lambda tensor: tensor[rows], batch)


def concatenated(batches: Sequence[Tree]) -> Tree:
    columns = map(torch.cat, zip(*map(tensors_in, batches), strict=True))
    return batches[0] if len(batches) == 1 else refilled(batches[0], columns)


def outline(tree: Tree) -> Tree:
    """For a ``repr``: the tree with each tensor shown as its type and shape."""
    return map_tensors(lambda t: _Unquoted(f"{t.dtype}{[*t.shape]}".removeprefix("torch.")), tree)


class _Unquoted(str):
    __repr__ = str.__str__
