"""Choosing the command, and turning errors into a few lines."""

import io
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from metalearn.cli.check import check_command
from metalearn.cli.compare import compare_command
from metalearn.cli.deploying import adapt_command, export_command, predict_command, score_command
from metalearn.cli.evaluate import evaluate_command
from metalearn.cli.launching import resume_command
from metalearn.cli.logging_setup import messages_to_stderr
from metalearn.cli.train import train_command
from metalearn.core.errors import MetalearnError, require_choice
from metalearn.core.locations import users_line
from metalearn.training.signals import Stopped

_COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "train": train_command,
    "evaluate": evaluate_command,
    "check": check_command,
    "compare": compare_command,
    "adapt": adapt_command,
    "predict": predict_command,
    "score": score_command,
    "export": export_command,
}
#: These commands import from the current folder only with --trust-code.
_NEED_TRUST = ("adapt", "predict", "score", "export")
_USAGE = """\
usage: metalearn train [KEY=VALUE ...]                    meta-train, then test
       metalearn evaluate RUN [KEY=VALUE ...]             test a finished run again
       metalearn check [KEY=VALUE ...]                    verify a configuration's meta-gradient
       metalearn compare RUN...                           one table of runs, with seeds pooled
       metalearn adapt RUN SUPPORT --out PREDICTOR        adapt a run to a few examples
       metalearn adapt BACKBONE SUPPORT --out PREDICTOR   the same from a pretrained model
       metalearn adapt PREDICTOR SUPPORT --out PREDICTOR  add classes or examples
       metalearn predict PREDICTOR INPUT... [--out FILE]  answer for images or a table, as CSV
       metalearn score PREDICTOR LABELLED                 accuracy, calibration and confusions
       metalearn export PREDICTOR --out FILE              write a .pt2 or an .onnx model
       metalearn --version

Add --help to a command for more, and --traceback to see where an error came from."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    wants_traceback = "--traceback" in given or os.environ.get("HYDRA_FULL_ERROR") == "1"
    given = [argument for argument in given if argument != "--traceback"]
    if not given or given[0] in ("-h", "--help"):
        print(_USAGE, file=sys.stdout if given else sys.stderr)
        return 0 if given else 2
    if given == ["--version"]:
        print("metalearn", version("metalearn"))
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # its encoding may lack a user's letters
    try:
        require_choice("The command", given[0], _COMMANDS)
        with messages_to_stderr(), _import_path_for(given[0]):
            status = _COMMANDS[given[0]](given[1:])
        print(end="", flush=True)  # so that a failed write is reported here and not at exit
        return status
    except BrokenPipeError:
        if wants_traceback:
            raise
        _discard_unwritable_output()
        print("Stopped, because a pipe was closed before all was written.", file=sys.stderr)
        return 141  # as a shell reports SIGPIPE
    except Stopped as stop:
        if os.environ.get("RANK", "0") == "0":
            print(f"{stop} Resume with:\n  {resume_command(stop.folder)}", file=sys.stderr)
        return 128 + stop.number
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if wants_traceback:
            raise
        _discard_unwritable_output()
        print(f"Error: {_explanation(error)}", file=sys.stderr)
        return 1


@contextmanager
def _import_path_for(command: str) -> Iterator[None]:
    """Let ``_target_`` find the user's modules, or keep a command that needs trust from them.

    Libraries try optional imports, so any file in a searched folder might run.
    """
    here = os.path.realpath(Path.cwd())
    if command not in _NEED_TRUST:
        if here not in sys.path:
            sys.path.append(here)
        yield
        return
    before = list(sys.path)
    if Path(here) != Path(__file__).resolve().parents[2]:  # our dependencies may be beside us
        sys.path[:] = [entry for entry in before if os.path.realpath(entry) != here]
    try:
        yield
    finally:
        sys.path[:] = before


def _discard_unwritable_output() -> None:
    """Python would try to write it again at exit, and print that error too."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _explanation(error: Exception) -> str:
    if isinstance(error, MetalearnError):
        return str(error)
    line = users_line(traceback.extract_tb(error.__traceback__))
    where = f"In {line}. " if line else ""
    message = "\n".join(str(error).strip().splitlines()[:4])
    return f"{type(error).__name__}: {message}\n{where}Add --traceback to see more."
