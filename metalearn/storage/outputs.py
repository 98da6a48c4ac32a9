"""What a command may write.

A command writes a new file, an empty file or a stream, or replaces its own earlier output. It
calls ``require_writable`` before its work, and writes with ``write_csv`` or ``atomic_write``.
"""

import csv
import io
import os
import re
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from PIL import Image

from metalearn.core.errors import InputError, first_line, quoted
from metalearn.core.files import atomic_write, is_stream

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: Other programs take these endings to say what a file holds.
_TELLING_SUFFIXES = re.compile(
    r"\.(csv|tsv|xls[xm]?|ods|parquet|pq|jsonl?|ya?ml|html|pdf|py|png|jpe?g|zip|gz|pt[h2]?|onnx)"
)
_CSV_TEXT: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}


@dataclass(frozen=True)
class OutputKind:
    """What a command writes.

    Args:
        name: A phrase for messages, such as ``"a predictor"``.
        suffixes: The usual endings of such a file.
        is_own: Whether an existing file is such an output. An exception counts as no.
    """

    name: str
    suffixes: tuple[str, ...]
    is_own: Callable[[Path], bool]


def _is_own_picture(path: Path) -> bool:
    with Image.open(path) as image:
        return image.info.items() >= _PICTURE_MARK.items()


_PICTURE_MARK = {"Software": "metalearn"}
PICTURE = OutputKind("a picture", (".png",), _is_own_picture)


def write_picture(out: str, figure: "Figure") -> None:
    with atomic_write(Path(out)) as scratch:
        figure.savefig(scratch, format="png", metadata=_PICTURE_MARK)


def csv_output(name: str, is_own_header: Callable[[list[str]], bool]) -> OutputKind:
    """The kind of a CSV output, whose earlier versions are known by their header."""

    def is_own(path: Path) -> bool:
        with path.open(**_CSV_TEXT) as file:
            return is_own_header(next(csv.reader(file)))

    return OutputKind(name, (".csv",), is_own)


def require_writable(flag: str, out: str | None, kind: OutputKind, *reads: str | None) -> None:
    """Refuse a path at which something of the user's would be lost.

    Args:
        flag: The option that named the path.
        out: The path as the user typed it, if they did.
        reads: The files that the command reads.
    """
    try:
        fault = None if out is None else _fault(out, kind, filter(None, reads))
    except OSError as error:
        fault = f"cannot be written ({first_line(error)}). Name another file"
    if fault:
        raise InputError(f"{flag} {quoted(out)} {fault}.")


def write_csv(out: str, rows: Iterable[Iterable[object]]) -> None:
    """Write a header and its rows as UTF-8, to standard output if ``out`` is ``"-"``.

    A float has eight digits, ``None`` is an empty cell, and no text can run as a formula.
    """
    # csv quotes a carriage return only if its terminator has one, so the default one is replaced.
    as_line = csv.writer(SimpleNamespace(write=lambda line: line[:-2] + "\n")).writerow
    lines = (as_line(map(_as_cell, row)) for row in rows)
    if out != "-":
        with atomic_write(Path(out)) as scratch, scratch.open("w", **_CSV_TEXT) as file:
            file.writelines(lines)
    elif sys.stdout is None:
        raise InputError("Standard output is closed. Name a file to write to.")
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(**_CSV_TEXT)
        sys.stdout.writelines(lines)
        sys.stdout.flush()


def _fault(out: str, kind: OutputKind, reads: Iterable[str]) -> str | None:
    """Why the path may not be written, with the fix."""
    if re.split(r"[/\\]", out)[-1].strip() in ("", ".", "..", "-"):
        return "is not a file's name. Name a file"
    path, found = Path(out), None
    with suppress(FileNotFoundError):
        found = path.stat()
    if found and not stat.S_ISCHR(found.st_mode):
        sources = (Path(source).expanduser() for source in reads)
        if any(source.exists() and source.samefile(path) for source in sources):
            return "would overwrite a file that this command reads. Name another"
    if is_stream(path):
        return None
    if found and not stat.S_ISREG(found.st_mode):
        return f"is a {'folder' if path.is_dir() else 'device or a socket'}. Name a file"
    if (suffix := path.suffix.lower()) not in kind.suffixes and _TELLING_SUFFIXES.fullmatch(suffix):
        return f"ends in {suffix}, but would be {kind.name}. End it in {' or '.join(kind.suffixes)}"
    folders = Path(os.path.realpath(path)).parents
    for folder in folders:
        if folder.name == "checkpoints" and folder.with_name("config.yaml").exists():
            return "is among a run's checkpoints. Name a file elsewhere"
    if not os.access(folder := next(filter(Path.exists, folders)), os.W_OK):
        return f"is in {folder}, which you may not write to. Name a file elsewhere"
    # The mode is checked too, because root has access to every file.
    if found and not (os.access(path, os.W_OK) and found.st_mode & 0o222):
        return "is read-only. Name another file, or make this one writable"
    with suppress(Exception):  # another program's file may raise any kind
        if not (found and found.st_size) or kind.is_own(path):
            return None
    return (
        f"exists and is not {kind.name} as metalearn writes one, so it is left alone. Name "
        "another file, or delete this one first"
    )


def _as_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.8g}"
    if not isinstance(value, str) or re.fullmatch(r"[-+]?[0-9.]*", value):
        return value
    # A spreadsheet would run such a text as a formula, unless an apostrophe precedes it.
    return f"'{value}" if re.match(r"\s*[-=+@]|[\t\r]", value) else value
