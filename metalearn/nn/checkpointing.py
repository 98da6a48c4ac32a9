"""Making ``torch.utils.checkpoint`` recompute a segment with the weights it first ran with.

Fast weights are in a module only during its forward pass, but a checkpointed segment runs again in
the backward pass. Models call ``checkpoint`` themselves, so its ``context_fn`` argument is out of
reach. Two of torch's private entry points are therefore extended, once. Outside a call with
explicit weights or exact kernels, both behave as they did.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from torch.utils import checkpoint as torch_checkpoint

from metalearn.core.randomness import resumed
from metalearn.core.scope import Scope, current_scope, scope_with

Value = TypeVar("Value")


@contextmanager
def replayable(make_context: Callable[[], AbstractContextManager[Value]]) -> Iterator[Value]:
    """Enter a context now, and again whenever a segment checkpointed inside it is recomputed."""
    _extend_torch()
    with make_context() as value, scope_with(replays=(*current_scope().replays, make_context)):
        yield value


def on_checkpoint(notify: Callable[[], None]) -> AbstractContextManager[None]:
    """Call ``notify`` whenever a segment is checkpointed inside the block."""
    return scope_with(on_checkpoint=notify)


def _snapshot(scope: Scope) -> Scope:
    """A copy whose random stream stays at its present position."""
    return replace(scope, stream=scope.stream and replace(scope.stream))


def _replay(scope: Scope, recompute: Callable[..., Any], *args: Any) -> Any:
    with resumed(_snapshot(scope)), ExitStack() as contexts:
        for make_context in scope.replays:
            contexts.enter_context(make_context())
        return recompute(*args)


@functools.cache
def _extend_torch() -> None:
    frame: Any = torch_checkpoint._CheckpointFrame
    reentrant: Any = torch_checkpoint.CheckpointFunction
    start_frame = frame.__init__

    def start_replayable_frame(self: Any, *args: Any, **kwargs: Any) -> None:
        start_frame(self, *args, **kwargs)
        scope = current_scope()
        if scope.on_checkpoint is not None:
            scope.on_checkpoint()
        if scope.replays:
            self.recompute_fn = functools.partial(_replay, _snapshot(scope), self.recompute_fn)

    def apply(cls: type, *args: Any) -> Any:
        if cls is not reentrant or not current_scope().replays:
            return super(reentrant, cls).apply(*args)
        # The reentrant form supports neither autograd.grad nor a second derivative.
        function, preserve_rng_state, *inputs = args
        return torch_checkpoint.checkpoint(
            function, *inputs, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )

    frame.__init__, reentrant.apply = start_replayable_frame, classmethod(apply)
