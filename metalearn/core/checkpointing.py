"""Making ``torch.utils.checkpoint`` recompute a segment as it first ran.

The backward pass must give the segment the same stand-in kernels and random numbers. Models call
``checkpoint`` themselves, so its ``context_fn`` argument is out of reach. Two of torch's private
entry points are therefore extended, once. Outside this package's calls they behave as before.
"""

import contextvars
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch.utils import checkpoint as torch_checkpoint

from metalearn.core.kernels import active_kernels, exact_kernels
from metalearn.core.scope import Scope, Setting, current_scope

MakeContext: TypeAlias = Callable[[], AbstractContextManager[object]]

_replayed: contextvars.ContextVar[tuple[MakeContext, ...]]
_replayed = contextvars.ContextVar("replayed", default=())


@contextmanager
def replayable(make_context: MakeContext) -> Iterator[None]:
    """Enter a context now, and again whenever a segment checkpointed inside it is recomputed."""
    with make_context(), Setting(_replayed, (*_replayed.get(), make_context)):
        yield


def innermost_checkpoint() -> object:
    """A value that differs inside and outside each checkpointed segment."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def _snapshot(scope: Scope) -> Scope:
    """A copy whose random stream stays at its present position."""
    return scope._replace(stream=scope.stream and replace(scope.stream))


def _replay(scope: Scope, recompute: Callable[..., object], *args: object) -> object:
    with ExitStack() as contexts:
        for make_context in _replayed.get():
            contexts.enter_context(make_context())
        with exact_kernels(scope=_snapshot(scope)):
            return recompute(*args)


@functools.cache
def extend_checkpointing() -> None:
    frame: Any = torch_checkpoint._CheckpointFrame
    reentrant: Any = torch_checkpoint.CheckpointFunction
    start_frame = frame.__init__

    def start_replayable_frame(self: Any, *args: object, **kwargs: object) -> None:
        start_frame(self, *args, **kwargs)
        if active_kernels():
            context, scope = contextvars.copy_context(), _snapshot(current_scope())
            self.recompute_fn = functools.partial(context.run, _replay, scope, self.recompute_fn)

    def apply(cls: type, *args: Any) -> object:
        if cls is not reentrant or not active_kernels():
            return super(reentrant, cls).apply(*args)
        # The reentrant form supports neither autograd.grad nor a second derivative.
        function, preserve_rng_state, *inputs = args
        return torch_checkpoint.checkpoint(
            function, *inputs, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )

    frame.__init__, reentrant.apply = start_replayable_frame, classmethod(apply)
