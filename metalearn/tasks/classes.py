"""N-way K-shot tasks from a user's own labelled examples."""

import copy
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low
from typing import Self

import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_count, require_flag
from metalearn.core.introspection import repr_of
from metalearn.core.names import warn_of_look_alikes
from metalearn.core.task import Task
from metalearn.core.trees import Batch, rows_of
from metalearn.core.wording import setting
from metalearn.tasks.episodes import (
    MOST_WAYS,
    Episode,
    EpisodeSampler,
    Protocol,
    VariableSampler,
    protocols,
)
from metalearn.tasks.source import DataFacts, DataSource, TaskSource, sizes_of, uniform
from metalearn.tasks.splits import SPLITS, Findings, held_out_splits, spread

_USUAL_COUNT = 5


class ClassTasks(DataSource):
    """Episodes from labelled examples. A subclass reads the examples by their numbers.

    Args:
        labels: Each example's class.
        contents: For each example, a name and a value that is equal for copies of it.
        given: The split of each class, where the data says so.
        findings: What reading the data has found and left out so far.
        ways: The classes in a validation or test task. By default 5, or what the data allows.
        shots: The support examples of each class, with the same default.
        queries: The query examples of each class, with the same default.
        train_ways: The ways of a training task, if they differ from the test's.
        train_shots: The shots of a training task, if they differ from the test's.
        train_queries: The queries of a training task, if they differ from the test's.
        max_ways: The default of ``ways``, in place of 5. Training then takes as many ways as its
            own classes allow, up to this.
        variable: Draw the ways and each class's shots anew for every task, as in Meta-Dataset: 5 to
            ``max_ways`` classes, 50 by default. The other counts then have no effect.
        test_only: The data only tests a model from other data, so all its classes are test classes,
            unless it names some.
        held_out: The share of the classes for validation, and again for the test.
        split_seed: Chooses which classes are held out.
        keep_copies: Keep examples that repeat an earlier one, as a published benchmark may need. By
            default they are left out, so that no query is a copy of a support or training example.
    """

    def __init__(
        self,
        labels: Sequence[str],
        contents: Iterable[tuple[str, Hashable]],
        given: Mapping[str, str],
        findings: Findings,
        /,
        *,
        ways: int | None = None,
        shots: int | None = None,
        queries: int | None = None,
        train_ways: int | None = None,
        train_shots: int | None = None,
        train_queries: int | None = None,
        max_ways: int | None = None,
        variable: bool = False,
        test_only: bool = False,
        held_out: float = 0.2,
        split_seed: int = 0,
        keep_copies: bool = False,
    ) -> None:
        require_flag("keep_copies", keep_copies)
        kept = range(len(labels)) if keep_copies else _first_of_each(contents, findings)
        # The samplers count rows class by class. This has each row's example.
        self._kept = torch.tensor(sorted(kept, key=labels.__getitem__), dtype=torch.long)
        sizes = dict(sorted(Counter(labels[number] for number in kept).items()))
        self._count = len(labels)
        self.class_names, self._findings, self._sizes = list(sizes), findings, sizes
        if max_ways is not None:
            require_count("max_ways", max_ways, minimum=2)
        require_flag("variable", variable)
        require_flag("test_only", test_only)
        self._is_test_only = test_only
        self._has_variable_ways, self._most_ways = variable, max_ways or MOST_WAYS
        if variable:
            ways, train_ways, train_shots, train_queries, shots, queries = *[None] * 4, 1, 1
        warn_of_look_alikes(sizes, "classes")
        names = [name for name, size in sizes.items() if size > 1]
        findings.leave_out("classes of one example", *(n for n in sizes if sizes[n] == 1))
        try:
            # The split comes first, so that the number of shots never changes what is held out.
            if test_only:
                named = [name for name in names if given.get(name) == "test"]
                self._splits = dict.fromkeys(SPLITS, named or names)
            else:
                self._splits = held_out_splits(
                    names, given, share=held_out, seed=split_seed, at_least=5, what="classes"
                )
            counts = fitted_counts(median_low([sizes[n] for n in names] or [2]), shots, queries)
            counts |= {"train_shots": train_shots, "train_queries": train_queries}
            usable = {
                split: self._large_enough(split, sizes, protocol.shots + protocol.queries)
                for split, protocol in protocols(**counts).items()
            }
            fewest = max(min(max_ways or _USUAL_COUNT, *map(len, usable.values())), 2)
            if max_ways and ways is None and train_ways is None:
                train_ways = max(min(max_ways, len(usable["train"])), 2)
            self._counts = {"ways": fewest if ways is None else ways, **counts}
            self._samplers = {
                split: self._sampler(usable[split], protocol, split)
                for split, protocol in protocols(train_ways=train_ways, **self._counts).items()
            }
        except InputError as error:
            raise InputError(f"{error}{findings.and_omissions()}") from None
        used = ", ".join(str(len(members)) for members in usable.values())
        size = "A task has {ways} ways, {shots} shots and {queries} queries.".format(**self._counts)
        if variable:
            size = f"A task has up to {self.model_arguments()['outputs']} ways, and variable shots."
        findings.lines += [
            f"Found {sum(sizes.values())} examples of {len(sizes)} classes, with "
            f"{spread(sizes.values())} each.",
            f"Classes to test on: {len(usable['test'])}. {size}"
            if test_only
            else f"Classes to train, validate and test on: {used}. {size}",
        ]
        findings.report()

    @abstractmethod
    def _read_examples(self, numbers: Tensor) -> Batch:
        """The inputs with these numbers."""

    def _count_views(self, split: str) -> int | None:
        """How many fixed forms an example has, or ``None`` if every draw changes it anew.

        View *v* of example *i* has the number ``v * len(labels) + i``.
        """
        return 1

    def _numbers(self, rows: Tensor, split: str, key: int) -> Tensor:
        """The numbers of the examples that a task takes for these rows of its sampler."""
        if (views := self._count_views(split) or 1) == 1:
            return self._kept[rows]
        drawn = uniform(torch.tensor([key]), 2, len(rows))[0] * views
        return self._kept[rows] + self._count * torch.from_numpy(drawn).long()

    def _examples(self, numbers: Tensor, split: str, key: int) -> Batch:
        """The inputs of one task."""
        return self._read_examples(numbers)

    def _numbers_in(self, split: str, keys: Tensor) -> Tensor:
        tasks = zip(self._samplers[split].draw_each(keys), keys.tolist(), strict=True)
        return torch.cat([self._numbers(episode.rows, split, key) for episode, key in tasks])

    def build(self, split: str, keys: Tensor) -> list[Task]:
        return self._build_from(self._examples, split, keys)

    def _build_from(
        self, examples: Callable[[Tensor, str, int], object], split: str, keys: Tensor
    ) -> list[Task]:
        """Tasks whose inputs are ``examples(numbers, split, key)``."""
        if split == "train" and self._is_test_only:
            raise InputError("With test_only, no class is left to train on. Turn it off.")

        def task(episode: Episode, key: int) -> Task:
            classes, rows, support_y, query_y = episode
            x, shots = examples(self._numbers(rows, split, key), split, key), len(support_y)
            fields = rows_of(x, slice(shots)), support_y, rows_of(x, slice(shots, None)), query_y
            return Task(*fields, ways=len(classes), key=key, extras={"classes": classes})

        return list(map(task, self._samplers[split].draw_each(keys), keys.tolist()))

    def with_held_out_data(self) -> Self:
        own, pooled = self._samplers["train"], copy.copy(self)
        protocol = Protocol(ways=own.ways, shots=own.shots, queries=own.queries)
        names = [name for name, size in self._sizes.items() if size >= own.shots + own.queries]
        sampler = self._sampler(names, protocol, "train", own.ways)
        pooled._samplers = self._samplers | {"train": sampler}
        return pooled

    def __repr__(self) -> str:
        return repr_of(self, **self.facts().chosen_settings, classes=sizes_of(self._splits))

    def describe(self) -> dict[str, object]:
        return {"classes": self._splits}

    def facts(self) -> DataFacts:
        names = () if self._has_variable_ways else ("ways", "shots", "queries")
        return DataFacts(
            has_variable_ways=self._has_variable_ways,
            chosen_settings={name: self._counts[name] for name in names},
            findings=self._findings,
        )

    def model_arguments(self) -> dict[str, int]:
        most = max(sampler.ways for sampler in self._samplers.values())
        return {"outputs": most} if self._has_variable_ways else {}

    def _sampler(
        self, names: list[str], protocol: Protocol, split: str, most_ways: int | None = None
    ) -> EpisodeSampler:
        if self._has_variable_ways:
            return VariableSampler(self._sizes, names, most_ways or self._most_ways, split)
        return EpisodeSampler(self._sizes, names, protocol, split)

    def _large_enough(self, split: str, sizes: Mapping[str, int], needed: int) -> list[str]:
        small = [f"{name}: {sizes[name]}" for name in self._splits[split] if sizes[name] < needed]
        why = f"classes with fewer than the {needed} examples that shots and queries need"
        self._findings.leave_out(why, *small)
        return [name for name in self._splits[split] if sizes[name] >= needed]


