"""The audit: the one place where a user's model and loss are watched as they run.

Watching is slow, so only calls 1, 2, 4, 8 and so on are audited. The count starts again for each
kind of call, and whenever the model's layers, hooks or settings change.
"""

import functools
import threading
import weakref
from collections.abc import Container, Mapping
from contextlib import AbstractContextManager
from itertools import islice
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from metalearn.core.errors import GradientError, InputError
from metalearn.core.modes import NOTHING, Args, Kwargs, TorchFunction, backward_pass_number, name_of
from metalearn.core.parameters import modules_in
from metalearn.core.reach import HOOKS, Reach, slots_of
from metalearn.core.trees import tensors_in
from metalearn.core.wording import setting

#: The number of attributes that torch gives each module, before its own.
_TORCHS_OWN = len(vars(torch.nn.Module()))
_MOST_FORMS, _MOST_KINDS = 16, 256
_IN_PLACE = threading.RLock()
_INNER_LOOPS = frozenset({"unroll", "trajectory", "advance", "adapt", "adapt_to"})
#: These read only the shape, the type or the device of their second argument.
_CONVERSIONS = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as"})
_LOSSES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
_MAY_BROADCAST = _LOSSES | {"sub", "subtract", "__sub__", "__rsub__", "add", "mul", "div"}


def is_due(call: int) -> bool:
    """Whether the call with this number, counted from 1, is audited."""
    return call.bit_count() == 1 or call % 1024 == 0


def exclusively(is_in_place: bool) -> AbstractContextManager[object]:
    """Keep other threads from a model while it is changed in place.

    An accelerator's backward pass takes no lock. It runs on a thread of torch's own, while the
    thread that started it may hold the lock.
    """
    if is_in_place and (
        backward_pass_number() < 0 or "Dummy" not in threading.current_thread().name
    ):
        return _IN_PLACE
    return NOTHING


def exclusive_use(model: torch.nn.Module) -> AbstractContextManager[object]:
    """For code that reads a model's parameters. It takes no lock if the model can be copied."""
    return exclusively(not audit_of(modules_in(model)).is_copyable)


def origin_of(module: torch.nn.Module) -> "weakref.ref[torch.nn.Module]":
    """The same for a module and for all the shallow copies that ``bind`` makes of it."""
    return module.__dict__.get("_origin") or weakref.ref(module)


class Calls:
    """The calls of one kind.

    Attributes:
        count: How many have ended without an error. A call that fails its audit does not count, so
            the next one is audited too.
        finding: What the latest audited call found out, for the calls after it.
    """

    count = 0
    finding: Any = None

    def is_due(self) -> bool:
        return is_due(self.count + 1)


class Audit:
    """What is known about a model while its layers, hooks and settings stay the same.

    Attributes:
        calls: ``calls(*kind)`` returns the count of the calls of that kind.
        is_copyable: A shallow copy of it behaves as the model itself does.
        has_inner_loop: Its code calls an inner loop, or an algorithm's ``adapt``.
        held_tensors: The ``id`` of each tensor that it keeps in a plain attribute or a closure.
    """

    def __init__(self, modules: Mapping[str, torch.nn.Module]) -> None:
        for path, module in modules.items():
            if isinstance(module, torch.jit.ScriptModule) and module.state_dict():
                raise InputError(
                    f"{repr(path) if path else 'The model'} is a TorchScript module, whose weights "
                    "cannot be replaced. Use the module from before torch.jit.script or "
                    f"torch.jit.trace, and {setting('execution', 'compiled')} for speed."
                )
        self.calls = functools.lru_cache(_MOST_KINDS)(lambda *kind: Calls())
        reach = Reach(modules.values())
        found = reach.found.values()
        self.is_copyable = _is_copyable(reach, modules)
        functions = {each.__name__ for each in found if isinstance(each, FunctionType)}
        self.has_inner_loop = not _INNER_LOOPS.isdisjoint(reach.reads | functions)
        self.held_tensors = {id(each) for each in found if isinstance(each, Tensor)}


