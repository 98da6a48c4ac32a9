"""Running a module on other weights, while the module itself stays as it is.

``bind`` makes a shallow copy of the module tree that holds the given tensors. Some models would
not behave the same as a copy, such as one whose hooks refer to its own layers. They get the same
changes in place, under a lock, and those are undone afterwards.
"""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any, Generic, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from metalearn.core.approximations import declare_opaque
from metalearn.core.checkpointing import extend_checkpointing, replayable
from metalearn.core.kernels import exact_kernels, kernels_suspended
from metalearn.core.modes import NOTHING, Args, Kwargs, autograd_enabled, without_function_modes
from metalearn.core.parameters import Modules, modules_in, parameters_in
from metalearn.core.reach import HOOKS, TABLES
from metalearn.core.scope import Setting, carried_buffers
from metalearn.core.stand_ins import StandIns
from metalearn.core.trees import Tree, map_tensors
from metalearn.nn.audit import Watcher, audit_of, exclusively, origin_of
from metalearn.nn.weights import AnyModule, completed


class Call(NamedTuple):
    """A call of a layer's ``forward`` that has not been made yet. ``call()`` makes it."""

    run: Callable[[], object]
    args: Args
    kwargs: Kwargs

    def __call__(self) -> object:
        return self.run()


#: ``handler(layer, call)`` runs in place of a layer's ``forward``.
Handler: TypeAlias = Callable[[torch.nn.Module, Call], object]
#: New values for some attributes of submodules, by their paths.
Changes: TypeAlias = dict[str, dict[str, object]]
#: A layer, the table of buffers that it is bound to, a key in that table, and the value there.
_Buffer: TypeAlias = tuple[torch.nn.Module, dict[str, Any], str, Tensor]

FORWARD_HOOKS = HOOKS[:2]
_OWN_TABLES = (*TABLES, *FORWARD_HOOKS)
_EMBEDDINGS = (torch.nn.Embedding, torch.nn.EmbeddingBag)
_WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)
_handlers: ContextVar[tuple[Mapping[Hashable, Handler], ...]] = ContextVar("handlers", default=())


def intercepting(handlers: Mapping[torch.nn.Module, Handler]) -> AbstractContextManager[object]:
    """In models that are bound inside the block, let each handler run in place of its layer.

    The layer's hooks still run. Other threads, and direct calls of the layer, are not affected.
    """
    by_origin: dict[Hashable, Handler] = {origin_of(layer): h for layer, h in handlers.items()}
    return Setting(_handlers, (by_origin, *_handlers.get()))


def watching(
    layers: Mapping[str, torch.nn.Module], watch: Callable[[str, Args], object]
) -> AbstractContextManager[object]:
    """As ``intercepting``, to call ``watch(name, args)`` just before each of these layers runs."""

    def run(name: str, layer: torch.nn.Module, call: Call) -> object:
        watch(name, call.args)
        return call()

    return intercepting({layer: partial(run, name) for name, layer in layers.items()})


@contextmanager
def recording_inputs(layers: Mapping[str, torch.nn.Module]) -> Iterator[dict[str, list[Tensor]]]:
    """Collect the first argument of each of these layers, call by call."""
    inputs = defaultdict[str, list[Tensor]](list)
    with watching(layers, lambda name, args: inputs[name].append(args[0])):
        yield inputs


class _Handled:
    """Takes the place of a layer's ``forward``. The last of its handlers is the outermost."""

    # Without a __dict__, so that the audit does not take it for a reference to the layer.
    __slots__ = ("_handlers", "_layer", "plain")

    def __init__(self, layer: torch.nn.Module, handlers: list[Handler]) -> None:
        own = vars(layer).get("forward")
        self.plain: Any = own.plain if isinstance(own, _Handled) else own
        # A weak reference, since a cycle would keep the weights' graph in memory.
        self._layer, self._handlers = weakref.ref(layer), handlers

    def __call__(self, *args: object, **kwargs: object) -> object:
        layer: Any = self._layer()
        forward = self.plain or MethodType(type(layer).forward, layer)
        call = Call(partial(forward, *args, **kwargs), args, kwargs)
        for handler in self._handlers:
            call = Call(partial(handler, layer, call), args, kwargs)
        return call()


