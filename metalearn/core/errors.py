"""The errors that a user can fix, and the checks that raise them."""

import difflib
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeGuard

_LONGEST_QUOTE, _LONGEST_LINE = 100, 400


class MetalearnError(Exception):
    """A mistake whose message names the cause and the fix."""


class InputError(MetalearnError, ValueError):
    """An argument, a setting or a file is not valid.

    Args:
        message: The cause and the fix.
        argument: The name of the argument at fault, with which the message starts. By default it
            is the first word. A command then shows the full configuration key in its place.
    """

    def __init__(self, message: str, *, argument: str | None = None) -> None:
        super().__init__(message)
        self.argument = argument or str(message).partition(" ")[0]


class NewerFormat(InputError):
    """A stored file comes from a later release."""


class DamagedFile(InputError):
    """A stored file cannot be parsed, or does not match its checksum."""


class MissingKey(InputError, KeyError):
    """An ``Explained`` dict lacks a key."""

    __str__ = BaseException.__str__  # KeyError's own would put the message in quotes


class Explained(dict[str, Any]):
    """A dict whose error for a missing key is ``message``, with the key in its braces."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __missing__(self, key: str) -> NoReturn:
        raise MissingKey(self._message.format(key))


class GradientError(MetalearnError, RuntimeError):
    """A gradient would be wrong, missing or not finite."""


class ExecutionError(MetalearnError, RuntimeError):
    """An execution cannot run this algorithm."""


class NotFiniteError(GradientError):
    """An outer step met a loss, a gradient or a weight that is not finite."""


class RunError(MetalearnError, RuntimeError):
    """A run cannot continue because of a full disk, a lost rank or too little memory."""


class Stopped(KeyboardInterrupt):
    """A signal ended the run, after a checkpoint was written."""

    def __init__(self, folder: Path, step: int, number: int) -> None:
        super().__init__(f"Stopped after outer step {step}, which is saved in {folder}.")
        self.number = number


def quoted(value: object) -> str:
    """``repr``, without the middle of a long value, which would bury the rest of a message."""
    return _shortened(repr(value), _LONGEST_QUOTE)


def listing(names: Iterable[object], limit: int = 8, show: Callable[..., str] = quoted) -> str:
    """Quote the first few names and count the rest."""
    every = list(names)
    rest = f" and {len(every) - limit} more" if len(every) > limit else ""
    return ", ".join(map(show, every[:limit])) + rest


def first_line(error: BaseException) -> str:
    """Sum up another library's error for one of our messages."""
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return _shortened(line, _LONGEST_LINE)


def _shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most * 2 // 3]}...{text[-most // 4 :]}"


def suggestion(wrong: object, valid: Collection[str]) -> str:
    """A sentence that points from a wrong name to the nearest valid one, or lists them all."""
    nearest = difflib.get_close_matches(str(wrong), valid, n=1)
    if nearest:
        return f"Did you mean {quoted(nearest[0])}?"
    return f"Choose from {listing(sorted(valid), limit=20)}." if valid else "Leave it out."


def require_choice(name: str, value: object, valid: Collection[str]) -> None:
    if not isinstance(value, str) or value not in valid:
        raise InputError(f"{name} cannot be {quoted(value)}. {suggestion(value, valid)}")


def invalid(name: str, value: object, expected: str) -> InputError:
    return InputError(f"{name} must be {expected}, not {quoted(value)}.")


def require_type(name: str, value: object, kind: Any, expected: str) -> None:
    if not isinstance(value, kind):
        raise invalid(name, value, expected)


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def require_count(name: str, value: object, minimum: int = 1, *, optional: bool = False) -> None:
    is_count = isinstance(value, int) and not isinstance(value, bool) and value >= minimum
    if not (is_count or (optional and value is None)):
        raise invalid(name, value, f"a whole number of {minimum} or more")


def require_number(name: str, value: object, *, positive: bool = False) -> None:
    if not (_is_number(value) and 0 <= value < math.inf) or (positive and value == 0):
        raise invalid(name, value, f"a finite number {'above 0' if positive else 'of 0 or more'}")


def require_flag(name: str, value: object) -> None:
    require_type(name, value, bool, "true or false")


def require_share(name: str, value: object) -> None:
    if not (_is_number(value) and 0 <= value <= 1):
        raise invalid(name, value, "a number from 0 to 1")


_KINDS: dict[str, Callable[[str, object], None]] = {
    "flag": require_flag,
    "share": require_share,
    "count": partial(require_count, minimum=0),
    "positive count": require_count,
    "number": require_number,
    "positive number": partial(require_number, positive=True),
}


def require_each(kind: str, /, **values: object) -> None:
    require_choice("kind", kind, _KINDS)
    for name, value in values.items():
        _KINDS[kind](name, value)


def require_format(content: object, newest: int, what: object) -> int:
    """Return the format number of stored state. Refuse one that is missing, or too new to read."""
    version = content.get("format") if isinstance(content, Mapping) else None
    if not isinstance(version, int):
        raise InputError(f"{what} has no format number, so metalearn did not write it.")
    if version > newest:
        raise NewerFormat(
            f"{what} has format {version}, and this metalearn reads up to {newest}. Upgrade it."
        )
    return version
