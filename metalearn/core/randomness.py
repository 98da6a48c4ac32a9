"""Randomness inside a task, as a pure function of (task key, inner step, call number).

The global generator would give each execution other dropout masks, since they visit tasks in
different orders.
"""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.devices import random_state_kept, seed_generators
from metalearn.core.keys import DRAW, FOLD, UNIFORM, Key, fold
from metalearn.core.modes import Args, Kwargs, Operator
from metalearn.core.scope import RandomStream, current_scope


def subkey(key: Key, number: int) -> Key:
    return fold(key, number) if isinstance(key, int) else FOLD(key, number)


def next_key() -> Key | None:
    """A fresh key from the current task's stream, or ``None`` where no task has a key."""
    stream = current_scope().stream
    if stream is None:
        return None
    stream.calls += 1
    return subkey(stream.key, stream.calls)


@contextmanager
def rewinding() -> Iterator[None]:
    """After the block, the task's stream continues as if the block had drawn nothing."""
    stream = current_scope().stream or RandomStream(0)
    calls = stream.calls
    yield
    stream.calls = calls


@contextmanager
def seeded_by(key: int) -> Iterator[None]:
    """Make torch's global generators depend on a task's key alone, for the length of the block."""
    with random_state_kept():
        seed_for_task(key)
        yield


def seed_for_task(key: int) -> None:
    seed_generators(fold(key, 2**31))


def draw_by_key(operator: Operator, args: Args, kwargs: Kwargs) -> object:
    """Works below autograd, so it also sees the dropout inside attention and recurrent layers."""
    draw = _DRAWS.get(operator.overloadpacket.__name__)
    if draw is None or kwargs.get("generator") is not None:
        return operator(*args, **kwargs)
    drawn = draw(*args, **{n: v for n, v in kwargs.items() if n not in ("generator", "out")})
    out = kwargs.get("out")
    return drawn if out is None else out.resize_(drawn.shape).copy_(drawn)


def draws_random_numbers(operator: Operator) -> bool:
    return operator in (UNIFORM, DRAW) or torch.Tag.nondeterministic_seeded in operator.tags


def _uniform(like: Tensor) -> Tensor:
    return UNIFORM(torch.as_tensor(next_key(), device=like.device), like.numel()).view(like.shape)


def _uniform_like(like: Tensor) -> Tensor:
    return _uniform(like).to(like.dtype)


def _normal_like(like: Tensor) -> Tensor:
    centred = (2 * _uniform(like) - 1).to(torch.promote_types(like.dtype, torch.float32))
    return (math.sqrt(2) * torch.erfinv(centred)).to(like.dtype)


def _bernoulli(like: Tensor, p: float | Tensor | None = None) -> Tensor:
    return (_uniform(like) < (like if p is None else p)).to(like.dtype)


def _fused_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _uniform(x) < 1 - p
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def _normal(
    mean: float | Tensor, std: float | Tensor = 1.0, size: list[int] | None = None, **options: Any
) -> Tensor:
    if size is None:
        like = torch.broadcast_tensors(*(p for p in (mean, std) if isinstance(p, Tensor)))[0]
    else:
        like = torch.empty(size, **options)
    return mean + std * _normal_like(like)


def _sampled(name: str, like: Tensor, parameters: list[Tensor], *numbers: float | None) -> Tensor:
    """What torch's sampler ``name`` gives, in the shape and the type of ``like``."""
    key = torch.as_tensor(next_key(), device=like.device)
    # Inductor puts strings into C++ unescaped, so this one has no double quotes.
    return DRAW(key, parameters, f"{name} {json.dumps(numbers)}", list(like.shape), like.dtype)


def _fill(name: str, x: Tensor, *numbers: float | None) -> Tensor:
    return x.copy_(_sampled(name, x, [], *numbers))


def _elementwise(name: str, *parameters: Tensor) -> Tensor:
    return _sampled(name, parameters[0], list(parameters))


def _randint(*args: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    like = torch.empty(args[-1], dtype=dtype or torch.long, **options)
    return _sampled("random_", like, [], *args[:-1])


def _randint_like(x: Tensor, *bounds: float, **options: Any) -> Tensor:
    return _sampled("random_", torch.empty_like(x, **options), [], *map(int, bounds))


def _randperm(count: int, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    return _sampled("randperm", torch.empty(count, dtype=dtype or torch.long, **options), [], count)


def _multinomial(shares: Tensor, count: int, replacement: bool = False) -> Tensor:
    like = torch.empty((*shares.shape[:-1], count), dtype=torch.long, device=shares.device)
    return _sampled("multinomial", like, [shares], count, replacement)


_FILLS = ("random_", "exponential_", "cauchy_", "geometric_", "log_normal_")
_ELEMENTWISE = ("poisson", "binomial", "_standard_gamma", "_sample_dirichlet")
_DRAWS: dict[str, Callable[..., Any]] = {
    **{name: partial(_fill, name) for name in _FILLS},
    **{name: partial(_elementwise, name) for name in _ELEMENTWISE},
    "normal": _normal,
    "randint": _randint,
    "randint_like": _randint_like,
    "randperm": _randperm,
    "multinomial": _multinomial,
    "bernoulli": _bernoulli,
    "bernoulli_": lambda x, p=0.5: x.copy_(_bernoulli(x, p)),
    "native_dropout": _fused_dropout,
    "rand": lambda *args, **options: _uniform_like(torch.empty(*args, **options)),
    "rand_like": lambda *args, **options: _uniform_like(torch.empty_like(*args, **options)),
    "uniform_": lambda x, low=0, high=1: x.copy_(low + (high - low) * _uniform_like(x)),
    "randn": lambda *args, **options: _normal_like(torch.empty(*args, **options)),
    "randn_like": lambda *args, **options: _normal_like(torch.empty_like(*args, **options)),
    "normal_": lambda x, mean=0, std=1: x.copy_(mean + std * _normal_like(x)),
}
#: Torch's functions that draw by one of those operators, but have another name.
_LAYERS = (
    *("dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d", "feature_dropout"),
    *("alpha_dropout", "feature_alpha_dropout", "gumbel_softmax", "lstm", "gru", "rnn_tanh"),
    *("rnn_relu", "multi_head_attention_forward", "scaled_dot_product_attention"),
)
_FOUND = (getattr(home, name, None) for name in (*_DRAWS, *_LAYERS) for home in (torch, F, Tensor))
#: Torch's functions that may draw random numbers.
MAY_DRAW = frozenset(filter(None, _FOUND))