class bind(ExitStack, Generic[AnyModule]):
    """``with bind(module, weights) as bound`` gives a module that computes with ``weights``.

    Nothing in the block writes to the module's buffers or to ``weights``. The attributes may be
    changed before the block is entered.

    Attributes:
        modules: The original submodules, by path.
        parameters: The original parameters, by name.
        weights: Those that were given, and the original parameters for the other names.
        handlers: For this binding alone, by the ``origin_of`` their layers.
        is_opaque: Whether its layers run without any handler, even an enclosing block's.
        changes: What differs in the bound module.
        in_place: Whether to change the module itself for the length of the block.
        stand_ins: Further replacements of torch's functions, for the block.
        written: After the block, the new value for each persistent buffer that it wrote to.
    """

    def __init__(self, module: AnyModule, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.module, self.modules = module, modules_in(module)
        self.audit = audit_of(self.modules)
        self.in_place = not self.audit.is_copyable
        with exclusively(self.in_place), without_function_modes():
            self.parameters = parameters_in(self.modules)
            self.weights = completed(module, self.parameters, weights)
        self.changes: Changes = defaultdict(dict)
        self.handlers, self.written = dict[Hashable, Handler](), dict[Tensor, Tensor]()
        self.stand_ins: StandIns | None = None
        self.is_opaque = self._hides_graph = False

    def __enter__(self) -> AnyModule:  # type: ignore[override]
        extend_checkpointing()
        try:
            if self.in_place:
                self.enter_context(exclusively(True))
            if self.audit.has_inner_loop:
                self._hides_graph = not torch.is_grad_enabled()
                self.enter_context(autograd_enabled())
            self._add_weights()
            parts = self.modules if self.in_place else shallow_copy(self.modules, self.changes)
            self._add_handlers(parts)
            if self.in_place:
                self.enter_context(replayable(partial(changed_in_place, parts, self.changes)))
            self.enter_context(exact_kernels(self.stand_ins))
        except BaseException:
            self.close()
            raise
        return parts[""]  # type: ignore[return-value]

    def call(self, run: Callable[[AnyModule], Tree]) -> Tree:
        """Return ``run(bound)``, and audit it if that is due."""
        displaced = self.displaced()
        is_audited = (calls := self.audit.calls(self.module.training, len(displaced))).is_due()
        with self as bound, Watcher(displaced, self.audit.held_tensors) if is_audited else NOTHING:
            output = run(bound)
        calls.count += 1
        return self.result(output)

    def result(self, output: Tree) -> Tree:
        """Pass each output through this. It drops a graph that only an inner loop needed."""
        return map_tensors(Tensor.detach, output) if self._hides_graph else output

    def copy_back(self, bound: torch.nn.Module) -> None:
        """Give the original the attributes that the copy's ``forward`` has assigned."""
        for path, part in () if self.in_place else modules_in(bound).items():
            ours = {"_origin", "forward", *_OWN_TABLES, *self.changes[path]}
            theirs = vars(part).keys() - ours.union(_derived_from_weights(part))
            vars(self.modules[path]).update((name, vars(part)[name]) for name in theirs)

    def displaced(self) -> dict[int, str]:
        """The names of the parameters that other tensors replace, by their ``id``."""
        given = set(map(id, self.weights.values()))
        return {id(own): name for name, own in self.parameters.items() if id(own) not in given}

    def _add_weights(self) -> None:
        own, weights, writable = self.parameters, self.weights, list[_Buffer]()
        # By identity, so that every use of a tied tensor gets its replacement.
        new = dict(zip(map(id, own.values()), map(weights.__getitem__, own), strict=True))
        if self.audit.has_inner_loop:  # it adapts the weights that require grad, in every mode
            for parameter in own.values():
                if parameter.requires_grad and not new[id(parameter)].requires_grad:
                    new[id(parameter)] = new[id(parameter)].clone().requires_grad_()
        for path, owner in self.modules.items():
            if owner._parameters:
                table: dict[str, Any] = {k: new.get(id(p)) for k, p in owner._parameters.items()}
                if isinstance(owner, _EMBEDDINGS):
                    _prepare_embedding(owner, path, table)
                self.changes[path]["_parameters"] = table
            if owner._buffers:
                self.changes[path]["_buffers"] = table = dict(owner._buffers)
                for key, buffer in owner._buffers.items():
                    name = f"{path}.{key}" if path else key
                    table[key] = weights.get(name, new.get(id(buffer), buffer))
                    if buffer is not None:
                        new[id(buffer)] = table[key]
                    if table[key] is not None:
                        writable.append((owner, table, key, table[key]))
        if writable:
            self.enter_context(_on_copies(writable, self.written))

    def _add_handlers(self, parts: Modules) -> None:
        tables = [] if self.is_opaque else list(filter(None, (self.handlers, *_handlers.get())))
        for path, part in parts.items():
            # A model that is bound inside another's pass must not keep that pass's handlers.
            if tables or "forward" in part.__dict__:
                found = [h for table in tables if (h := table.get(origin_of(part)))]
                if found or isinstance(vars(part).get("forward"), _Handled):
                    attributes = self.changes[path] if self.in_place else vars(part)
                    attributes["forward"] = _Handled(part, found)


@contextmanager
def _on_copies(buffers: list[_Buffer], written: dict[Tensor, Tensor]) -> Iterator[None]:
    """Put copies into the tables, and afterwards note in ``written`` those that have changed."""
    carried = carried_buffers()
    starts = [carried.get(value, value) for *_, value in buffers]

    def make_copies() -> AbstractContextManager[None]:
        with kernels_suspended():
            for (_, table, key, _), start in zip(buffers, starts, strict=True):
                table[key] = start.clone()
        return NOTHING

    # A checkpointed segment starts from new copies too, when it is recomputed.
    with replayable(make_copies):
        copies = [table[key] for _, table, key, _ in buffers]
        yield
    with without_function_modes():
        for (owner, table, key, value), first in zip(buffers, copies, strict=True):
            now = carried.pop(table[key], table[key])
            is_state = now is not None and key not in owner._non_persistent_buffers_set
            if is_state and now.shape == value.shape and not now.is_inference():
                written |= {value: now} if now is not first or now._version else {}
    carried |= written


def _prepare_embedding(layer: Any, path: str, table: dict[str, Any]) -> None:
    if layer.max_norm is not None or layer.scale_grad_by_freq:
        declare_opaque(f"the embedding options of {path or 'the model'}")
    if layer.max_norm is not None:  # it rescales its table in place
        table.update(map_tensors(Tensor.clone, table))


def shallow_copy(modules: Modules, changes: Changes) -> Modules:
    """New objects for a tree of modules, which share all tensors and settings but ``changes``."""
    copies: dict[int, torch.nn.Module] = {}
    for path, module in modules.items():
        copies[id(module)] = object.__new__(type(module))
        own = copies[id(module)].__dict__
        own["_origin"] = weakref.ref(module)  # unless the module is itself a copy, and has one
        own.update(module.__dict__)
        for name in _OWN_TABLES:
            own[name] = own[name].copy()
        if path in changes:
            own.update(changes[path])
    for each in copies.values():
        for name, part in (parts := each._modules).items():
            parts[name] = copies.get(id(part))
    return dict(zip(modules, copies.values(), strict=True))


@contextmanager
def changed_in_place(modules: Modules, changes: Changes) -> Iterator[None]:
    with exclusively(True), ExitStack() as restore:
        for path, change in changes.items():
            own = vars(modules[path])
            for name in {*change, *_derived_from_weights(modules[path])}:
                if name in own:
                    restore.callback(own.__setitem__, name, own[name])
                else:
                    restore.callback(own.pop, name, None)
            own.update(change)
        yield


def _derived_from_weights(module: torch.nn.Module) -> list[str]:
    """The attributes in which weight norm's hook or a recurrent layer caches its weights."""
    hooks = (vars(hook) for hook in weight_hooks(module))
    names = [hook.get("name") or hook["_tensor_name"] for hook in hooks]
    return names + [name for name in vars(module) if name.startswith("_flat_weight")]


def weight_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    """Weight norm, spectral norm and torch's pruning compute their weight in such a hook."""
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, _WEIGHT_HOOKS)]