class Watcher(TorchFunctionMode):
    """Refuses a use of a parameter that has a fast weight, and a loss that broadcasts.

    Args:
        displaced: The names of those parameters, by their ``id``.
        held: The ``id`` of each tensor that the model keeps outside its layers' tables.
        targets: While a loss runs, what it compares the predictions with.
    """

    def __init__(
        self, displaced: Mapping[int, str], held: Container[int] = (), targets: object = None
    ) -> None:
        self._displaced, self._held, self.targets = displaced, held, targets

    def __torch_function__(
        self, func: TorchFunction, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if self.targets is not None and (name := name_of(func)) in _MAY_BROADCAST:
            _refuse_broadcast(name, args[:2], {each.shape for each in tensors_in(self.targets)})
        result = func(*args, **(kwargs or {}))
        # torch.compile cannot trace what follows, and would confuse one function with another.
        if self._displaced and not torch.compiler.is_dynamo_compiling():
            for each in tensors_in((args, kwargs)):
                if id(each) in self._displaced and [*tensors_in(result)]:
                    self._refuse_use(each, name_of(func), args)
        return result

    def _refuse_use(self, parameter: Tensor, function: str, args: Args) -> None:
        # Reading a parameter's shape, type or device is harmless.
        is_conversion = function in _CONVERSIONS and parameter is not args[0]
        if is_conversion or function.endswith("_like") or function.startswith("new_"):
            return
        name = self._displaced[id(parameter)]
        if id(parameter) in self._held:
            raise GradientError(
                f"The model ignores its fast weight {name!r}: it uses the Parameter through a "
                "reference kept in a list, dict or closure. Read it from its module in forward, or "
                "keep it in a torch.nn.ParameterList."
            )
        raise ambiguous_weights(f"reads {name!r} from")


def ambiguous_weights(verb: str) -> GradientError:
    return GradientError(
        f"The loss {verb} the original model, which may mean the adapted weights or the start "
        "weights. Write objective=fn(model, x, y, extras), and use only that model. It has the "
        "adapted weights in model.weights and model.parameters(), as for a penalty, and the start "
        "weights in model.start_weights, as for a proximal term."
    )


def refers_to_model(reach: Reach, modules: Mapping[str, torch.nn.Module]) -> bool:
    # Attribute dicts are compared, because a ``functional`` view shares its module's.
    found = {id(vars(each)) for each in reach.found.values() if isinstance(each, torch.nn.Module)}
    return any(id(vars(module)) in found for module in modules.values())


def _is_copyable(reach: Reach, modules: Mapping[str, torch.nn.Module]) -> bool:
    """A copy has other objects for its layers, and forgets what a pass assigns to them."""
    hooks = [hook for m in modules.values() for name in HOOKS for hook in vars(m)[name].values()]
    return not (
        refers_to_model(reach, modules)
        # It keeps state from one pass to the next, as a lazy initialisation or a cache does.
        or reach.reads & reach.writes
        # A hook may file what it sees under its layer.
        or any(isinstance(each, dict) for each in Reach(others=hooks).found.values())
        or any(slots_of(kind) or "__del__" in dir(kind) for kind in map(type, modules.values()))
    )


def forget_audits(*models: torch.nn.Module) -> None:
    """Start the count again, after a change that the models' forms do not show."""
    for model in models:
        _audits.pop(origin_of(model)() or model, None)


_audits = weakref.WeakKeyDictionary[torch.nn.Module, list[tuple[list[object], Audit]]]()


def audit_of(modules: Mapping[str, torch.nn.Module]) -> Audit:
    """The audit of a model in its present form. It is kept outside the model."""
    form: list[object] = []
    for module in modules.values():
        own = module.__dict__
        form += type(module), *map(type, islice(own.values(), _TORCHS_OWN, None))
        if own["_forward_hooks"] or own["_forward_pre_hooks"]:
            form += *own["_forward_hooks"], *own["_forward_pre_hooks"]
    origin = origin_of(modules[""])() or modules[""]
    # A list, since comparing forms is quicker than hashing them, and the latest usually matches.
    known = _audits.get(origin) or []
    for earlier, audit in known:
        if earlier == form:
            return audit
    with exclusively(True):  # another thread may be changing this model in place
        _audits[origin] = [(form, audit := Audit(modules)), *known[:_MOST_FORMS]]
    return audit


def _refuse_broadcast(name: str, operands: Args, target_shapes: set[torch.Size]) -> None:
    tensors = [each for each in operands if isinstance(each, Tensor) and each.ndim]
    if len(tensors) < 2 or tensors[0].shape == tensors[1].shape:
        return
    prediction, target = sorted(tensors, key=lambda operand: not operand.requires_grad)
    is_outer_product = (
        prediction.requires_grad
        and not target.requires_grad
        and target.shape in target_shapes
        and target.numel() > 1
        and ((*prediction.shape, 1) == target.shape or prediction.shape == (*target.shape, 1))
    )
    if is_outer_product or name in _LOSSES:
        raise InputError(
            f"Predictions of shape {tuple(prediction.shape)} meet targets of shape "
            f"{tuple(target.shape)} in the loss, and would be broadcast. Give both the same "
            "shape, for example with unsqueeze(-1)."
        )
