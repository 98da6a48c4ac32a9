"""``SupportSet``: the data of one adaptation, and the inner loss on it."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.introspection import repr_of
from metalearn.core.keys import FOLDS, UNIFORM, Key
from metalearn.core.randomness import next_key
from metalearn.core.trees import Batch, Weights, count_of, outline, rows_of, tensors_in
from metalearn.inner.loop import inner_gradients
from metalearn.inner.recompute import FEWEST_STEPS
from metalearn.nn.trunk import Reuse

#: The numbers of each step's examples.
Batches: TypeAlias = Tensor | list[Tensor]


@dataclass(eq=False)
class SupportSet:
    """The examples that one adaptation fits. ``GradientBased`` makes it and hands it to its hooks.

    It runs the layers that do not adapt only once, however many inner steps there are.

    Args:
        x: The support set's inputs, with a row for each example.
        y: Its labels or target values.
        ways: The number of classes, or ``None`` in regression.
        steps: The number of inner steps.
        batch_key: The key that the order of the examples is drawn from, if any.
    """

    x: Any
    y: Any
    ways: int | None
    steps: int
    _loss: Callable[[Weights, Batch, Batch], Tensor]
    #: The layers that do not adapt, if their outputs can be reused.
    _trunk: Reuse | None
    #: The number of the first step. It is not 0 if a state is continued.
    _first: int
    _batch_size: int | None
    batch_key: Key | None

    def __post_init__(self) -> None:
        self._has_run, self._batches, examples = False, None, (self.x, self.y)
        if (size := self._batch_size) is not None and size < count_of(examples):
            self.batch_key = next_key() if self.batch_key is None else self.batch_key
            self._batches = _batches(examples, size, self._first, self.steps, self.batch_key)
            self._trunk = None

    def __repr__(self) -> str:
        return repr_of(self, x=outline(self.x), y=outline(self.y), ways=self.ways, steps=self.steps)

    def loss(self, weights: Weights, step: int | None = None) -> Tensor:
        """Return the support loss.

        Args:
            weights: All the model's weights, by name.
            step: Take the examples of this inner step. ``None`` takes all of them.
        """
        if step is not None and self._batches is not None:
            rows = self._batches[step - self._first]
            return self._loss(weights, *rows_of((self.x, self.y), rows))
        if step is None or self._trunk is None or (self.steps < 2 and not self._has_run):
            return self._loss(weights, self.x, self.y)
        run, is_first = partial(self.loss, weights), step == self._first and not self._has_run
        with self._trunk.first_pass(weights, run) if is_first else self._trunk.later_pass(weights):
            return run()

    def gradient(self, weights: Weights, by: Weights) -> Weights:
        """Return the differentiable gradient of the loss on the whole support set.

        Args:
            weights: All the model's weights, by name.
            by: Those of the weights to differentiate by.
        """
        return inner_gradients(self.loss(weights), by, second_order=True)

    def first_pass(self, weights: Mapping[str, Tensor]) -> AbstractContextManager[object]:
        """Enclose a pass over ``x`` that precedes the steps, so that they can reuse its work.

        Args:
            weights: The weights that the pass uses.
        """
        self._has_run, run = True, partial(self.loss, dict(weights))
        return nullcontext() if self._trunk is None else self._trunk.first_pass(weights, run)


def _batches(examples: Batch, size: int, taken: int, steps: int, key: Key | None) -> Batches:
    """The batches of the steps that follow the first ``taken``, drawn without replacement."""
    first, *rest = tensors_in(examples)
    count = len(first)
    if any(tensor.shape[:1] != (count,) for tensor in rest):
        raise InputError(
            "batch_size needs one row for each example in every tensor of the support set, but "
            f"their shapes are {[tuple(tensor.shape) for tensor in (first, *rest)]}. Move what the "
            "examples share into the task's extras."
        )
    in_a_pass = count // size
    finished, place = divmod(taken, in_a_pass)
    passes = finished + max(math.ceil((place + steps) / in_a_pass), 1)
    keys = FOLDS(torch.as_tensor(0 if key is None else key, device=first.device), passes)
    orders = UNIFORM(keys[finished:], count).argsort(stable=True)
    batches = orders[:, : in_a_pass * size].reshape(-1, size)[place : place + steps]
    # Copies, since a view would carry its place into each step's compiled code.
    return batches if steps >= FEWEST_STEPS else [batch.clone() for batch in batches.unbind()]
