"""The base of every source of tasks, and the abilities that only some sources have."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence, Set, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_choice, require_count, require_flag
from metalearn.core.introspection import checking_arguments, repr_of, wrap_method
from metalearn.core.keys import fold, random_words
from metalearn.core.targets import Target
from metalearn.core.task import Task, Tasks
from metalearn.tasks.input_format import InputFormat
from metalearn.tasks.splits import SPLITS, Findings

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class TaskSource(ABC):
    """Endless numbered tasks in three splits: ``"train"``, ``"val"`` and ``"test"``.

    Task number *i* of a split depends only on (seed, split, *i*). A subclass writes ``build``.
    The other methods are optional.
    """

    def __repr__(self) -> str:
        return repr_of(self)

    @abstractmethod
    def build(self, split: str, keys: Tensor) -> Tasks:
        """Return one task for each key, drawn from that key alone: a batch, or a list.

        Args:
            split: ``"train"``, ``"val"`` or ``"test"``.
            keys: A tensor of integers, each of which can seed a generator.
        """

    def sample(self, split: str, numbers: Sequence[int], *, seed: int = 0) -> Tasks:
        """The tasks with these numbers, as ``MetaGradient`` takes them.

        Args:
            split: ``"train"``, ``"val"`` or ``"test"``.
            numbers: Any numbers from 0 up, such as ``range(25)``.
            seed: Another seed gives other tasks under the same numbers.
        """
        keys = keys_of(split, numbers, seed)
        tasks = self.build(split, keys)
        # Without a key, a task's dropout would depend on its place in a batch.
        if isinstance(tasks, Task):
            return replace(tasks, key=keys) if tasks.key is None else tasks
        pairs = zip(tasks, keys.tolist(), strict=True)
        return [replace(task, key=key) if task.key is None else task for task, key in pairs]

    def task(self, split: str, number: int, *, seed: int = 0) -> Task:
        """One task, without a task axis.

        Args:
            split: ``"train"``, ``"val"`` or ``"test"``.
            number: Any number from 0 up.
            seed: Another seed gives other tasks under the same numbers.
        """
        tasks = self.sample(split, [number], seed=seed)
        return tasks.unbind()[0] if isinstance(tasks, Task) else tasks[0]

    def count_tasks(self, split: str, wanted: int) -> int:
        """Return how many tasks can be scored. A finite source must not repeat any.

        Args:
            split: ``"train"``, ``"val"`` or ``"test"``.
            wanted: The number that was asked for.
        """
        return wanted

    def describe(self) -> dict[str, Any]:
        """Plain values that say what each split holds, to be stored with a run."""
        return {}

    def make_input_format(self) -> InputFormat | None:
        """How a user's files become this source's inputs. With ``None``, they are plain tensors."""
        return None

    def model_arguments(self) -> dict[str, int]:
        """Sizes for a model's constructor, where a task's tensors do not show them."""
        return {}

    def with_held_out_data(self) -> "TaskSource":
        """A source whose training split also has the validation and test data, for a final fit."""
        raise InputError(
            f"final_fit needs a source with held-out data, such as Images or Table, but this is "
            f"{type(self).__name__}. Turn it off.",
            argument="final_fit",
        )


class InteractiveSource(TaskSource):
    """A source whose tasks are environments, whose data comes from playing them."""

    def pictures_of(self, task: Task) -> dict[str, "Figure"]:
        """Return figures of one played task for TensorBoard, by name.

        Args:
            task: A validation task with its rollouts.
        """
        return {}


class PrefetchingSource(TaskSource):
    """A source that can start to read the files of tasks before they are sampled."""

    @abstractmethod
    def prefetch(self, split: str, numbers: Sequence[int], *, seed: int = 0) -> None:
        """Start to read the tasks that will be sampled next.

        Args:
            split: ``"train"``, ``"val"`` or ``"test"``.
            numbers: The numbers that ``sample`` will get.
            seed: The seed that ``sample`` will get.
        """


class PreprocessingSource(TaskSource):
    """A source that can prepare its inputs as a pretrained model expects them."""

    @abstractmethod
    def use_preprocessing(self, preprocessing: Mapping[str, object]) -> None:
        """Take a model's settings in place of those that the user left open.

        Args:
            preprocessing: The attribute of that name of a ``Pretrained`` model.
        """


@dataclass(frozen=True, kw_only=True)
class DataFacts:
    """What a source learnt from its data, which a run stores.

    Attributes:
        has_variable_ways: Whether the number of classes changes from task to task.
        most_ways: The most classes in a task, where one task does not show that.
        target: What the tasks predict, with what a predictor needs and one task does not show.
        chosen_settings: The constructor's arguments that were left open, with their values.
        findings: What was found in the data, and what was left out.
    """

    has_variable_ways: bool = False
    most_ways: int = 0
    target: Target | None = None
    chosen_settings: dict[str, object] = field(default_factory=dict)
    findings: Findings | None = None


class DataSource(TaskSource):
    """A source that draws its tasks from a data set that it has examined."""

    _facts = DataFacts()

    def facts(self) -> DataFacts:
        """Return what was found in the data, and the settings that were chosen from it."""
        return self._facts

    def model_arguments(self) -> dict[str, int]:
        return {"outputs": self._facts.most_ways} if self._facts.most_ways else {}

    def identities(self, split: str) -> set[Hashable]:
        """Return a value for each example of a split, which is equal for a copy in another source.

        Args:
            split: ``"train"``, ``"val"`` or ``"test"``.
        """
        return set()

    def without(self, split: str, trained: Set[Hashable]) -> Self:
        """Return a source whose held-out split lacks the examples that another source trains on.

        Args:
            split: ``"val"`` or ``"test"``.
            trained: The ``identities`` of those examples.
        """
        if trained.isdisjoint(self.identities(split)):
            return self
        raise InputError(
            f"The {split} split of {self} has data that another source trains on. Give both "
            "sources the same split and split_seed."
        )


Source = TypeVar("Source", bound=DataSource)


def remembering_arguments(cls: type[Source]) -> type[Source]:
    """Let a source be built again with the defaults of an older run that it is to resume."""
    wrap_method(cls, "__init__", partial(checking_arguments, cls, {}))
    return cls


def facts_of(source: TaskSource) -> DataFacts:
    return source.facts() if isinstance(source, DataSource) else DataFacts()


def sizes_of(splits: Mapping[str, Sized]) -> dict[str, int]:
    return {split: len(members) for split, members in splits.items()}


def require_flags(**flags: object) -> None:
    for name, value in flags.items():
        require_flag(name, value)


def keys_of(split: str, numbers: Sequence[int], seed: int) -> Tensor:
    require_choice("split", split, SPLITS)
    require_count("seed", seed, minimum=0)
    require_count("The number of tasks", len(numbers))
    split_key = fold(fold(seed, 0), SPLITS.index(split))
    return torch.from_numpy(fold(split_key, np.asarray(numbers, np.int64)))


def uniform(keys: Tensor, purpose: int, *shape: int) -> np.ndarray:
    """Numbers in [0, 1) of shape (tasks, *shape). Each ``purpose`` has a stream of its own."""
    # Dropout derives its streams from the same keys with small numbers, so start far above those.
    streams = fold(keys.numpy(), 2**31 + purpose)
    words = random_words(streams[:, None], np.arange(np.prod(shape)))
    return (words / 2**32).reshape(len(keys), *shape)
