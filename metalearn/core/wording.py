"""Naming a setting in a message as its reader would write it: in Python, or on a command line."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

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
        return f"--{name.replace('_', '-')}{'' if value is None else f' {value}'}"
    if value is None:
        return key
    return f"{key}={str(value).lower() if isinstance(value, bool) else value}"
