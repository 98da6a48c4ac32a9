"""Choosing the command, and turning errors into a few lines."""

import io
import os
import shlex
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name

from metalearn.cli.arguments import TABLE_OPTIONS
from metalearn.cli.logging_setup import messages_to_stderr
from metalearn.cli.process import keep_freed_memory
from metalearn.core.errors import MetalearnError, Stopped, require_choice
from metalearn.core.wording import users_line

#: The modules of each command's NAME_parser and NAME_command. The second imports torch, which
#: takes seconds, so it is imported only after the arguments are parsed.
_COMMANDS = {
    "train": ("hydra_app", "train"),
    **{name: ("arguments", name) for name in ("evaluate", "check", "compare")},
    **dict.fromkeys(("adapt", "predict", "score", "export"), ("arguments", "deploying")),
}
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
    """Run a command and return its exit status.

    Without ``arguments`` it reads ``sys.argv``, and tunes the process, which is then its own.
    """
    if arguments is None:
        keep_freed_memory()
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
        status = _run_command(given[0], given[1:])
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
            print(f"{stop} Resume with:\n  {_resume_command(stop.folder)}", file=sys.stderr)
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


def _run_command(name: str, arguments: list[str]) -> int:
    of_parser, of_command = _COMMANDS[name]
    parser = resolve_name(f"metalearn.cli.{of_parser}:{name}_parser")()
    options = parser.parse_intermixed_args(arguments)
    flags = [f"data.{option}" for option in TABLE_OPTIONS if option in options]
    with messages_to_stderr(flags), _import_path(vars(options).get("trust_code")):
        return resolve_name(f"metalearn.cli.{of_command}:{name}_command")(options)


@contextmanager
def _import_path(trust_code: bool | None) -> Iterator[None]:
    """Let ``_target_`` find the user's modules, unless the command has ``--trust-code`` turned off.

    Libraries try optional imports, so any file in a searched folder might run.
    """
    here, before = os.path.realpath(Path.cwd()), list(sys.path)
    if trust_code is not False:
        if here not in sys.path:
            sys.path.append(here)
    elif Path(here) != Path(__file__).resolve().parents[2]:  # our dependencies may be beside us
        sys.path[:] = [entry for entry in before if os.path.realpath(entry) != here]
    try:
        yield
    finally:
        if trust_code is not None:
            sys.path[:] = before


def _resume_command(folder: Path) -> str:
    is_script = Path(sys.argv[0]).name == "train.py"
    words = ["python", sys.argv[0]] if is_script else ["metalearn", "train"]
    if "TORCHELASTIC_RUN_ID" in os.environ:
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        words = ["torchrun", f"--nproc-per-node={per_node}", "-m", "metalearn", "train"]
        if (nodes := int(os.environ["WORLD_SIZE"]) // per_node) > 1:
            words[1:1] = f"--nnodes={nodes}", "--rdzv-backend=c10d", "--rdzv-endpoint=HOST:PORT"
    return shlex.join([*words, f"run_dir={folder}", "resume=true"])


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
