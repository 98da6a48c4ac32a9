"""Choosing the command, and turning errors into a few lines."""

import io
import os
import re
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from pkgutil import resolve_name

from metalearn.cli.arguments import TABLE_OPTIONS, parsed
from metalearn.cli.process import (
    import_path,
    messages_to_stderr,
    tune_process,
)
from metalearn.core.errors import MetalearnError, Stopped
from metalearn.core.wording import users_line

_MAY_BE_FLAGS = ("trust_code", *(f"data.{option}" for option in TABLE_OPTIONS))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status.

    Without ``arguments`` it reads ``sys.argv``, and tunes the process, which is then its own.
    """
    if arguments is None:
        tune_process()
    given = list(sys.argv[1:] if arguments is None else arguments)
    wants_traceback = "--traceback" in given or os.environ.get("HYDRA_FULL_ERROR") == "1"
    given = [argument for argument in given if argument != "--traceback"]
    if given == ["--version"]:
        print("metalearn", version("metalearn"))
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack a user's letters
    try:
        status = _run_command(given)
        print(end="", flush=True)  # so that a failed write is reported here and not at exit
        return status
    except Stopped as stop:
        return 128 + stop.number
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if wants_traceback:
            raise
        _discard_unwritable_output()
        if isinstance(error, BrokenPipeError):
            print("Stopped, because a pipe was closed before all was written.", file=sys.stderr)
            return 141  # as a shell reports SIGPIPE
        print(f"Error: {_explanation(error)}", file=sys.stderr)
        return 1


def _run_command(words: list[str]) -> int:
    options = parsed(words)
    flags = [key for key in _MAY_BE_FLAGS if key.removeprefix("data.") in options]
    is_resumed = any(re.fullmatch(r"\+*resume=true", word, re.IGNORECASE) for word in words)
    may_search = vars(options).get("trust_code", words[0] != "compare" and not is_resumed)
    with messages_to_stderr(flags), import_path(may_search=may_search):
        return resolve_name(options.function)(options) or 0  # only now is torch imported


def _discard_unwritable_output() -> None:
    """Drop output that cannot be written, or Python would fail on it again at exit."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _explanation(error: Exception) -> str:
    if isinstance(error, MetalearnError):
        return str(error)
    line = users_line(traceback.extract_tb(error.__traceback__))
    where = f"In {line}. " if line else ""
    message = "\n".join(text[:400] for text in str(error).strip().splitlines()[:4])
    return f"{type(error).__name__}: {message}\n{where}Add --traceback to see more."
