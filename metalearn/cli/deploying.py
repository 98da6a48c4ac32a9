"""``metalearn adapt``, ``predict`` and ``export``."""

import argparse
import logging
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from metalearn.core.files import read_tensors
from metalearn.deploy.exporting import is_export
from metalearn.deploy.predictor import Predictions, Predictor
from metalearn.storage.outputs import OutputKind, checked_output, csv_output, write_csv

log = logging.getLogger(__name__)

_TABLE_OPTIONS = {
    "decimal": "a table's decimal mark, . or ,",
    "encoding": "a table's text encoding",
    "sheet": "a workbook's sheet",
}
_PREDICTOR = OutputKind(
    "a predictor", (".pt", ".pth"), lambda path: read_tensors(path, "")["kind"] == "predictor"
)
_EXPORT = OutputKind("an exported model", (".pt2", ".onnx"), is_export)


def adapt_command(arguments: list[str]) -> int:
    parser = _parser("adapt", "Adapt a run's best checkpoint to a support set.", reads_tables=True)
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    parser.add_argument("support", metavar="SUPPORT", help="a folder of class folders, or a table")
    parser.add_argument("--out", metavar="PREDICTOR", required=True, help="the file to write")
    parser.add_argument("--steps", type=int, help="inner steps; by default as in the run's test")
    options = _parse(parser, arguments)
    out = checked_output(options.out, _PREDICTOR, reads=[options.support])
    predictor = Predictor.from_run(
        Path(options.run),
        options.support,
        steps=options.steps,
        trust_code=options.trust_code,
        **_table_options(options),
    )
    predictor.save(out)
    log.info("Wrote %s", options.out)
    return 0


def predict_command(arguments: list[str]) -> int:
    parser = _parser("predict", "Write a CSV row for each input, in order.", reads_tables=True)
    parser.add_argument("predictor", metavar="PREDICTOR", help="a file from the adapt command")
    parser.add_argument(
        "inputs", metavar="INPUT", nargs="+", help="images or their folders; or tables"
    )
    parser.add_argument("--out", metavar="FILE", help="by default, standard output")
    options = _parse(parser, arguments)
    predictor = Predictor.load(options.predictor, trust_code=options.trust_code)
    found = list(predictor.input_format.find_inputs(options.inputs))
    out = None
    if options.out not in (None, "-"):
        files = [path for _, columns in found for path in columns.get("path", ())]
        kind = _predictions({name for _, columns in found for name in columns})
        out = checked_output(options.out, kind, reads=[options.predictor, *options.inputs, *files])
    rows = []
    for inputs, columns in found:
        answers = _rows(predictor, predictor.predict(inputs, **_table_options(options)))
        for place, answer in enumerate(answers):
            rows.append({name: column[place] for name, column in columns.items()} | answer)
    write_csv(out, [list(rows[0]), *(row.values() for row in rows)])
    return 0


def export_command(arguments: list[str]) -> int:
    parser = _parser("export", "Write a model that runs without metalearn.", reads_tables=False)
    parser.add_argument("predictor", metavar="PREDICTOR", help="a file from the adapt command")
    parser.add_argument("--out", metavar="FILE", required=True, help="FILE.pt2 or FILE.onnx")
    options = _parse(parser, arguments)
    out = checked_output(options.out, _EXPORT, reads=[options.predictor])
    Predictor.load(options.predictor, trust_code=options.trust_code).export(out)
    log.info("Wrote %s", options.out)
    return 0


def _parser(command: str, description: str, *, reads_tables: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"metalearn {command}", description=description)
    parser.add_argument(
        "--trust-code", action="store_true", help="import the classes that the file names"
    )
    for name, meaning in _TABLE_OPTIONS.items() if reads_tables else ():
        parser.add_argument(f"--{name}", help=f"{meaning}, if the file leaves it unclear")
    return parser


def _parse(parser: argparse.ArgumentParser, arguments: list[str]) -> argparse.Namespace:
    """Parse the arguments, and let imports find the current folder if they allow it."""
    options = parser.parse_intermixed_args(arguments)
    if options.trust_code:
        sys.path.append(str(Path.cwd()))
    return options


def _table_options(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _TABLE_OPTIONS if (value := getattr(options, name))}


def _predictions(identifiers: Collection[str]) -> OutputKind:
    """Earlier predictions may have other classes, but no column that the user has added."""

    def is_own(header: list[str]) -> bool:
        others = (name for name in header if name not in identifiers)
        pattern = re.compile(r"(?s)path|prediction(_[0-9]+)?|probability_.*")
        return "prediction" in header and all(map(pattern.fullmatch, others))

    return csv_output("a CSV file of predictions", is_own)


def _rows(predictor: Predictor, answers: Predictions) -> Iterator[dict[str, Any]]:
    if answers.values is not None:
        for values in answers.values.flatten(1).tolist():
            yield {f"prediction{f'_{at + 1}' * (at > 0)}": value for at, value in enumerate(values)}
    elif answers.labels is not None and answers.probabilities is not None:
        names = [f"probability_{name}" for name in predictor.classes or ()]
        for label, shares in zip(answers.labels, answers.probabilities.tolist(), strict=True):
            yield {"prediction": label, **dict(zip(names, shares, strict=True))}
