"""Listing the files in a user's folders."""

import os
from collections.abc import Iterator
from pathlib import Path

_SYSTEM_FILES = (".", "__macosx", "thumbs.db", "desktop.ini", "@eadir")


def entries_of(folder: Path) -> list[Path]:
    """A folder's files and folders by name, without those that operating systems leave behind."""
    names = sorted(entry.name for entry in folder.iterdir())
    return [folder / name for name in names if not name.lower().startswith(_SYSTEM_FILES)]


def files_in(folder: Path, above: tuple[str, ...] = ()) -> Iterator[Path]:
    """The files at any depth, in order. A link back to an enclosing folder is not followed."""
    if (real := os.path.realpath(folder)) in above:
        return
    for entry in entries_of(folder):
        if entry.is_dir():
            yield from files_in(entry, (*above, real))
        else:
            yield entry
