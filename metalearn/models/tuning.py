"""Which weights of a backbone belong to its last blocks."""

from collections import Counter
from collections.abc import Callable, Iterator

import torch

from metalearn.core.errors import InputError
from metalearn.core.modes import Args, InterceptOperators, Kwargs, Operator
from metalearn.core.trees import tensors_in

_LISTS = torch.nn.ModuleList, torch.nn.Sequential, torch.nn.ModuleDict


def last_blocks(body: torch.nn.Module, count: int, run: Callable[[], object]) -> list[str]:
    """The names of the parameters that ``run`` first uses in the last ``count`` blocks, or later.

    The order of definition would not do: MPNet defines a table last that every block reads.
    """
    first_use: dict[int, int] = {}
    own = set(map(id, body.parameters()))

    def note_use(operator: Operator, args: Args, kwargs: Kwargs) -> object:
        for number in filter(own.__contains__, map(id, tensors_in((args, kwargs)))):
            first_use.setdefault(number, len(first_use))
        return operator(*args, **kwargs)

    with InterceptOperators(note_use):
        run()
    uses = ([first_use.get(id(p)) for p in block.parameters()] for block in _blocks(body))
    used = filter(None, ([place for place in each if place is not None] for each in uses))
    if count > len(starts := sorted(set(map(min, used)))):
        raise InputError(
            f"tune is {count}, but the model has {len(starts)} blocks. Use 'all'.", argument="tune"
        )
    return [n for n, p in body.named_parameters() if first_use.get(id(p), -1) >= starts[-count]]


def _blocks(body: torch.nn.Module) -> list[torch.nn.Module]:
    """A block has several weight matrices, and is in a list in which some class is repeated.

    A stage, which holds blocks, is none. If nothing is repeated, any item of a list is a block.
    """
    kinds: set[type] = set()
    for parent in body.modules():
        is_list = isinstance(parent, _LISTS) or len(set(map(type, parent.children()))) == 1
        counts = Counter(type(child) for child in parent.children() if _matrices(child) > 1)
        repeated = {kind for kind, count in counts.items() if count > 1 and kind not in _LISTS}
        if repeated and (is_list or parent is body):
            kinds |= counts.keys() - set(_LISTS) if is_list else repeated
    innermost = (m for m in body.modules() if sum(type(part) in kinds for part in m.modules()) == 1)
    return [module for module in innermost if type(module) in kinds] or list(_listed(body))


def _listed(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        is_list = isinstance(child, _LISTS)
        yield from filter(_matrices, child.children()) if is_list else _listed(child)


def _matrices(module: torch.nn.Module) -> int:
    return sum(parameter.squeeze().ndim > 1 for parameter in module.parameters())
