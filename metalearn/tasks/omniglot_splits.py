"""The three ways to divide Omniglot's characters."""

import hashlib
from collections.abc import Iterable

from metalearn.core.errors import InputError
from metalearn.tasks.omniglot_files import Characters

SPLIT_KINDS = ("vinyals", "lake", "random")
CHARACTER_COUNT = 1623

_VINYALS_VAL = ("Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)")
_VINYALS_TEST = (
    "Kannada",
    "Keble",
    "Malayalam",
    "Manipuri",
    "Mongolian",
    "Old_Church_Slavonic_(Cyrillic)",
    "Oriya",
    "Sylheti",
    "Syriac_(Serto)",
    "Tengwar",
    "Tibetan",
    "ULOG",
    *(f"Gurmukhi/character{number}" for number in range(42, 46)),
)


def split_characters(characters: Characters, kind: str, seed: int) -> dict[str, list[str]]:
    names = sorted(characters.sizes)
    if kind == "vinyals":
        val, test = _members(names, _VINYALS_VAL), _members(names, _VINYALS_TEST)
    elif kind == "lake":
        alphabets = _shuffled({name.split("/")[0] for name in characters.background}, seed)
        val = _members(names, alphabets[: max(1, len(alphabets) // 6)])
        test = set(names) - characters.background
    else:
        order = _shuffled(names, seed)
        val_from, test_from = (round(len(names) * n / CHARACTER_COUNT) for n in (1100, 1200))
        val, test = set(order[val_from:test_from]), set(order[test_from:])
    return {"train": sorted(set(names) - val - test), "val": sorted(val), "test": sorted(test)}


def _members(names: list[str], groups: Iterable[str]) -> set[str]:
    members: set[str] = set()
    for group in groups:
        found = {name for name in names if f"{name}/".startswith(f"{group}/")}
        if not found:
            raise InputError(
                f"The vinyals split needs {group}, which this copy of Omniglot lacks. Fetch it "
                "again, or choose the split 'lake' or 'random'."
            )
        members |= found
    return members


def _shuffled(names: Iterable[str], seed: int) -> list[str]:
    """Sorting by a hash gives the same order on every machine and with every library version."""
    return sorted(names, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())
