"""N-way K-shot tasks from a user's own labelled examples."""

import copy
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import median_low
from typing import Any, Self

import torch
from torch import Tensor

from metalearn.core.errors import InputError, require_count, require_each
from metalearn.core.introspection import repr_of
from metalearn.core.names import loose_key, warn_of_look_alikes
from metalearn.core.targets.base import Label
from metalearn.core.targets.labels import Labels, label_sets
from metalearn.core.task import Task
from metalearn.core.trees import Batch
from metalearn.core.wording import setting
from metalearn.tasks.episodes import (
    MOST_WAYS,
    Episode,
    EpisodeSampler,
    ExampleIndex,
    Protocol,
    VariableSampler,
    protocols,
)
from metalearn.tasks.several_labels import LabelSampler, joined_labels
from metalearn.tasks.source import DataFacts, DataSource, sizes_of, uniform
from metalearn.tasks.splits import SPLITS, Findings, held_out_splits, spread

_USUAL_COUNT = 5


class EpisodeSource(DataSource):
    """A source of N-way K-shot episodes, whose splits consist of whole classes."""

    _splits: dict[str, list[str]]
    _samplers: dict[str, EpisodeSampler]
    #: A digest of the data, where the source has one that is the same on every machine.
    _digest = ""

    def __repr__(self) -> str:
        test = self._samplers["test"]
        counts = {"ways": test.ways, "shots": test.shots, "queries": test.queries}
        shown = {} if self._facts.has_variable_ways else counts
        return repr_of(self, **shown, classes=sizes_of(self._splits))

    def describe(self) -> dict[str, object]:
        return {"classes": self._splits} | ({"content": self._digest} if self._digest else {})

    def identities(self, split: str) -> set[Hashable]:
        return {(type(self), name) for name in self._splits[split]}

    def _facts_with(self, variable: bool, **others: Any) -> DataFacts:
        most = max(sampler.ways for sampler in self._samplers.values()) if variable else 0
        return DataFacts(has_variable_ways=variable, most_ways=most, **others)


