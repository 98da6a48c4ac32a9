"""Random numbers as pure functions of a key and a position.

The hash serves Python integers, NumPy arrays and tensors. Its words have 32 bits and its
multipliers 31, so that no product overflows a signed 64-bit integer. The operators wrap it for
traced graphs, and take any number of keys.
"""

import json
from typing import Any, TypeAlias

import torch
from torch import Tensor

from metalearn.core.modes import TorchFunction

#: A tensor where a graph is traced, since the key then differs from task to task.
Key: TypeAlias = int | Tensor
_WORD = 2**32 - 1


def _scramble(word: Any) -> Any:
    word = ((word ^ (word >> 16)) * 0x21F0AAAD) & _WORD
    word = ((word ^ (word >> 15)) * 0x735A2D97) & _WORD
    return word ^ (word >> 15)


def random_words(key: Any, positions: Any) -> Any:
    """Uniform integers below 2**32, one for each position."""
    low, high = key & _WORD, (key >> 32) & _WORD
    return _scramble(_scramble((positions + _scramble(low)) & _WORD) ^ high)


def fold(key: Any, number: Any) -> Any:
    """A new 63-bit key that is independent of ``key`` and of every other ``number``."""
    low = random_words(key, number)
    high = _scramble((low + (key & _WORD)) & _WORD) ^ _scramble(((key >> 32) + number) & _WORD)
    return ((high >> 1) << 32) | low


def _uniform_numbers(keys: Tensor, count: int) -> Tensor:
    """Numbers strictly between 0 and 1 that float32 holds exactly: ``count`` for each key."""
    words = random_words(keys.unsqueeze(-1), torch.arange(count, device=keys.device))
    return ((words >> 9).to(torch.float32) + 0.5) / 2**23


def _first_folds(keys: Tensor, count: int) -> Tensor:
    return fold(keys.unsqueeze(-1), torch.arange(1, count + 1, device=keys.device))


def _operator(name: str, arguments: str, run: TorchFunction, fake: Any = None) -> Any:
    """Register a function as one operator. Inlining a hash makes compiling very slow."""
    torch.library.define(f"metalearn::{name}", f"({arguments}) -> Tensor")
    torch.library.impl(f"metalearn::{name}", "default", run)
    torch.library.register_fake(f"metalearn::{name}", fake or run)
    return getattr(torch.ops.metalearn, name).default


FOLD = _operator("fold", "Tensor keys, int number", fold)
FOLDS = _operator("folds", "Tensor keys, int number", _first_folds)
UNIFORM = _operator("uniform", "Tensor keys, int number", _uniform_numbers)


def _blank(keys: Tensor, *arguments: Any) -> Tensor:
    *_, size, dtype = arguments
    return keys.new_empty((*keys.shape, *size), dtype=dtype)


def _draw(
    keys: Tensor, parameters: list[Tensor], call: str, size: list[int], dtype: torch.dtype
) -> Tensor:
    """For each key, call one of torch's samplers on the CPU, with a generator seeded by it.

    ``call`` is the sampler's name, a space, and a JSON list of its arguments after ``parameters``.
    A name that ends in an underscore is that of a method which fills a tensor.
    """
    parameters, size = parameters or [], size or []  # compiled code passes an empty list as None
    name, _, arguments = call.partition(" ")
    numbers, generator, rows = json.loads(arguments), torch.Generator(), []
    tables = [each.cpu().reshape(keys.numel(), *each.shape[keys.ndim :]) for each in parameters]
    for key, *own in zip(keys.flatten().tolist(), *tables, strict=True):
        generator.manual_seed(key)
        owner = torch.empty(size, dtype=dtype) if name.endswith("_") else torch
        rows.append(getattr(owner, name)(*own, *numbers, generator=generator))
    return torch.stack(rows).reshape((*keys.shape, *size)).to(keys.device, dtype)


def _draw_for_each_task(info: Any, axes: Any, keys: Tensor, parameters: Any, *rest: Any) -> Any:
    def by_task(tensor: Tensor, axis: int | None) -> Tensor:
        if axis is None:
            return tensor.expand(info.batch_size, *tensor.shape)
        return tensor.movedim(axis, 0)

    return DRAW(by_task(keys, axes[0]), list(map(by_task, parameters, axes[1] or ())), *rest), 0


_DRAW_ARGUMENTS = "Tensor keys, Tensor[] parameters, str call, int[] size, ScalarType dtype"
DRAW = _operator("draw", _DRAW_ARGUMENTS, _draw, _blank)
torch.library.register_vmap("metalearn::draw", _draw_for_each_task)
