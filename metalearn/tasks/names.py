"""The names of classes, tasks and columns, and when two spellings are the same name."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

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
