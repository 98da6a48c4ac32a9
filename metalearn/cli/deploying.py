"""``metalearn adapt``, ``predict``, ``forecast``, ``score`` and ``export``."""

import json
import logging
import re
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from metalearn.cli.arguments import TABLE_OPTIONS
from metalearn.core.errors import InputError
from metalearn.core.files import read_tensors
from metalearn.deploy.exporting import is_export
from metalearn.deploy.predictor import Predictions, Predictor
from metalearn.storage.outputs import (
    PICTURE,
    OutputKind,
    checked_output,
    csv_output,
    write_csv,
    write_picture,
)
from metalearn.tasks.layouts import FileFormat
from metalearn.tasks.tables.reading import parts_of, table_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

log = logging.getLogger(__name__)

_MOST_NAMED_CLASSES, _MOST_CLASSES_WITH_COUNTS = 200, 30
_PREDICTOR = OutputKind(
    "a predictor", (".pt", ".pth"), lambda path: read_tensors(path, "")["kind"] == "predictor"
)
_ANSWER = re.compile(r"(?s)path|novelty|unknown|(prediction|lower|upper)(_[0-9]+)?|probability_.*")
_EXPORT = OutputKind("an exported model", (".pt2", ".onnx"), is_export)


def adapt_command(options: Namespace) -> None:
    out = checked_output(options.out, _PREDICTOR, reads=[options.support])
    start, tables = Path(options.start).expanduser(), _table_options(options)
    if start.is_file():
        _options_for("a predictor", options, "remove")
        earlier = _loaded(options)
        if options.remove:
            predictor = earlier.without(_to_remove(earlier, options.support), **tables)
        else:
            predictor = earlier.with_examples(options.support, **tables)
    elif _is_backbone(options.start):
        own = _options_for("a backbone", options, "length") | {"device": options.device}
        name = start if start.is_dir() else options.start
        predictor = Predictor.from_backbone(name, options.support, **own, **tables)
    else:
        own = _options_for("a run", options, "steps", "calibrate")
        predictor = _from_run(options, options.support, **own)
    predictor.save(out)
    log.info("Wrote %s", options.out)


def predict_command(options: Namespace) -> None:
    predictor, tables = _loaded(options), _table_options(options)
    form = predictor.input_format
    asked = {"interval": options.interval, **_novelty_options(options), **tables}
    found = list(form.find_inputs(options.inputs))
    parts = ((part, ids) for inputs, ids in found for part in parts_of(form, inputs, **tables))
    if options.keep:
        parts = (_with_kept_columns(predictor, part, options) for part, _ in parts)
    first, files = next(parts), [path for _, columns in found for path in columns.get("path", ())]
    out = _csv_path(options, first[1].__contains__, *options.inputs, *files)

    def rows() -> Iterator[Iterable[object]]:
        for number, (inputs, columns) in enumerate(chain([first], parts)):
            answers = _columns(predictor, predictor.predict(inputs, **asked))
            if clash := answers.keys() & columns.keys():
                raise InputError(f"The output has its own column {min(clash)!r}. Rename yours.")
            if not number:
                yield [*columns, *answers]
            yield from zip(*columns.values(), *answers.values(), strict=True)

    write_csv(out, rows())


def forecast_command(options: Namespace) -> None:
    reads, tables = (options.history, options.future), _table_options(options)
    _csv_path(options, lambda name: True, *reads)  # before the work, whatever columns name the rows
    if Path(options.start).expanduser().is_file():
        predictor = _loaded(options)
        if options.history is not None:
            predictor = predictor.with_examples(options.history, **tables)
    elif options.history is None:
        raise InputError("A run has no series of its own. Name a table of them after it.")
    else:
        predictor = _from_run(options, options.history)
    found = predictor.forecast(interval=options.interval, future=options.future, **tables)
    out = _csv_path(options, found.columns[:2].__contains__, *reads)
    write_csv(out, [found.columns, *found.itertuples(index=False)])


def score_command(options: Namespace) -> None:
    predictor = _loaded(options)
    picture = None
    if options.picture is not None:
        if not predictor.target.has_probabilities:
            raise InputError("--picture is for classes, but this predictor gives values.")
        reads = [options.start, options.labelled]
        picture = checked_output(options.picture, PICTURE, reads=reads, flag="--picture")
    asked = _novelty_options(options) | _table_options(options)
    scores = predictor.score(options.labelled, **asked)
    entries = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in scores.items())
    print("{", ",\n".join(entries), "}", sep="\n")
    if picture is not None:
        if scores.get("confusion") is None:
            fault = "These scores have no confusion matrix, for several labels or too many classes"
            raise InputError(f"{fault}. Leave --picture out.")
        write_picture(picture, _confusion_picture(scores))
        log.info("Wrote %s", options.picture)


def export_command(options: Namespace) -> None:
    out, predictor = checked_output(options.out, _EXPORT, reads=[options.start]), _loaded(options)
    # The exporters warn about their own code, which the user cannot act on.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        predictor.export(out)
    log.info("Wrote %s", options.out)


def _table_options(options: Namespace) -> dict[str, Any]:
    return {name: value for name in TABLE_OPTIONS if (value := getattr(options, name))}


