"""``FastWeights``: a layer that trains a small module on each sequence as it reads it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError, invalid, listing, require_count, require_type
from metalearn.core.modes import (
    TorchFunction,
    autograd_enabled,
    usable_by_autograd,
    without_function_modes,
)
from metalearn.core.parameters import matching
from metalearn.core.trees import Batch, Weights, map_tensors, refilled, tensors_in
from metalearn.inner import SGD, State, UpdateRule
from metalearn.inner.loop import inner_gradients, require_state
from metalearn.inner.rules import is_rule, kind_of
from metalearn.nn.audit import Watcher
from metalearn.nn.batch_norm import batch_norms
from metalearn.nn.binding import bind
from metalearn.nn.module import Module, compilable_call

_DEFAULT_RULE = SGD(0.1)
_vmap = partial(torch.vmap, randomness="different")


class FastWeights(Module):
    """Trains ``module`` to map a sequence's keys to its values, and applies it to the queries.

    Each sequence starts from the module's parameters, and has its own weights from then on. After
    each ``chunk`` tokens they take one step of ``rule``. A query is answered with the weights after
    the chunks before its own, so no output depends on a later token. Gradients go through all the
    steps, to the inputs and to the parameters of the module, the loss and the rule.

    Args:
        module: Maps a batch of tokens to their outputs. It must run under ``torch.vmap``, so a
            custom ``autograd.Function`` needs a vmap rule.
        rule: An update rule, by default ``ml.inner.SGD(0.1)``. A ``Parameter`` among its settings
            becomes one of the layer's, as do those of a rule that is a module or a dataclass.
        loss: ``loss(outputs, values)`` for one chunk of one sequence. If it returns several
            numbers, they are summed. The default takes the mean, so the rate that suits it grows
            with the chunk and the width. If it is a module, its parameters are learnt.
        chunk: The tokens in each step.
        adapt: Name patterns of the module's parameters that are fast weights. The default is those
            that require grad when the layer is made.

    Examples:
        >>> from metalearn.inner import SGD
        >>> layer = FastWeights(torch.nn.Linear(8, 8), rule=SGD(0.1), chunk=4)
        >>> outputs, state = layer(*torch.randn(3, 2, 10, 8))
        >>> outputs.shape, state.step, state.weights["weight"].shape
        (torch.Size([2, 10, 8]), 2, torch.Size([2, 8, 8]))
    """

    def __init__(
        self,
        module: torch.nn.Module,
        *,
        rule: UpdateRule = _DEFAULT_RULE,
        loss: Callable[[Any, Any], Tensor] = F.mse_loss,
        chunk: int = 16,
        adapt: Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        require_count("chunk", chunk)
        require_type("module", module, torch.nn.Module, "a torch.nn.Module")
        require_type("loss", loss, Callable, "a function loss(outputs, values)")
        if not is_rule(rule):
            raise invalid("rule", rule, "a rule such as ml.inner.SGD(0.1)")
        if batch_norms(module):
            raise InputError("Batch norm would let a token see later ones. Use a layer norm.")
        parameters = dict(module.named_parameters())
        trainable = [name for name, parameter in parameters.items() if parameter.requires_grad]
        # Fixed now, so that freezing the layer or turning gradients off does not change its output.
        self.adapt = tuple(trainable if adapt is None else matching(parameters, adapt, "adapt"))
        if not self.adapt:
            raise InputError("No parameter of the module can adapt. Name some in adapt=[...].")
        self.module, self.loss, self.chunk, self.rule = module, loss, chunk, _registered(rule)
        self._kind = kind_of(rule)

    def forward(  # type: ignore[override]
        self, keys: Tensor, values: Batch, queries: Tensor, state: State | None = None
    ) -> tuple[Tensor, State]:
        """Return the output for each query, and the state from which the sequences continue.

        The state's ``weights`` have the batch on their first axis. Its ``memory`` holds the rule's
        own state and the tokens of the unfinished chunk.

        Args:
            keys: The module's inputs in the steps, of shape (batch, time, features).
            values: The loss's targets. A tuple or dict of tensors may also hold weights for tokens.
                A chunk whose tokens are all masked still takes a step of momentum and weight decay.
            queries: The module's inputs for the outputs.
            state: What the call on the previous piece of these sequences returned. A piece need
                not end on a chunk's boundary.
        """
        self._require_fit((keys, values, queries), state)
        rule = _rebuilt(self.rule)
        if state is None:
            own = {n: p for n, p in self.module.named_parameters() if n in self.adapt}
            weights = {name: p.repeat(len(keys), *[1] * p.ndim) for name, p in own.items()}
            memory, step = _vmap(rule.init)(weights), 0
        else:
            weights, memory, step = state.weights, state.memory["rule"], state.step
            if torch.is_grad_enabled() and not torch.compiler.is_dynamo_compiling():
                weights, memory = map_tensors(usable_by_autograd, (weights, memory))
            waiting = tensors_in((state.memory["keys"], state.memory["values"]))
            pairs = zip(waiting, tensors_in((keys, values)), strict=True)
            keys, values = refilled((keys, values), [torch.cat(pair, 1) for pair in pairs])
        # The last part is the unfinished chunk, which may be empty.
        sizes = [self.chunk] * (keys.shape[1] // self.chunk) + [keys.shape[1] % self.chunk]
        columns = [tensor.split(sizes, 1) for tensor in tensors_in((keys, values))]
        *chunks, rest = (refilled((keys, values), row) for row in zip(*columns, strict=True))
        sizes[0] -= keys.shape[1] - queries.shape[1]
        *asked, last = queries.split(sizes, 1)
        outputs = []
        for own_queries, tokens in zip(asked, chunks, strict=True):
            outputs.append(_vmap(self._outputs)(weights, own_queries))
            gradients = _gradients(self._summed_loss, weights, tokens)
            moved = _vmap(rule.update, (0, 0, 0, None))(weights, gradients, memory, step)
            weights, memory, step = weights | moved["weights"], moved["state"], step + 1
        if last.shape[1]:
            outputs.append(_vmap(self._outputs)(weights, last))
        # Copies, since the caller may write the next piece into the same tensors.
        keys, values = map_tensors(torch.clone, rest)
        memory = {"rule": memory, "keys": keys, "values": values}
        return torch.cat(outputs, 1), State(weights, memory, step, self.adapt, rule=self._kind)

    def _outputs(self, weights: Weights, queries: Tensor) -> Tensor:
        """Each query is a batch of its own, so even a module that mixes its rows stays causal."""
        return self._call(weights, lambda module: _vmap(module)(queries.unsqueeze(1))).squeeze(1)

    def _summed_loss(self, weights: Weights, keys: Tensor, values: Batch) -> Tensor:
        """Its gradient by one sequence's weights is that of that sequence's own loss."""

        def loss(weights: Weights, keys: Tensor, values: Batch) -> Tensor:
            outputs = self._call(weights, lambda module: module(keys))
            may_broadcast = isinstance(values, Tensor) and values.shape != outputs.shape
            is_watched = may_broadcast and not torch.compiler.is_dynamo_compiling()
            with Watcher({}, targets=values) if is_watched else nullcontext():
                return self.loss(outputs, values)

        return _vmap(loss)(weights, keys, values).sum()

    def _call(self, weights: Weights, run: Callable[[Any], Tensor]) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return run(lambda x: compilable_call(self.module, weights, (x,), {}))
        binding = bind(self.module, weights)
        binding.is_opaque = True  # a handler would keep tensors that exist only inside vmap
        return binding.call(run)

    def _require_fit(self, inputs: Batch, state: State | None) -> None:
        shapes = [tuple(tensor.shape) for tensor in tensors_in(inputs)]
        if any(len(shape) < 2 or shape[:2] != shapes[0][:2] or 0 in shape[:2] for shape in shapes):
            raise InputError(
                "keys, values and queries must start with the same axes (batch, time), neither of "
                f"them empty, but have the shapes {listing(shapes)}."
            )
        if state is None:
            return
        require_state(state, self._kind)
        if state.adapting != self.adapt or len(state.weights[self.adapt[0]]) != shapes[0][0]:
            raise InputError(
                f"state must be what this layer returned for the same {shapes[0][0]} sequences. "
                "Leave it out to start new ones."
            )

    def extra_repr(self) -> str:
        return f"chunk={self.chunk}"


def _gradients(loss_at: TorchFunction, weights: Weights, tokens: Sequence[Batch]) -> Weights:
    """Only ``torch.func`` can be compiled or transformed, but it refuses to be recomputed."""
    if torch.compiler.is_dynamo_compiling() or torch._C._are_functorch_transforms_active():
        return torch.func.grad(loss_at)(weights, *tokens)
    keep_graph = torch.is_grad_enabled()
    with autograd_enabled():
        # By aliases, so that the gradient stops here even if the keys depend on these weights.
        aliases = {
            name: weight[...] if weight.requires_grad else weight.clone().requires_grad_()
            for name, weight in weights.items()
        }
        with without_function_modes():
            tokens = map_tensors(usable_by_autograd, tokens)
        loss = loss_at(aliases, *tokens)
        return inner_gradients(loss, aliases, second_order=keep_graph, may_audit=False)


class _Settings(torch.nn.Module):
    """Holds a rule's dataclass, dict or list, with the tensors and modules in it registered.

    They then train, move and are saved with the layer, and ``weights=`` can replace them.
    """

    def __init__(self, kind: type, parts: Mapping[Any, object]) -> None:
        super().__init__()
        self._kind, self._names = kind, {key: str(key).replace(".", "-") for key in parts}
        for key, part in parts.items():
            if isinstance(part, Tensor) and not isinstance(part, torch.nn.Parameter):
                self.register_buffer(self._names[key], part)
            else:
                setattr(self, self._names[key], _registered(part))


def _registered(value: Any) -> object:
    if is_dataclass(value) and not isinstance(value, torch.nn.Module):
        settings = {field.name: getattr(value, field.name) for field in fields(value) if field.init}
        return _Settings(type(value), settings)
    if isinstance(value, dict):
        return _Settings(dict, value)
    return _Settings(list, dict(enumerate(value))) if isinstance(value, list | tuple) else value


def _rebuilt(value: object) -> Any:
    """Undoes ``_registered``, with the tensors that the layer has now."""
    if not isinstance(value, _Settings):
        return value
    parts = {key: _rebuilt(getattr(value, name)) for key, name in value._names.items()}
    if value._kind is list:
        return list(parts.values())
    return parts if value._kind is dict else value._kind(**parts)
