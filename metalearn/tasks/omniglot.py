"""Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015) as few-shot tasks."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import (
    InputError,
    require_choice,
    require_count,
    require_each,
    require_number,
)
from metalearn.core.task import Task, Tasks
from metalearn.tasks.classes import EpisodeSource
from metalearn.tasks.episodes import (
    MOST_WAYS,
    Episode,
    EpisodeSampler,
    ExampleIndex,
    Protocol,
    VariableSampler,
    protocols,
)
from metalearn.tasks.input_format import InputFormat
from metalearn.tasks.omniglot_files import (
    CHARACTER_COUNT,
    FORMAT,
    SPLIT_KINDS,
    alphabet_of,
    character_of,
    load_drawings,
    split_characters,
)
from metalearn.tasks.source import uniform

log = logging.getLogger(__name__)


class Omniglot(EpisodeSource):
    """Handwritten characters of shape (1, 28, 28), from 0 (paper) to 1 (ink).

    A task's characters are distinct and get their labels in random order. ``extras["classes"]``
    gives each label's position in ``class_names``. The drawings are resized with Lanczos once, and
    kept in the cache, so the data's folder may be read-only. torchvision's layout is read too.

    Args:
        root: The data set's folder. Defaults to ``$METALEARN_DATA/omniglot``, else
            ``data/omniglot``.
        ways: The characters in a validation or test task.
        shots: The support drawings of each character.
        queries: The query drawings of each character.
        train_ways: The ways of a training task, if they differ from the test's.
        train_shots: The shots of a training task, if they differ from the test's.
        train_queries: The queries of a training task, if they differ from the test's.
        within_alphabet: Take all the characters of a validation or test task from one alphabet, and
            turn them alike. That is much harder than the usual protocol.
        train_group_size: In a training task, this many characters come from one alphabet, and are
            turned and mirrored alike. The next ones come from another.
        split: ``"vinyals"``, ``"lake"`` or ``"random"``.
        split_seed: Chooses the ``"random"`` split, and the validation alphabets of ``"lake"``.
        rotations: Turn each character of a task by a random multiple of 90 degrees.
        mirror: In training, mirror half of a task's characters, which makes new classes.
        jitter: In training, turn, stretch, shear and shift each drawing at random. At 1, by up to
            15 degrees, 15%, 0.2 and two pixels.
        variable: Draw 5 to 50 ways and each class's shots anew for every task, as in Meta-Dataset
            but across alphabets. The other counts then have no effect.
        download: Fetch the data set if ``root`` lacks it.
    """

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        ways: int = 5,
        shots: int = 1,
        queries: int = 1,
        train_ways: int | None = None,
        train_shots: int | None = None,
        train_queries: int | None = None,
        within_alphabet: bool = False,
        train_group_size: int = 1,
        split: str = "vinyals",
        split_seed: int = 0,
        rotations: bool = True,
        mirror: bool = False,
        jitter: float = 0.0,
        variable: bool = False,
        download: bool = True,
    ) -> None:
        require_choice("split", split, SPLIT_KINDS)
        require_count("split_seed", split_seed, minimum=0)
        require_number("jitter", jitter)
        require_each("flag", rotations=rotations, mirror=mirror, download=download)
        require_each("flag", variable=variable, within_alphabet=within_alphabet)
        require_count("train_group_size", train_group_size)
        if variable and within_alphabet:
            fault = "within_alphabet needs a fixed number of ways. Turn it or variable off."
            raise InputError(fault, argument="within_alphabet")
        self._mirror, self._jitter = mirror, jitter
        counts = {"ways": ways, "shots": shots, "queries": queries, "train_ways": train_ways}
        by_split = protocols(**counts, train_shots=train_shots, train_queries=train_queries)
        if root is None:
            root = Path(os.environ.get("METALEARN_DATA") or "data") / "omniglot"
        images, paths = load_drawings(Path(str(root)).expanduser(), may_download=download)
        labels = [[character_of(path)] for path in paths]
        self.class_names, self._samplers = list(dict.fromkeys(chain(*labels))), {}
        if (found := (len(self.class_names), len(images))) != (CHARACTER_COUNT, 32460):
            fault = "holds %d characters and %d drawings, where Omniglot has 1623 and 32460"
            log.warning(f"%s {fault}. Results will not compare with published ones.", root, *found)
        index = ExampleIndex(labels, range(len(labels)), self.class_names)
        self._splits = split_characters(paths, split, split_seed)
        for name, members in self._splits.items():
            group = train_group_size if name == "train" else ways if within_alphabet else 1
            protocol = replace(by_split[name], ways=MOST_WAYS) if variable else by_split[name]
            sampler: Callable[..., EpisodeSampler] = VariableSampler if variable else EpisodeSampler
            if group > 1 and not variable:
                sampler = partial(_AlphabetSampler, group_size=group)
            self._samplers[name] = sampler(index, members, protocol, name)
        self._facts = self._facts_with(variable)
        alphabets = list(map(alphabet_of, self.class_names))
        self._alphabets = torch.from_numpy(np.unique(alphabets, return_inverse=True)[1])
        upright, turns = torch.from_numpy(images).unsqueeze(1), range(4 if rotations else 1)
        self._images = torch.stack([upright.rot90(turn, (2, 3)) for turn in turns])

    def build(self, split: str, keys: Tensor) -> Tasks:
        if not self._facts.has_variable_ways:
            return self._batch(split, self._samplers[split].draw(keys))
        episodes = self._samplers[split].draw_each(keys)
        batches = (Episode(*(torch.as_tensor(part)[None] for part in each)) for each in episodes)
        return [replace(self._batch(split, one).unbind()[0], key=int(one.key)) for one in batches]

    def _batch(self, split: str, episodes: Episode) -> Task:
        keys, classes, rows, support_y, query_y = episodes
        turn_count, drawing_count = self._images.shape[:2]
        turns = (self._for_each_class(split, episodes, 2) * turn_count).long()

        def examples(rows: Tensor, labels: Tensor, purpose: int) -> tuple[Tensor, Tensor]:
            turned = (rows + turns.gather(1, labels) * drawing_count).flatten()
            pixels = self._images.flatten(0, 1).index_select(0, turned).float().div_(255)
            if split == "train" and self._mirror:
                is_mirrored = self._for_each_class(split, episodes, 3).gather(1, labels) < 0.5
                pixels = torch.where(is_mirrored.reshape(-1, 1, 1, 1), pixels.flip(-1), pixels)
            if split == "train" and self._jitter:
                numbers = uniform(keys, purpose, rows.shape[1], len(_REACH))
                pixels = jittered(pixels, torch.from_numpy(numbers).flatten(0, 1), self._jitter)
            return pixels.unflatten(0, (len(keys), -1)), labels

        shots = support_y.shape[1]
        fields = *examples(rows[:, :shots], support_y, 4), *examples(rows[:, shots:], query_y, 5)
        return Task(*fields, ways=classes.shape[1], key=keys, extras={"classes": classes})

    def _for_each_class(self, split: str, episodes: Episode, purpose: int) -> Tensor:
        """A uniform number for each class. Classes drawn by alphabet share its number."""
        if not isinstance(self._samplers[split], _AlphabetSampler):
            return torch.from_numpy(uniform(episodes.key, purpose, episodes.classes.shape[1]))
        numbers = uniform(episodes.key, purpose, int(self._alphabets.max()) + 1)
        return torch.from_numpy(numbers).gather(1, self._alphabets[episodes.classes])

    def make_input_format(self) -> InputFormat:
        return FORMAT


class _AlphabetSampler(EpisodeSampler):
    """Takes an episode's characters from a few alphabets, which makes them harder to tell apart.

    Alphabets come in random order, the larger ones more often first. Each gives ``group_size``
    characters, or in training all that it has, until the episode is full.
    """

    def __init__(
        self, index: ExampleIndex, names: list[str], protocol: Protocol, split: str, group_size: int
    ) -> None:
        alphabets = [list(group) for _, group in groupby(names, alphabet_of)]
        if not (usable := [a for a in alphabets if split == "train" or len(a) >= group_size]):
            fault = f"The {split} split's largest alphabet has {max(map(len, alphabets))} members"
            raise InputError(f"{fault}. With within_alphabet, use at most that many ways.")
        super().__init__(index, list(chain(*usable)), protocol, split)
        self._group_size, self._counts = group_size, np.array(list(map(len, usable)))
        self._alphabet = np.repeat(np.arange(len(usable)), self._counts)
        self._place = np.concatenate(list(map(np.arange, self._counts)))

    def _draw_classes(self, keys: Tensor) -> np.ndarray:
        numbers = uniform(keys, 0, len(self.classes) + len(self._counts))
        of_classes, of_alphabets = np.split(numbers, [len(self.classes)], axis=1)
        shuffled = self.classes[np.argsort(self._alphabet + of_classes / 2, axis=1, kind="stable")]
        order = (1 - of_alphabets) ** (1 / self._counts)
        # An alphabet gives a second group only when all have given their first.
        turn = self._place // self._group_size - order[:, self._alphabet] / 2
        return np.take_along_axis(shuffled, np.argsort(turn, kind="stable")[:, : self.ways], 1)


# At strength 1, either way: the turn, two stretches, the shear, and two shifts in half-widths.
_REACH = torch.tensor([math.radians(15), 0.15, 0.15, 0.2, 0.15, 0.15])


def jittered(images: Tensor, numbers: Tensor, strength: float) -> Tensor:
    """Map square images (N, C, side, side) by uniform ``numbers`` (N, 6). Zeros fill the edges."""
    amounts = (2 * numbers.to(images.dtype) - 1) * _REACH * strength
    turn, wide, high, shear, right, down = amounts.T[..., None, None]
    side = images.shape[-1]
    centres = (2 * torch.arange(side, dtype=images.dtype) + 1) / side - 1
    y = centres[:, None] * high.exp()
    x = centres * wide.exp() + shear * y
    grid = x * turn.cos() - y * turn.sin() + right, x * turn.sin() + y * turn.cos() + down
    return F.grid_sample(images, torch.stack(grid, -1), align_corners=False)