@contextmanager
def altered(module: AnyModule, **attributes: object) -> Iterator[AnyModule]:
    """The module with other attributes, whose training mode may be changed inside the block."""
    modules = modules_in(module)
    if audit_of(modules).is_copyable:
        changes: Changes = {"": attributes}
        for path, part in modules.items():
            # A layer's own train() may write to its weights, as those that merge an adapter do.
            if type(part).train is not torch.nn.Module.train:
                changes.setdefault(path, {})["_parameters"] = copy.deepcopy(part._parameters)
        yield shallow_copy(modules, changes)[""]  # type: ignore[misc]
        return
    with exclusively(True):
        changes = {path: {"training": part.training} for path, part in modules.items()}
        changes[""] |= attributes
        with changed_in_place(modules, changes), ExitStack() as restore:
            restore.callback(module.train, module.training)
            yield module


@contextmanager
def swapped(module: AnyModule, weights: Mapping[str, Tensor]) -> Iterator[AnyModule]:
    """Make ``module`` itself use ``weights`` inside the block, for code that calls it directly.

    The same ``Parameter`` objects return afterwards, even after an error. Nothing in the block
    writes to the module's buffers or to ``weights``. Other threads must not use the module
    meanwhile.

    Args:
        module: Any torch module.
        weights: Tensors for any of its parameters and buffers, by name. The others stay its own.
    """
    binding = bind(module, weights)
    binding.in_place = True
    with binding:
        yield module