@dataclass(frozen=True)
class NumberedExamples:
    """The examples of a ``ClassTasks`` by number, so that their features can be cached."""

    source: ClassTasks

    @classmethod
    def of(cls, source: TaskSource) -> Self | None:
        """``None`` unless the source's test tasks consist of examples that never change."""
        if not isinstance(source, ClassTasks) or not source._count_views("test"):
            return None
        # A subclass that builds or samples in its own way may change the inputs.
        own = type(source)
        is_plain = own.build is ClassTasks.build and own.sample is ClassTasks.sample
        return cls(source) if is_plain else None

    def __len__(self) -> int:
        return self.source._count * (self.source._count_views("train") or 1)

    def read(self, numbers: Tensor) -> Batch:
        return self.source._read_examples(numbers)

    def cover(self, split: str) -> bool:
        """Whether every input of the split is one of them, and not augmented anew for its task."""
        return self.source._count_views(split) is not None

    def used_by(self, split: str, keys: Tensor) -> Tensor:
        """The numbers of the examples in these tasks."""
        return self.source._numbers_in(split, keys)

    def build(self, split: str, keys: Tensor, read: Callable[[Tensor], object]) -> list[Task]:
        """The source's tasks, with ``read(numbers)`` as their inputs."""
        return self.source._build_from(lambda numbers, *_: read(numbers), split, keys)


def _first_of_each(contents: Iterable[tuple[str, Hashable]], findings: Findings) -> list[int]:
    """The numbers of the examples that are not copies of an earlier one."""
    first: dict[Hashable, tuple[int, str]] = {}
    why = f"copies of another example (to keep them, set {setting('data.keep_copies', True)})"
    for number, (name, content) in enumerate(contents):
        if (original := first.setdefault(content, (number, name)))[0] != number:
            findings.leave_out(why, f"{name} = {original[1]}")
    return [number for number, _ in first.values()]


def fitted_counts(
    typical: int, shots: int | None, queries: int | None, usual: int = _USUAL_COUNT
) -> dict[str, int | None]:
    """Shots and queries. One that is not given is chosen to fit ``typical`` examples."""
    for name, count in (("shots", shots), ("queries", queries)):
        if count is not None:
            require_count(name, count)
    shots = shots or max(min(usual, typical - queries if queries else typical // 2), 1)
    return {"shots": shots, "queries": queries or max(min(usual, typical - shots), 1)}
