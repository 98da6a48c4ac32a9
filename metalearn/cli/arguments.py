"""The arguments of every command. They are parsed before torch is imported."""

from argparse import Action, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from os.path import expanduser
from typing import Any

#: How a table is read. ``train`` takes these as keys of ``data``, and the other commands as flags.
TABLE_OPTIONS = {
    "decimal": "a table's decimal mark, . or , if the file leaves that unclear",
    "encoding": "a table's text encoding, if it is not UTF-8 or UTF-16",
    "sheet": "a workbook's sheet, if several have the columns",
    "text_column": "the column of texts; by default text",
    "label_column": "the column of the texts' labels; by default label",
    "label_separator": "what joins an example's several labels in a cell, such as ';'",
}
_MORE_HELP = "Add --help to a command for more, and --traceback to see where an error came from."
_FILE: dict[str, Any] = {"metavar": "FILE", "type": expanduser}


def parsed(words: Sequence[str]) -> Namespace:
    """The command's options. ``function`` is the import path of what carries it out."""
    top = ArgumentParser(prog="metalearn", epilog=_MORE_HELP)
    top.add_argument("--version", action="store_true", help="print the version")
    commands = top.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, module: str, summary: str, **more: Any) -> Callable[..., Action]:
        parser = commands.add_parser(name, help=summary, description=summary, **more)
        parser.set_defaults(parser=parser, function=f"metalearn.cli.{module}:{name}_command")
        return parser.add_argument

    _add_commands(command)
    if not words or words[0] not in commands.choices:
        top.parse_args(words or ["--help"])  # prints the help or an error, and exits
    _add_shared_options(words[0], (chosen := commands.choices[words[0]]).add_argument)
    return chosen.parse_intermixed_args(words[1:])


def _add_commands(command: Callable[..., Callable[..., Action]]) -> None:
    add = command("train", "train", "meta-train, then test", add_help=False)
    add("--help", "-h", action="store_true", help="list the groups, keys and flags")
    add("--multirun", "-m", action="store_true", help="run a job for each swept value")
    add("--cfg", "-c", choices=("job", "hydra", "all"), help="only print the configuration")
    add("--resolve", action="store_true", help="with --cfg or --help, resolve interpolations")

    epilog = "A fault gives the exit status 1. execution=batched saves the time of compiling."
    command("check", "jobs", "verify a meta-gradient", epilog=epilog)

    add = command("evaluate", "evaluate", "test a run again, and print the results as JSON")
    add("run", metavar="RUN", help="the run's folder, which is left as it is")
    add("overrides", metavar="KEY=VALUE", nargs="*", help="such as data.shots=5, or data=NAME")
    add("--per-task", **_FILE, help="also write each task's scores as CSV")
    add("--save-tasks", **_FILE, help="also save the test tasks")
    add("--tasks", **_FILE, help="test on all the tasks of such a file")

    add = command("compare", "compare", "print one table of runs, with seeds pooled")
    add("runs", metavar="RUN", nargs="+", help="a run's folder, or one above runs")

    add = command("adapt", "deploying", "make a predictor from a few examples, or correct one")
    meaning = "a run's folder; a pretrained model's name or folder; or a predictor to correct"
    add("start", metavar="RUN|BACKBONE|PREDICTOR", type=expanduser, help=meaning)
    add("support", metavar="SUPPORT", type=expanduser, help="a folder of class folders, or a table")
    add("--out", **_FILE, required=True, help="the predictor to write")
    add("--remove", action="store_const", const=True, help="take the examples out of the predictor")
    add("--steps", type=int, help="inner steps; by default as in the run's test")
    meaning = "cross-validate a run on the support set; the default for images, texts and sounds"
    add("--calibrate", action=BooleanOptionalAction, help=meaning)
    add("--length", type=int, help="with a backbone, the most tokens in a text; by default its own")

    predictor = {"metavar": "PREDICTOR", "type": expanduser, "help": "a file that adapt wrote"}
    add = command("predict", "deploying", "write a CSV row for each input, in order")
    add("start", **predictor)
    add("inputs", metavar="INPUT", nargs="+", help="images, sounds or their folders; or tables")
    add("--keep", action="append", default=[], metavar="COLUMN", help="copy a column; repeatable")
    add("--novelty", action="store_true", help="add the columns novelty and unknown")

    add = command("forecast", "deploying", "write a CSV row for each series and each step ahead")
    add("start", metavar="RUN|PREDICTOR", type=expanduser, help="of experiment=forecast")
    meaning = "a table of the series; for a predictor, only any rows that came since"
    add("history", metavar="HISTORY", nargs="?", help=meaning)
    add("--future", **_FILE, help="a table of the features that are known ahead")

    add = command("score", "deploying", "print how well a predictor does, as JSON")
    add("start", **predictor)
    add("labelled", metavar="LABELLED", help="a folder of class folders, or a table")
    add("--picture", **_FILE, help="draw the confusion matrix, as a PNG")
    add("--novelty", action="store_true", help="also measure how well other classes are found")

    add = command("export", "deploying", "write a model that runs without metalearn")
    add("start", **predictor)
    add("--out", **_FILE, required=True, help="FILE.pt2 or FILE.onnx")


def _add_shared_options(command: str, add: Callable[..., Action]) -> None:
    if command in ("train", "check"):
        add("overrides", metavar="KEY=VALUE", nargs="*", help="set a key, or choose from a group")
        add("--config-dir", "-cd", help="a folder with your own recipes")
    elif command != "compare":
        add("--trust-code", action="store_true", help="import the code that a stored file names")
    if command in ("predict", "export"):
        add("--task", metavar="NAME", help="take only one of the predictor's tasks")
    if command in ("predict", "forecast"):
        add("--out", **_FILE, default="-", help="by default, standard output")
        add("--interval", type=float, metavar="LEVEL", help="such as 0.9; adds lower and upper")
    if command in ("predict", "score"):
        meaning = "the share of known classes' inputs that --novelty marks; by default 0.05"
        add("--false-alarm-rate", type=float, metavar="SHARE", help=meaning)
    if command in ("adapt", "predict", "forecast", "score"):
        add("--device", default="cpu", help="cpu (the default), cuda or auto")
        for name, meaning in TABLE_OPTIONS.items():
            add(f"--{name.replace('_', '-')}", help=meaning)