class ClassTasks(EpisodeSource):
    """Episodes from labelled examples. A subclass reads the examples by their numbers.

    Args:
        labels: Each example's class, or a tuple of its labels.
        contents: For each example, a name and a value that is equal for copies of it.
        given: The split of each class, where the data says so.
        findings: What reading the data has found and left out so far.
        label_separator: An example may have several labels, which this text joins. Lists of labels
            need none. Shots and queries then count the positive examples of each label.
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
        labels: Sequence[Label],
        contents: Iterable[tuple[str, Hashable]],
        given: Mapping[str, str],
        findings: Findings,
        /,
        *,
        label_separator: str | None = None,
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
        require_each("flag", variable=variable, test_only=test_only, keep_copies=keep_copies)
        require_count("max_ways", MOST_WAYS if max_ways is None else max_ways, minimum=2)
        several = Labels.asked_by(labels, label_separator)
        self._sampler: type[EpisodeSampler] = LabelSampler if several else EpisodeSampler
        if variable and several:
            raise InputError("variable is for one class each. Turn it off.", argument="variable")
        if variable:
            self._sampler, ways, shots, queries = VariableSampler, max_ways or MOST_WAYS, 1, 1
            train_ways = train_shots = train_queries = None
        named = [] if keep_copies else list(contents)
        self._contents = _originals(named, findings)
        sets: Sequence[Sequence[str]]
        sets = label_sets(labels, label_separator) if several else [[str(c)] for c in labels]
        if several and named:
            sets = joined_labels(sets, [content for _, content in named])
        kept = range(len(labels)) if keep_copies else self._contents
        self.class_names = sorted({name for number in kept for name in sets[number]})
        self._index, self._is_test_only = ExampleIndex(sets, kept, self.class_names), test_only
        sizes = sizes_of(self._index.members)
        warn_of_look_alikes(sizes, "classes")
        names = [name for name, size in sizes.items() if size > 1]
        findings.leave_out("classes of one example", *(n for n in sizes if sizes[n] == 1))
        try:
            # The split comes first, so that the number of shots never changes what is held out.
            if test_only:
                tested = [name for name in names if given.get(name) == "test"]
                self._splits = dict.fromkeys(SPLITS, tested or names)
            else:
                kin = None if keep_copies else {name: loose_key(name) for name in names}
                self._splits = held_out_splits(
                    names, given, held_out, split_seed, "classes", at_least=5, kin=kin
                )
            if several and not test_only:
                split_of = {name: split for split in SPLITS for name in self._splits[split]}
                self._index = replace(self._index, split_of=split_of)
            typical = median_low([len(self._index.members[name]) for name in names] or [2])
            counts = fitted_counts(typical, shots, queries)
            by_split = partial(protocols, train_shots=train_shots, train_queries=train_queries)
            usable = {s: self._large_enough(s, p, findings) for s, p in by_split(**counts).items()}
            fewest = max(min(max_ways or _USUAL_COUNT, *map(len, usable.values())), 2)
            if max_ways and ways is None and train_ways is None:
                train_ways = max(min(max_ways, len(usable["train"])), 2)
            counts = {"ways": fewest if ways is None else ways, **counts}
            self._protocols = by_split(train_ways=train_ways, **counts)
            self._samplers = {split: self._sampler_of(usable[split], split) for split in SPLITS}
        except InputError as error:
            raise InputError(f"{error}{findings.and_omissions()}") from None
        chosen = {} if variable else counts
        self._facts = self._facts_with(
            variable, target=several, chosen_settings=chosen, findings=findings
        )
        size = "A task has {ways} ways, {shots} shots and {queries} queries.".format(**counts)
        if variable:
            size = f"A task has up to {self._facts.most_ways} ways, and variable shots."
        used = "train, validate and test on: " + ", ".join(str(len(n)) for n in usable.values())
        used = f"test on: {len(usable['test'])}" if test_only else used
        found = f"{len(kept)} examples of {len(sizes)} classes, with {spread(sizes.values())} each"
        findings.lines += [f"Found {found}.", f"Classes to {used}. {size}"]
        findings.report()

    @abstractmethod
    def read_examples(self, numbers: Tensor, key: int | None = None) -> Batch:
        """Return the inputs of some examples.

        Args:
            numbers: View *v* of example *i* has the number ``v * len(labels) + i``.
            key: Seeds the inputs of a task whose split has no fixed views.
        """

    def count_views(self, split: str) -> int | None:
        """Return how many fixed forms an example has, or ``None`` if every draw changes it anew.

        Args:
            split: ``"train"``, ``"val"`` or ``"test"``.
        """
        return 1

    def count_examples(self) -> int:
        """Return how many numbers ``read_examples`` takes."""
        return len(self._index.labels) * (self.count_views("train") or 1)

    def draw_episodes(self, split: str, keys: Tensor) -> list[Episode]:
        """Return the tasks that ``build`` would, with numbers in place of their inputs.

        Args:
            split: ``"train"``, ``"val"`` or ``"test"``.
            keys: One for each task.
        """
        if split == "train" and self._is_test_only:
            raise InputError("With test_only, no class is left to train on. Turn it off.")
        episodes, views = self._samplers[split].draw_each(keys), self.count_views(split) or 1
        for episode in episodes if views > 1 else ():
            drawn = uniform(torch.tensor([episode.key]), 2, len(episode.rows))[0] * views
            episode.rows.add_(len(self._index.labels) * torch.from_numpy(drawn).long())
        return episodes

    def build(self, split: str, keys: Tensor) -> list[Task]:
        episodes, views = self.draw_episodes(split, keys), self.count_views(split)
        return [e.as_task(self.read_examples(e.rows, None if views else e.key)) for e in episodes]

    def with_held_out_data(self) -> Self:
        own, pooled = self._samplers["train"], copy.copy(self)
        # The model has outputs only for the ways that it was trained with.
        protocol = Protocol(ways=own.ways, shots=own.shots, queries=own.queries)
        pooled._index = index = replace(self._index, split_of={})
        names = [n for n in index.names if len(index.members[n]) >= own.shots + own.queries]
        pooled._samplers = self._samplers | {"train": type(own)(index, names, protocol, "train")}
        return pooled

    def identities(self, split: str) -> set[Hashable]:
        of_classes = chain(*map(self._index.members.__getitem__, self._splits[split]))
        numbers = self._index.serving(split) if self._facts.target else of_classes
        return {self._contents[number] for number in numbers if self._contents}

    def without(self, split: str, trained: Set[Hashable]) -> Self:
        if not (copies := self.identities(split) & trained):
            return self
        reduced, findings = copy.copy(self), Findings()
        reduced._contents = {n: c for n, c in self._contents.items() if c not in copies}
        reduced._index = replace(self._index, numbers=reduced._contents)
        for name, left in reduced._index.members.items():
            if lost := len(self._index.members[name]) - len(left):
                findings.leave_out(_copies("of a training example"), (name, lost))
        usable = {s: reduced._large_enough(s, p, findings) for s, p in self._protocols.items()}
        try:
            reduced._samplers = {s: reduced._sampler_of(usable[s], s) for s in SPLITS}
        except InputError:
            fault = f"Too little of the {split} split is not trained on. Test on other data"
            raise InputError(f"{fault}.{findings.and_omissions()}") from None
        findings.report()
        return reduced

    def _sampler_of(self, names: list[str], split: str) -> EpisodeSampler:
        return self._sampler(self._index, names, self._protocols[split], split)

    def _large_enough(self, split: str, protocol: Protocol, findings: Findings) -> list[str]:
        sizes, needed = sizes_of(self._index.members), protocol.shots + protocol.queries
        small = [(name, sizes[name]) for name in self._splits[split] if sizes[name] < needed]
        why = f"classes with fewer than the {needed} examples that shots and queries need"
        findings.leave_out(why, *small)
        return [name for name in self._splits[split] if sizes[name] >= needed]


def _copies(of_what: str) -> str:
    return f"copies {of_what} (to keep them, set {setting('data.keep_copies', True)})"


def _originals(contents: Iterable[tuple[str, Hashable]], findings: Findings) -> dict[int, Hashable]:
    """The examples that are not copies of an earlier one, by number."""
    first: dict[Hashable, tuple[int, str]] = {}
    why = _copies("of another example")
    for number, (name, content) in enumerate(contents):
        if (original := first.setdefault(content, (number, name)))[0] != number:
            findings.leave_out(why, f"{name} = {original[1]}")
    return {number: content for content, (number, _) in first.items()}


def fitted_counts(
    typical: int, shots: int | None, queries: int | None, usual: int = _USUAL_COUNT
) -> dict[str, int | None]:
    """Shots and queries. One that is not given is chosen to fit ``typical`` examples."""
    for name, count in (("shots", shots), ("queries", queries)):
        require_count(name, count, optional=True)
    shots = shots or max(min(usual, typical - queries if queries else typical // 2), 1)
    return {"shots": shots, "queries": queries or max(min(usual, typical - shots), 1)}
