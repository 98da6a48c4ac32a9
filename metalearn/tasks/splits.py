"""Holding out whole classes or tasks, and telling the user what was found and left out."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import chain
from statistics import median_low
from typing import TypeAlias

from metalearn.core.errors import InputError, listing, quoted, require_count, require_share

log = logging.getLogger(__name__)

SPLITS = ("train", "val", "test")
SPLIT_WORDS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
#: A name, or a name and its number of examples or rows.
_Entry: TypeAlias = str | tuple[str, int]


def held_out_splits(
    names: Collection[str],
    given: Mapping[str, str],
    share: float,
    seed: int,
    what: str,
    *,
    at_least: int,
    kin: Mapping[str, str] | None = None,
) -> dict[str, list[str]]:
    """Return the names in each split. A split that is not ``given`` is drawn from training.

    A drawn split gets ``share`` of the names. It gets up to ``at_least`` names if that is more, and
    leaves as many to train on. It depends on the seed and the names, but not on their order. Names
    with the same value in ``kin`` count as one, and stay together.
    """
    require_count("split_seed", seed, minimum=0)
    require_share("held_out", share)
    splits = {s: sorted(n for n in names if given.get(n, "train") == s) for s in SPLITS}
    missing, families = [split for split in ("test", "val") if not splits[split]], defaultdict(list)
    for name in splits["train"]:
        families[kin[name] if kin else name].append(name)
    pool = sorted(families.values(), key=lambda f: sha256(ascii((seed, f[0])).encode()).digest())
    size = max(round(share * len(pool)), min(at_least, len(pool) // (len(missing) + 1)), 1)
    if len(pool) <= size * len(missing):
        raise InputError(
            f"{len(pool)} different {what} ({listing(f[0] for f in pool)}) are too few to hold out "
            f"{size} for validation and for the test. Add {what}, or lower held_out."
        )
    for split in missing:
        splits[split], pool = sorted(chain(*pool[:size])), pool[size:]
    return splits | {"train": sorted(chain(*pool))}


def one_for_each(pairs: Iterable[tuple[str, str]], what: str, fix: str) -> dict[str, str]:
    """From each example's class or task and its split or group, find that of each class or task."""
    found = dict(unique := sorted(set(pairs)))
    if mixed := sorted({name for name, value in unique if found[name] != value}):
        fault = f"are in more than one {what}, but must be held out whole"
        raise InputError(f"{listing(mixed, 3)} {fault}. {fix}.")
    return found


@dataclass
class Findings:
    """What a source found in its data, and what it left out, by reason."""

    lines: list[str] = field(default_factory=list)
    left_out: dict[str, list[_Entry]] = field(default_factory=dict)

    def leave_out(self, why: str, *what: _Entry) -> None:
        if what:
            self.left_out.setdefault(why, []).extend(what)

    def omissions(self) -> list[str]:
        reasons = self.left_out.items()
        return [f"Left out, {why}: {listing(what, show=with_count)}." for why, what in reasons]

    def and_omissions(self) -> str:
        """The last omissions, to append to an error that they may have caused."""
        return "".join(f"\n{line}" for line in self.omissions()[-3:])

    def as_dict(self) -> dict[str, object]:
        plain = {why: [with_count(e, str) for e in what] for why, what in self.left_out.items()}
        return {"found": self.lines, "left_out": plain}

    def report(self) -> None:
        for line in self.lines:
            log.info("%s", line)
        for line in self.omissions():
            log.warning("%s", line)


def with_count(entry: _Entry, show: Callable[[str], str] = quoted) -> str:
    return show(entry) if isinstance(entry, str) else f"{show(entry[0])}: {entry[1]}"


def spread(sizes: Collection[int]) -> str:
    """Describe sizes as "8", or as "8 to 12 (median 9)"."""
    low, high = min(sizes), max(sizes)
    return f"{low}" if low == high else f"{low} to {high} (median {median_low(sizes)})"
