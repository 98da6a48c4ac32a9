"""``metalearn adapt``, ``predict`` and ``export``."""

import argparse
import csv
import io
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from metalearn.core.errors import InputError
from metalearn.core.files import atomic_write
from metalearn.deploy.predictor import Predictions, Predictor

log = logging.getLogger(__name__)

_TABLE_OPTIONS = {
    "decimal": "a table's decimal mark, . or ,",
    "encoding": "a table's text encoding",
    "sheet": "a workbook's sheet",
}


def adapt_command(arguments: list[str]) -> int:
    parser = _parser("adapt", "Adapt a run's best checkpoint to a support set.", reads_tables=True)
    parser.add_argument("run", metavar="RUN", help="the run's folder")
    parser.add_argument("support", metavar="SUPPORT", help="a folder of class folders, or a table")
    parser.add_argument("--out", metavar="PREDICTOR", required=True, help="the file to write")
    parser.add_argument("--steps", type=int, help="inner steps; by default as in the run's test")
    options = parser.parse_intermixed_args(arguments)
    run = Path(options.run)
    _require_spared(
        options.out,
        [options.support, *run.glob("checkpoints/*"), *run.glob("*.json"), run / "config.yaml"],
    )
    predictor = Predictor.from_run(
        run,
        options.support,
        steps=options.steps,
        trust_code=options.trust_code,
        **_for_tables(options),
    )
    predictor.save(options.out)
    log.info("Wrote %s", options.out)
    return 0


def predict_command(arguments: list[str]) -> int:
    parser = _parser("predict", "Write a CSV row for each input, in order.", reads_tables=True)
    parser.add_argument("predictor", metavar="PREDICTOR", help="a file from the adapt command")
    parser.add_argument(
        "inputs", metavar="INPUT", nargs="+", help="images or their folders; or tables"
    )
    parser.add_argument("--out", metavar="FILE", help="by default, standard output")
    options = parser.parse_intermixed_args(arguments)
    _require_spared(options.out, [options.predictor, *options.inputs])
    predictor = Predictor.load(options.predictor, trust_code=options.trust_code)
    rows = []
    for inputs, columns in predictor.input_format.find_inputs(options.inputs):
        answers = _rows(predictor, predictor.predict(inputs, **_for_tables(options)))
        for place, answer in enumerate(answers):
            rows.append({name: column[place] for name, column in columns.items()} | answer)
    text = io.StringIO()
    cells = [list(rows[0]), *(row.values() for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(_as_cell, line) for line in cells)
    if options.out is None:
        sys.stdout.write(text.getvalue())
    else:
        with atomic_write(Path(options.out)) as scratch:
            scratch.write_text(text.getvalue(), "utf-8", "surrogateescape", newline="")
    return 0


def export_command(arguments: list[str]) -> int:
    parser = _parser("export", "Write a model that runs without metalearn.", reads_tables=False)
    parser.add_argument("predictor", metavar="PREDICTOR", help="a file from the adapt command")
    parser.add_argument("--out", metavar="FILE", required=True, help="FILE.pt2 or FILE.onnx")
    options = parser.parse_intermixed_args(arguments)
    _require_spared(options.out, [options.predictor])
    Predictor.load(options.predictor, trust_code=options.trust_code).export(options.out)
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


def _for_tables(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _TABLE_OPTIONS if (value := getattr(options, name))}


def _require_spared(out: str | None, inputs: list[Any]) -> None:
    if out is not None and Path(out).is_dir():
        raise InputError(f"--out {out} is a folder. Name a file.")
    if out is not None and Path(out).resolve() in (Path(path).resolve() for path in inputs):
        raise InputError(
            f"--out {out} would overwrite a file that this command reads. Name another."
        )


def _rows(predictor: Predictor, answers: Predictions) -> Iterator[dict[str, Any]]:
    if answers.values is not None:
        for values in answers.values.flatten(1).tolist():
            yield {f"prediction{f'_{at + 1}' * (at > 0)}": value for at, value in enumerate(values)}
    elif answers.labels is not None and answers.probabilities is not None:
        names = [f"probability_{name}" for name in predictor.classes or ()]
        for label, shares in zip(answers.labels, answers.probabilities.tolist(), strict=True):
            yield {"prediction": label, **dict(zip(names, shares, strict=True))}


def _as_cell(value: str | float) -> str:
    if isinstance(value, float):
        return f"{value:.8g}"
    # A spreadsheet would run such a text, and takes an apostrophe to mean that it must not.
    is_formula = re.match(r"\s*[-=+@]|[\t\r]", value) and not re.fullmatch(r"[-+]?[0-9.]*", value)
    return f"'{value}" if is_formula else value
