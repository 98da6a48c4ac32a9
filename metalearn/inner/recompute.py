"""Trading time for memory: inner steps that are computed again in the backward pass.

A single step keeps its graph, but not the tensors that the graph saved. A long loop becomes one
node of the graph, whose memory grows with the logarithm of its length.
"""

import contextvars
import ctypes
import gc
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from metalearn.core.devices import random_state, random_state_kept, set_random_state
from metalearn.core.driver import Carried, LongLoop
from metalearn.core.errors import GradientError
from metalearn.core.modes import Args, InterceptOperators, Kwargs, Operator, attributes_set
from metalearn.core.scope import current_scope
from metalearn.core.trees import Tree, refilled, tensors_in
from metalearn.inner.replay import NOT_REPEATABLE, Gradients, Replay, pull_back

#: Takes one inner step, and returns the next state and the loss.
Step = Callable[[], tuple[Carried, Tensor]]

_LARGE_VALUES = 2**20


class Surroundings:
    """The present scope, autocast settings and random state, in which to take a step again."""

    def __init__(self) -> None:
        self.is_traced, self._random_state = current_scope().driver.is_traced, random_state()
        self._context = contextvars.copy_context()
        accelerator = torch.accelerator.current_accelerator() or torch.device("cpu")
        casting = filter(torch.is_autocast_enabled, ("cpu", accelerator.type))
        self._autocast = {device: torch.get_autocast_dtype(device) for device in casting}

    def run(self, function: Callable[..., Tree], *args: object) -> Tree:
        with torch.enable_grad(), random_state_kept(), ExitStack() as precision:
            set_random_state(self._random_state)
            for device, dtype in self._autocast.items():
                precision.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            return self._context.run(function, *args)


class Recomputed:
    """Runs ``step``, and runs it again when a backward pass first needs the tensors that it saved.

    Unlike torch's checkpoint, this lets the step take a gradient itself without a further run.
    """

    def __init__(self, step: Step) -> None:
        self._step, self._surroundings, self._is_running = step, Surroundings(), False

    def first_run(self) -> tuple[Carried, Tensor]:
        result = self._run()
        self._loss, self._shapes = result[1].detach(), [t.shape for t in self._saved.values()]
        self._is_large = sum(t.numel() for t in self._saved.values() if t.is_cpu) > _LARGE_VALUES
        self._saved.clear()
        self._return_freed_pages()
        return result

    def _run_again(self) -> None:
        self._return_freed_pages()
        loss = self._surroundings.run(self._run)[1].detach()
        rounding = torch.finfo(loss.dtype).eps ** 0.75
        is_same = self._surroundings.is_traced or loss.allclose(self._loss, rounding, 0, True)
        if not is_same or self._shapes != [tensor.shape for tensor in self._saved.values()]:
            raise GradientError(NOT_REPEATABLE)

    def _run(self) -> tuple[Carried, Tensor]:
        self._saved: dict[int, Tensor] = {}
        running = attributes_set((self, "_is_running", True))
        with running, saved_tensors_hooks(self._pack, self._unpack):
            return self._step()

    def _pack(self, tensor: Tensor) -> int:
        self._saved[len(self._saved)] = tensor.detach()
        return len(self._saved) - 1

    def _unpack(self, number: int) -> Tensor:
        if self._is_running:
            return self._saved[number]
        if number not in self._saved:
            self._run_again()
        return self._saved.pop(number)

    def _return_freed_pages(self) -> None:
        """Graph nodes stay between a step's freed tensors, and glibc cannot reuse the gaps."""
        is_worth_it = self._is_large and sys.platform == "linux"
        if is_worth_it and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)


#: A loop with fewer steps than this keeps a graph for each of them.
FEWEST_STEPS = 32


def require_first_derivative() -> None:
    if torch.is_grad_enabled():
        raise GradientError(
            f"An inner loop of {FEWEST_STEPS} steps or more can be differentiated only once when "
            "it is recomputed or traced. Turn recompute off, and use the loop execution."
        )


def with_checkpoints(loop: LongLoop) -> Carried:
    """Take the steps without a graph, and again in segments when a backward pass needs them."""
    surroundings, first_pass = Surroundings(), _FirstPass(loop)
    replay = Replay(replace(loop, take_step=first_pass.take_step))
    schedule = replay.schedule(replay.default_memory())
    segments = replay.last_to_first(schedule)
    end = replay.without_graph(*(last := next(segments))).state
    # The checkpoints on the way to the end serve the first backward pass.
    ready, outside = [chain([last], segments)], first_pass.finish()

    def backward(gradients: Gradients) -> Gradients:
        for segment in ready.pop() if ready else replay.last_to_first(schedule):
            gradients = pull_back(replay.with_graph(*segment), gradients, outside)
        return gradients

    inputs = *tensors_in(loop.start), *outside
    return refilled(end, _Checkpointed.apply(partial(surroundings.run, backward), end, *inputs))


def _refuse_kept_graph(gradient: Tensor | None = None) -> NoReturn:
    raise GradientError(
        f"The inner loss keeps tensors from its steps, which have no exact graph in a recomputed "
        f"loop of {FEWEST_STEPS} steps or more. Detach what you keep, use trajectory for the "
        "weights at each step, or turn recompute off."
    )


class _FirstPass:
    """Notes the outside tensors that the steps use, and refuses a loss that keeps their graph."""

    def __init__(self, loop: LongLoop) -> None:
        self._loop, self._outside, self._is_finished = loop, dict[int, Tensor](), False
        self._leaves: WeakValueDictionary[tuple[int, int], Tensor] = WeakValueDictionary()

    def take_step(self, state: Carried, step: int, with_graph: bool) -> tuple[Carried, Tensor]:
        if self._is_finished:
            return self._loop.take_step(state, step, with_graph)
        own = {id(tensor): tensor for tensor in tensors_in(state)}
        leaves = [tensor for tensor in own.values() if tensor.requires_grad]
        self._leaves.update(((step, place), leaf) for place, leaf in enumerate(leaves))

        def run(operator: Operator, args: Args, kwargs: Kwargs) -> object:
            for tensor in tensors_in((args, kwargs)):
                if tensor.requires_grad and id(tensor) not in own:
                    self._outside[id(tensor)] = tensor
            result = operator(*args, **kwargs)
            own.update((id(tensor), tensor) for tensor in tensors_in(result))
            return result

        with InterceptOperators(run):
            return self._loop.take_step(state, step, with_graph)

    def finish(self) -> list[Tensor]:
        """Return the tensors outside the state that the steps used and that require grad."""
        self._is_finished, last = True, self._loop.steps[-1]
        if any(step != last for step, _ in self._leaves):
            gc.collect()
        for (step, _), leaf in self._leaves.items():
            if step != last:  # a layer may well keep its latest output
                _refuse_kept_graph()
            leaf.register_hook(_refuse_kept_graph)
        return list(self._outside.values())


class _Checkpointed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pull_back: object, end: Carried, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.pull_back = pull_back
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)  # so that autograd refuses one that is changed in place
        return tuple(tensor.clone() for tensor in tensors_in(end))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        require_first_derivative()
        count = len(ctx.saved_tensors)
        return None, None, *ctx.pull_back(list(gradients))[:count]
