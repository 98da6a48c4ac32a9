"""Working with the other ranks of a ``torchrun`` job. Each function also works without one."""

import importlib
import os
import time
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from metalearn.core.errors import InputError, MetalearnError, RunError, first_line
from metalearn.core.wording import setting

Value = TypeVar("Value")

if "RANK" in os.environ and dist.is_available():
    # Its functions have the present process group as a default argument, and torch imports it with
    # the first optimizer. A group that is held so cannot be destroyed, and its threads may abort
    # the process as Python exits.
    importlib.import_module("torch.distributed.nn")


def rank() -> int:
    return dist.get_rank() if _is_joined() else 0


def rank_count() -> int:
    return dist.get_world_size() if _is_joined() else 1


@contextmanager
def joined(*, on_cuda: bool) -> Iterator[None]:
    """Join the job that launched this process, if there is one and nobody has joined it yet."""
    if _is_joined() or int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield
        return
    if on_cuda:
        torch.cuda.set_device(own_gpu())
    timeout = timedelta(seconds=float(os.environ.get("METALEARN_RANK_TIMEOUT", 900)))
    with _explained():
        store, number, count = next(dist.rendezvous("env://", timeout=timeout))
        attempt = _fresh_name(dist.PrefixStore("metalearn", store), number, count, timeout)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if on_cuda else "gloo",
            store=dist.PrefixStore(f"metalearn/{attempt}", store),
            rank=number,
            world_size=count,
            timeout=timeout,
        )
    try:
        yield
        with _explained():
            dist.barrier()  # no rank closes its connections while another still reads
    finally:
        dist.destroy_process_group()


def own_gpu() -> int:
    """The number of this rank's GPU."""
    count, local = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", 0))
    if count == 1 and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == 1:
        return 0
    if local >= count:
        raise InputError(
            f"This is process {local + 1} on its machine, which has {count} GPUs. Start one for "
            f"each GPU, with --nproc-per-node={count}, or train on the CPU."
        )
    return local


def _fresh_name(store: dist.Store, number: int, count: int, timeout: timedelta) -> str:
    """A name that the living ranks agree on.

    The store outlives a restart, and still holds the keys left by workers from before it.
    """
    own, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    if number:
        store.set(f"hello/{number}", own)
        name = store.get(f"answer/{own}").decode()
        store.add(f"agreed/{name}", 1)
        return name
    while store.add(f"agreed/{own}", 0) < count - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("not all ranks have come")
        for other in range(1, count):
            store.set(f"answer/{store.get(f'hello/{other}').decode()}", own)
        time.sleep(0.05)
    return own


def own_share(numbers: range) -> range:
    """This rank's run of ``numbers``. The runs differ in length by one at most."""
    start, stop = (-(-len(numbers) * r // rank_count()) for r in (rank(), rank() + 1))
    return numbers[start:stop]


def move_to_own_gpu(module: torch.nn.Module) -> None:
    """A script's ``.cuda()`` ran before each rank had chosen its GPU, and so took the first."""
    devices = {parameter.device for parameter in module.parameters()}
    if rank_count() > 1 and devices == {torch.device("cuda", 0)}:
        module.cuda(torch.cuda.current_device())


def require_joined() -> None:
    if not _is_joined() and int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
        raise InputError(
            "This process is one rank of a job, but has not joined it. Call "
            "torch.distributed.init_process_group() first."
        )


def all_reduce(tensor: Tensor) -> None:
    with _explained():
        dist.all_reduce(tensor)


def from_every_rank(value: Value) -> list[Value]:
    values = [value] * rank_count()
    if len(values) > 1:
        with _explained():
            dist.all_gather_object(values, value)
    return values


def on_first_rank(function: Callable[[], Value]) -> Value:
    """Call ``function`` on the first rank only. Every rank gets its result or its error."""
    if rank_count() == 1:
        return function()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [function()]
        except MetalearnError as error:
            outcome = [error]
    with _explained():
        dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], MetalearnError):
        raise outcome[0]
    return outcome[0]


