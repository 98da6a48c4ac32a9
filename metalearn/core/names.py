"""The names of classes, tasks and columns, and when two spellings are the same name."""

import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError, listing

log = logging.getLogger(__name__)


def name_key(name: Any) -> str:
    """A key that is equal for names that differ only in case, spacing or the coding of accents."""
    return " ".join(
        unicodedata.normalize("NFKC", str(name)).replace("\u200b", "").split()
    ).casefold()


def label_key(label: str) -> str:
    """``name_key``, but also equal for 1 and 1.0, which pandas writes in a column with a gap."""
    return re.sub(r"^(-?[0-9]+)[.,]0$", r"\1", name_key(label))


def warn_of_look_alikes(names: Iterable[str], what: str) -> None:
    """Name those that may be two spellings of one, which could be both trained and tested on."""
    groups = defaultdict(list)
    for name in names:
        groups[_loose_key(name)].append(name)
    if alike := [name for group in groups.values() if len(group) > 1 for name in group]:
        log.warning(
            "Warning: %s count as different %s. If some are the same, write them the same way.",
            listing(alike),
            what,
        )


def _loose_key(name: str) -> str:
    """``label_key``, but also without accents, leading zeros, and separators beside letters."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", label_key(name)))
    plain = re.sub(r"(?<![0-9.])0+(?=[0-9])", "", plain)
    return re.sub(r"(?<=\D)[-_ .,'\u2019]+(?=.)|(?<=\d)[-_ ]+(?=\D)|\.$", "", plain)


def label_names(labels: Any) -> list[str]:
    """Labels as strings, from a tensor, an array or any iterable of whole numbers or names."""
    values = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    for value in values:
        if not isinstance(value, int | str) and not (isinstance(value, float) and value % 1 == 0):
            raise InputError(f"A label must be a whole number or a name, not {value!r}.")
    return [unicodedata.normalize("NFC", v) if isinstance(v, str) else str(int(v)) for v in values]


def matched_to_classes(labels: list[str], classes: Sequence[str]) -> list[str]:
    """A label in another form, such as 1.0 for 1, is its trained class and not a new one."""
    given, renamed = set(labels), {}
    for label in sorted(given - set(classes)):
        alike = [name for name in classes if label_key(name) == label_key(label)]
        if len(alike) == 1 and alike[0] not in given:
            log.warning("The label %r is taken for the trained class %r.", label, alike[0])
            renamed[label] = alike[0]
    return [renamed.get(label, label) for label in labels]


def numbered_labels(labels: list[str], known: Sequence[str]) -> tuple[list[str], Tensor]:
    labels = matched_to_classes(labels, known)
    new = sorted(set(labels) - set(known))
    for label in new if known else ():
        log.warning("%r is a new class, beside the known %s.", label, listing(known))
    if not known:  # otherwise a label was joined to the trained class that it spells
        warn_of_look_alikes(new, "classes")
    if not labels:
        raise InputError("The support set is empty. Give examples of two or more classes.")
    if len(classes := [*known, *new]) < 2:
        raise InputError(
            f"The support set has only the class {listing(classes)}. Give two or more."
        )
    log.info("Support set: %s", listing((f"{c}: {n}" for c, n in Counter(labels).items()), 20))
    numbers = {name: number for number, name in enumerate(classes)}
    return classes, torch.tensor([numbers[label] for label in labels])
