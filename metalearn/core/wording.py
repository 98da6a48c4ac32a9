"""Wording a message for its reader: the name of a setting, and the line of code at fault."""

import importlib.util
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from traceback import FrameSummary
from typing import Any

#: For each running command, the settings that it takes as flags. It is not a context variable,
#: since the threads that read files also write messages.
_commands: list[Collection[str]] = []


@contextmanager
def for_a_command(flags: Collection[str] = ()) -> Iterator[None]:
    """Word messages for a command line, which takes the settings ``flags`` as ``--flags``."""
    _commands.append(flags)
    try:
        yield
    finally:
        _commands.pop()


def worded(*, python: str, command: str) -> str:
    return command if _commands else python


def setting(key: str, value: object = None) -> str:
    """A configuration key, or the argument that it stands for, with a value if one is given.

    >>> setting("model.norm", "support"), setting("algorithm.lr"), setting("data.features")
    ("norm='support'", "the algorithm's lr", '`features`')
    >>> with for_a_command(flags=["data.sheet"]):
    ...     setting("resume", True), setting("data.sheet")
    ('resume=true', '--sheet')
    """
    section, _, name = key.rpartition(".")
    if not _commands:
        if value is not None:
            return f"{name}={value!r}"
        return f"the {section}'s {name}" if section in ("algorithm", "optimizer") else f"`{name}`"
    if key in _commands[-1]:
        return f"--{name.replace('_', '-')}{'' if value in (None, True) else f' {value}'}"
    if value is None:
        return key
    return f"{key}={str(value).lower() if isinstance(value, bool) else value}"


_torch: Any = importlib.util.find_spec("torch")  # the command line starts without importing it
PACKAGE, TORCH = f"{Path(__file__).parents[1]}/", f"{Path(_torch.origin).parent}/"
_INSTALLED, _STANDARD = sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")


def users_line(frames: Iterable[FrameSummary]) -> str | None:
    """The innermost frame in the user's own files, or else in a library other than torch."""
    others = [f for f in frames if not f.filename.startswith((PACKAGE, TORCH, "<frozen", "<eval"))]
    own = [frame for frame in others if not frame.filename.startswith((_INSTALLED, _STANDARD))]
    found = own or [frame for frame in others if frame.filename.startswith(_INSTALLED)]
    return f"{found[-1].filename}, line {found[-1].lineno}" if found else None