def take_first_ranks(tensors: Sequence[Tensor]) -> None:
    """Overwrite each tensor with the first rank's."""
    if rank_count() == 1:
        return
    for tensor in tensors:
        value = tensor.detach().contiguous()
        with _explained():
            dist.broadcast(value, 0)
        tensor.detach().copy_(value)


def _is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "nccl" in str(error).lower() and "timeout" not in str(error).lower():
            raise RunError(f"NCCL failed: {error}\nNCCL_DEBUG=INFO shows more.") from error
        raise RunError(
            f"Rank {os.environ.get('RANK', rank())} lost another rank, which has died or does not "
            f"answer ({first_line(error).rpartition('] ')[2][:70]}). Look for that rank's own "
            f"message. Resume with {setting('resume', True)}, or let torchrun do so with "
            "--max-restarts."
        ) from error


class Reducer:
    """A rank may lack some of the names, or all of them. What no rank has stays absent."""

    def __init__(self) -> None:
        self._layout: dict[Hashable, tuple[torch.Size, torch.dtype]] = {}

    def sum_over_ranks(
        self, own: Mapping[Hashable, Tensor], like: Tensor
    ) -> dict[Hashable, Tensor]:
        """``like`` gives the device, and the least precision, of the exchange."""
        layout = {name: (tensor.shape, tensor.dtype) for name, tensor in own.items()}
        if self._layout and (sums := self._exchange(own, layout, like)) is not None:
            return sums
        for other in from_every_rank(layout):
            self._layout |= other
        return self._exchange(own, {}, like) or {}

    def _exchange(
        self, own: Mapping[Hashable, Tensor], layout: Mapping[Hashable, object], like: Tensor
    ) -> dict[Hashable, Tensor] | None:
        """Return ``None`` if any rank has a tensor that the agreed layout has no place for."""
        is_stale = any(self._layout.get(name) != entry for name, entry in layout.items())
        own = {} if is_stale else own
        parts = [
            own[name] if name in own else like.new_zeros(shape, dtype=dtype)
            for name, (shape, dtype) in self._layout.items()
        ]
        parts = [torch.view_as_real(p.resolve_conj()) if p.is_complex() else p for p in parts]
        parts.append(torch.tensor([*(name in own for name in self._layout), is_stale]))
        dtype = torch.promote_types(like.dtype, torch.float32)
        flat = torch.cat([part.reshape(-1).to(like.device, dtype) for part in parts])
        all_reduce(flat)
        *sums, flags = flat.split([part.numel() for part in parts])
        *holders, stale_ranks = flags.tolist()
        if stale_ranks:
            return None
        return {
            name: _restored(summed, *entry)
            for (name, entry), summed, count in zip(
                self._layout.items(), sums, holders, strict=True
            )
            if count
        }


def _restored(flat: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    values = torch.complex(flat[0::2], flat[1::2]) if dtype.is_complex else flat
    return values.view(shape).to(dtype)


#: ``report(done, total)`` hears of finished tasks. It may raise ``Interrupted`` to end the work.
Report = Callable[[int, int], None]


class Interrupted(KeyboardInterrupt):
    """Some rank was told to stop while tasks were being scored."""


def shared_among_ranks(
    work: Callable[[range, Callable[[int], None]], Value], count: int, report: Report
) -> list[Value]:
    """Call ``work(numbers, advance)`` with this rank's share, and return every rank's result.

    If one rank is interrupted, they all raise ``Interrupted``.
    """
    numbers, done = own_share(range(count)), 0

    def advance(tasks: int) -> None:
        nonlocal done
        done = min(done + tasks, len(numbers))
        report(done * count // len(numbers) if numbers else count, count)

    try:
        advance(0)
        own = [work(numbers, advance)]
    except Interrupted:
        own = []
    shares = from_every_rank(own)
    if not all(shares):
        raise Interrupted
    return [share for (share,) in shares]