def _loaded(options: Namespace) -> Predictor:
    predictor = Predictor.load(Path(options.start).expanduser(), trust_code=options.trust_code)
    if (task := vars(options).get("task")) is not None:
        predictor = predictor.for_task(task)
    return predictor.to(options.device) if "device" in options else predictor


def _from_run(options: Namespace, support: str, **own: Any) -> Predictor:
    own |= {"trust_code": options.trust_code, "device": options.device}
    return Predictor.from_run(options.start, support, **own, **_table_options(options))


def _to_remove(predictor: Predictor, path: str) -> object:
    if isinstance(form := predictor.input_format, FileFormat):  # it also takes a table of paths
        return path
    return next(form.find_inputs([str(Path(path).expanduser())]))[0]


def _with_kept_columns(
    predictor: Predictor, source: object, options: Namespace
) -> tuple[object, dict[str, list[str]]]:
    cells = table_of(predictor.input_format, source, **_table_options(options))
    return cells, {cells.title(name): cells.texts(name) for name in options.keep}


def _is_backbone(name: str) -> bool:
    """Whether the name is a model's folder, or a hub's OWNER/MODEL and not a mistyped path."""
    if (path := Path(name).expanduser()).is_dir():
        return (path / "config.json").exists() and not (path / "checkpoints").exists()
    if re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(
            f"There is no run, predictor or model at {name}. Name one, or a backbone with its "
            "owner, such as timm/resnet18.a1_in1k."
        )
    is_hub_name = bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not path.parent.exists()
    return is_hub_name or name.startswith(("timm/", "torchvision/"))


def _options_for(start: str, options: Namespace, *allowed: str) -> dict[str, Any]:
    names = "steps", "calibrate", "length", "remove"
    given = {name: value for name in names if (value := vars(options)[name]) is not None}
    if others := sorted(given.keys() - allowed):
        raise InputError(f"--{others[0]} does not apply to {start}. Leave it out.")
    return given


def _novelty_options(options: Namespace) -> dict[str, Any]:
    if options.false_alarm_rate is None:
        return {"novelty": options.novelty}
    if not options.novelty:
        raise InputError("--false-alarm-rate sets the threshold of --novelty. Add that.")
    return {"novelty": True, "false_alarm_rate": options.false_alarm_rate}


def _csv_path(
    options: Namespace, names_rows: Callable[[str], bool], *reads: str | None
) -> Path | None:
    """Earlier predictions may be replaced, even of other classes, unless the user added columns."""

    def is_own(header: list[str]) -> bool:
        return "prediction" in header and all(names_rows(n) or _ANSWER.fullmatch(n) for n in header)

    if options.out == "-":
        return None
    kind = csv_output("a CSV file of predictions", is_own)
    return checked_output(options.out, kind, reads=filter(None, [options.start, *reads]))


def _columns(predictor: Predictor, answers: Predictions) -> dict[str, Iterable[object]]:
    columns: dict[str, Iterable[object]] = {}
    named = {"prediction": answers.values, "lower": answers.lower, "upper": answers.upper}
    for name, values in named.items():
        for at, column in enumerate(() if values is None else values.flatten(1).T):
            columns[f"{name}{f'_{at + 1}' * (at > 0)}"] = column.tolist()
    if answers.labels is not None and answers.probabilities is not None:
        columns["prediction"] = map(predictor.target.as_cell, answers.labels)
        for name, column in zip(predictor.classes or (), answers.probabilities.T, strict=True):
            columns[f"probability_{name}"] = map(float, column.double().numpy())
    if answers.novelty is not None and answers.unknown is not None:
        columns["novelty"] = answers.novelty.tolist()
        columns["unknown"] = map(json.dumps, answers.unknown.tolist())
    return columns


def _confusion_picture(scores: Mapping[str, Any]) -> "Figure":
    """Each row is shaded by its shares, so that small classes show as well as large ones."""
    from matplotlib.figure import Figure  # slow to import

    counts, size = torch.tensor(scores["confusion"]), len(scores["per_class"])
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    has_counts = size <= _MOST_CLASSES_WITH_COUNTS
    inches = 4 + min(size, _MOST_NAMED_CLASSES) * (0.3 if has_counts else 0.12)
    figure = Figure(figsize=(inches, inches), layout="constrained")
    title = f"{scores['accuracy']:.1%} of {scores['count']} are correct"
    axes = figure.add_subplot(title=title, xlabel="predicted class", ylabel="true class")
    axes.imshow(shares.numpy(), cmap="Blues", vmin=0, vmax=1, interpolation="none", aspect="auto")
    if size <= _MOST_NAMED_CLASSES:
        # Each name comes with its number, since the font cannot show every script.
        names = [f"{' '.join(n.split()):.28} ({at})" for at, n in enumerate(scores["per_class"], 1)]
        style: Any = {"fontsize": 8 if has_counts else 6, "parse_math": False}
        axes.set_xticks(range(counts.shape[1]), names[: counts.shape[1]], rotation=90, **style)
        axes.set_yticks(range(size), names, **style)
    for row, column in counts.nonzero().tolist() if has_counts else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(int(counts[row, column])), c=colour, ha="center", va="center")
    return figure
