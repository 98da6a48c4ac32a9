"""Choosing the command, and turning errors into a few lines."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from metalearn.cli.check import check_command
from metalearn.cli.compare import compare_command
from metalearn.cli.deploying import adapt_command, export_command, predict_command
from metalearn.cli.evaluate import evaluate_command
from metalearn.cli.launching import command_that_goes_on
from metalearn.cli.logging_setup import messages_to_stderr
from metalearn.cli.train import train_command
from metalearn.core.errors import MetalearnError, require_choice
from metalearn.training.signals import Stopped

_COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "train": train_command,
    "evaluate": evaluate_command,
    "check": check_command,
    "compare": compare_command,
    "adapt": adapt_command,
    "predict": predict_command,
    "export": export_command,
}
_USAGE = """\
usage: metalearn train [KEY=VALUE ...]                    meta-train, then test
       metalearn evaluate RUN [KEY=VALUE ...]             test a finished run again
       metalearn check [KEY=VALUE ...]                    verify a configuration's meta-gradient
       metalearn compare RUN...                           one table of runs, with seeds pooled
       metalearn adapt RUN SUPPORT --out PREDICTOR        adapt a run to a few examples
       metalearn predict PREDICTOR INPUT... [--out FILE]  answer for images or a table, as CSV
       metalearn export PREDICTOR --out FILE              write a .pt2 or an .onnx model

Add --help to a command for more, and --traceback to see where an error came from."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    wants_traceback = "--traceback" in given or os.environ.get("HYDRA_FULL_ERROR") == "1"
    given = [argument for argument in given if argument != "--traceback"]
    if not given or given[0] in ("-h", "--help"):
        print(_USAGE, file=sys.stdout if given else sys.stderr)
        return 0 if given else 2
    # So that _target_ finds the user's own modules, as it does beside a script.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        require_choice("The command", given[0], _COMMANDS)
        with messages_to_stderr():
            return _COMMANDS[given[0]](given[1:])
    except Stopped as stop:
        if os.environ.get("RANK", "0") == "0":
            print(f"{stop} Go on with:\n  {command_that_goes_on(stop.folder)}", file=sys.stderr)
        return 128 + stop.number
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if wants_traceback:
            raise
        print(f"Error: {_explanation(error)}", file=sys.stderr)
        return 1


def _explanation(error: Exception) -> str:
    if isinstance(error, MetalearnError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    not_theirs = (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
        str(Path(__file__).parents[1]),
        "<",
    )
    theirs = [frame for frame in frames if not frame.filename.startswith(not_theirs)]
    where = f"In {theirs[-1].filename}, line {theirs[-1].lineno}. " if theirs else ""
    message = "\n".join(str(error).strip().splitlines()[:4])
    return f"{type(error).__name__}: {message}\n{where}Add --traceback to see more."
