"""The names of classes, tasks and columns, and when two spellings are the same name."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing, quoted

log = logging.getLogger(__name__)


def name_key(name: object) -> str:
    """A key that is equal for names that differ only in case, spacing or the coding of accents."""
    return " ".join(
        unicodedata.normalize("NFKC", str(name)).replace("\u200b", "").split()
    ).casefold()


def label_key(label: str) -> str:
    """``name_key``, but also equal for 1 and 1.0, which pandas writes in a column with a gap."""
    return re.sub(r"^(-?[0-9]+)[.,]0$", r"\1", name_key(label))


def warn_of_look_alikes(names: Iterable[str], what: str) -> None:
    """Warn of names that may be two spellings of one thing, such as ``red ant`` and ``Red_ant``."""
    groups = defaultdict(list)
    for name in names:
        groups[loose_key(name)].append(name)
    if alike := [name for group in groups.values() if len(group) > 1 for name in group]:
        log.warning(
            "Warning: %s count as different %s. If some are the same, write them the same way.",
            listing(alike),
            what,
        )


def loose_key(name: str) -> str:
    """``label_key``, but also without accents, leading zeros, and separators beside letters."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", label_key(name)))
    plain = re.sub(r"(?<![0-9.])0+(?=[0-9])", "", plain)
    return re.sub(r"(?<=\D)[-_ .,'\u2019]+(?=.)|(?<=\d)[-_ ]+(?=\D)|\.$", "", plain)


def listed_names(names: object) -> list[str]:
    """The names of columns, from one, a list of them, or ``None``."""
    listed = names if isinstance(names, list | tuple) else [names]
    return [str(name) for name in listed if name is not None]


def label_names(labels: Iterable[object]) -> list[str]:
    """Labels as strings, from a tensor, an array or any iterable of whole numbers or names."""
    names = []
    for label in labels.tolist() if isinstance(labels, Tensor) else labels:
        value = label.tolist() if isinstance(label, Tensor | np.ndarray | np.generic) else label
        if isinstance(value, str):
            names.append(unicodedata.normalize("NFC", value))
        elif isinstance(value, int | float) and value % 1 == 0:
            names.append(str(int(value)))
        else:
            raise InputError(f"A label must be one whole number or name, not {quoted(value)}.")
    return names


def matched_to_classes(labels: list[str], classes: Sequence[str]) -> list[str]:
    """Rename each label that is another spelling of a trained class, as 1.0 is of 1."""
    given, by_key, renamed = set(labels), defaultdict(list), {}
    for name in classes:
        by_key[label_key(name)].append(name)
    for label in sorted(given - set(classes)):
        if len(alike := by_key[label_key(label)]) == 1 and alike[0] not in given:
            log.warning("The label %s is taken for the class %s.", quoted(label), listing(alike))
            renamed[label] = alike[0]
    return [renamed.get(label, label) for label in labels]


def numbered_labels(labels: list[str], known: Sequence[str]) -> tuple[list[str], Tensor]:
    """Return the ``known`` classes followed by the new ones, and each label's place among them."""
    labels = matched_to_classes(labels, known)
    new = sorted(set(labels) - set(known))
    if known and new:
        log.warning("%s is a new class, beside the known %s.", listing(new), listing(known))
    if not known:
        warn_of_look_alikes(new, "classes")
    if len(classes := [*known, *new]) < 2 or not labels:
        found = f"has only the class {listing(classes)}" if labels else "is empty"
        raise InputError(f"The support set {found}. Give examples of two or more classes.")
    counts = Counter(labels)
    log.info("Support set: %s", listing(counts, 20, lambda name: f"{quoted(name)}: {counts[name]}"))
    numbers = {name: number for number, name in enumerate(classes)}
    return classes, torch.tensor([numbers[label] for label in labels])
