"""Tasks that are computed, not read."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.introspection import repr_of
from metalearn.core.randomness import seeded_by
from metalearn.core.task import Task
from metalearn.tasks.episodes import protocols
from metalearn.tasks.input_format import InputFormat
from metalearn.tasks.source import TaskSource, uniform
from metalearn.tasks.tables.format import TableFormat

#: Inputs and targets of shape (tasks, points, 1), and each task's coefficients by name.
Curves: TypeAlias = tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]


class PointTasks(TaskSource):
    """Regression on points of a curve, with ``shots`` and ``queries`` points in a task."""

    def __init__(
        self,
        *,
        shots: int = 10,
        queries: int = 10,
        train_shots: int | None = None,
        train_queries: int | None = None,
    ) -> None:
        self._protocols = protocols(
            shots=shots, queries=queries, train_shots=train_shots, train_queries=train_queries
        )

    def make_input_format(self) -> InputFormat | None:
        """A table with the columns x and y, unless a subclass builds tasks of another shape."""
        task = self.task("train", 0)
        fields = task.support_x, task.support_y
        is_plain = all(isinstance(each, Tensor) and each.shape[1:] == (1,) for each in fields)
        return TableFormat.of_plain_numbers(1, 1) if is_plain else None

    def __repr__(self) -> str:
        test = self._protocols["test"]
        return repr_of(self, shots=test.shots, queries=test.queries)

    def build(self, split: str, keys: Tensor) -> Task:
        shots, queries = self._protocols[split].shots, self._protocols[split].queries
        x, y, extras = self._curves(keys, uniform(keys, 1, queries + shots, 1))
        # Queries come first, so that a test with other shots scores the same points.
        fields = x[:, queries:], y[:, queries:], x[:, :queries], y[:, :queries]
        numbers = {name: torch.from_numpy(own.ravel()).float() for name, own in extras.items()}
        return Task(*(torch.from_numpy(each).float() for each in fields), key=keys, extras=numbers)

    @abstractmethod
    def _curves(self, keys: Tensor, points: np.ndarray) -> Curves:
        """A curve for each key. ``points`` are uniform numbers of shape (tasks, points, 1)."""


class Sinusoids(PointTasks):
    """``y = amplitude * sin(x - phase)``, the regression family of the MAML paper.

    Amplitudes lie in [0.1, 5], phases in [0, pi] and inputs in [-5, 5]. Inputs and targets have
    shape (points, 1), and ``extras`` holds ``amplitude`` and ``phase``.

    Args:
        shots: The points in a support set.
        queries: The points in a query set.
        train_shots: The shots of a training task, if they differ from the test's.
        train_queries: The queries of a training task, if they differ from the test's.

    Examples:
        >>> Sinusoids(shots=5).sample("train", range(25)).support_x.shape
        torch.Size([25, 5, 1])
    """

    def _curves(self, keys: Tensor, points: np.ndarray) -> Curves:
        numbers = uniform(keys, 0, 2, 1)
        amplitude, phase = 0.1 + 4.9 * numbers[:, :1], math.pi * numbers[:, 1:]
        x = 10 * points - 5
        return x, amplitude * np.sin(x - phase), {"amplitude": amplitude, "phase": phase}


class Generated(TaskSource):
    """Tasks from a function that takes a ``torch.Generator`` and returns one ``Task``.

    Args:
        function: It must draw all its random numbers from the generator that it is given.
        train_function: Another function for the training split.
        input_format: How a predictor reads files. By default it takes tensors like the tasks'.

    Examples:
        >>> def line(generator):
        ...     x = torch.randn(20, 1, generator=generator)
        ...     y = x * torch.randn(1, generator=generator)
        ...     return Task(x[:10], y[:10], x[10:], y[10:])
        >>> Generated(line).task("train", 0).query_y.shape
        torch.Size([10, 1])
    """

    def __init__(
        self,
        function: Callable[[torch.Generator], Task],
        *,
        train_function: Callable[[torch.Generator], Task] | None = None,
        input_format: InputFormat | None = None,
    ) -> None:
        self._function, self._train_function = function, train_function or function
        self._declared_format = input_format

    def make_input_format(self) -> InputFormat | None:
        return self._declared_format

    def build(self, split: str, keys: Tensor) -> list[Task]:
        function = self._train_function if split == "train" else self._function
        tasks = []
        for key in keys.tolist():
            # A function that forgets to pass the generator on stays reproducible too.
            with seeded_by(key):
                task = function(torch.Generator().manual_seed(key))
            if not isinstance(task, Task):
                raise InputError(
                    f"The task function returned a {type(task).__name__}. Return "
                    "metalearn.Task(support_x, support_y, query_x, query_y)."
                )
            tasks.append(replace(task, key=key))
        return tasks
