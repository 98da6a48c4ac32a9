"""``Driver``: how inner steps are taken. It never changes what they compute."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

from torch import Tensor

from metalearn.core.errors import GradientError
from metalearn.core.keys import Key
from metalearn.core.trees import Weights


class Carried(NamedTuple):
    """The part of an inner loop's state that a step changes.

    Attributes:
        buffers: In ``influence``, the value that each of the models' buffers has reached.
    """

    weights: Weights
    memory: Any
    key: Key | None
    buffers: Mapping[Tensor, Tensor] = {}


#: ``take_step(state, step, with_graph)`` returns the next state and the loss.
TakeStep: TypeAlias = Callable[[Carried, int, bool], tuple[Carried, Tensor]]


@dataclass(frozen=True)
class LongLoop:
    """A run of inner steps that are all first order or all second order.

    Attributes:
        start: The state before the first of these steps.
        keep_graph: Whether the result may be differentiated.
        recompute: Whether to save memory in the backward pass.
    """

    take_step: TakeStep
    start: Carried
    steps: range
    keep_graph: bool
    recompute: bool


@dataclass(frozen=True)
class Diagnostic:
    """A condition that a traced graph can only return, to be checked once it has run."""

    message: str
    number: int = 0

    def check(self, has_failed: Tensor) -> None:
        if has_failed.any():
            raise GradientError(self.message)


@dataclass(frozen=True, kw_only=True)
class Driver:
    """Takes each step eagerly. ``execution`` has subclasses that trace and count steps.

    Attributes:
        recompute: Steps drop their activations, and compute them again in the backward pass.
        first_order: Overrides each loop's own setting, so that ``check`` can compare both orders.
        is_nested: The loop runs inside a step of another, which differentiates its result.
        is_traced: A graph is being recorded, so the code must not read a tensor's values.
    """

    recompute: bool = False
    first_order: bool | None = None
    is_nested: bool = False
    is_traced: ClassVar[bool] = False

    @cached_property
    def nested(self) -> Self:
        """The driver of a loop inside one of this driver's steps."""
        return replace(self, is_nested=True, first_order=None)

    @property
    def repeat(self) -> Callable[[LongLoop], Carried] | None:
        """A function that takes all the steps of a long loop at once, if this driver has one."""
        return None

    def mark_step(self, weights: Weights) -> Weights:
        """Return aliases of the adapting weights, between two steps.

        A gradient by aliases is a partial one, even if one weight was computed from another.
        """
        return {name: weight[...] for name, weight in weights.items()}

    def require(self, condition: Tensor, message: str) -> None:
        """Raise a ``GradientError`` unless the condition holds, now or after a graph has run."""
        Diagnostic(message).check(condition.logical_not())
