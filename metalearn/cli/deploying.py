"""``metalearn adapt``, ``predict``, ``forecast``, ``score`` and ``export``."""

import json
import logging
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from metalearn.cli.arguments import TABLE_OPTIONS
from metalearn.core.errors import InputError
from metalearn.core.files import read_tensors
from metalearn.core.names import name_key
from metalearn.deploy.exporting import is_export
from metalearn.deploy.predictor import Predictions, Predictor
from metalearn.storage.outputs import (
    PICTURE,
    OutputKind,
    csv_output,
    require_writable,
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
_FOR_A_RUN = ("steps", "calibrate", "trust_code", "device", *TABLE_OPTIONS)
_ANSWER = re.compile(r"(?s)path|novelty|unknown|(prediction|lower|upper)(_[0-9]+)?|probability_.*")
_EXPORT = OutputKind("an exported model", (".pt2", ".onnx"), is_export)


def adapt_command(options: Namespace) -> None:
    require_writable("--out", options.out, _PREDICTOR, options.support)
    start, support, tables = options.start, options.support, _given(options, *TABLE_OPTIONS)
    if Path(start).is_file():
        _refuse_options("a predictor", options, "steps", "calibrate", "length")
        earlier = _loaded(options)
        if options.remove:
            predictor = earlier.without(_to_remove(earlier, support), **tables)
        else:
            predictor = earlier.with_examples(support, **tables)
    elif _is_backbone(start):
        _refuse_options("a backbone", options, "steps", "calibrate", "remove")
        own = _given(options, "length", "device")
        predictor = Predictor.from_backbone(start, support, **own, **tables)
    else:
        _refuse_options("a run", options, "length", "remove")
        predictor = Predictor.from_run(start, support, **_given(options, *_FOR_A_RUN))
    predictor.save(options.out)
    log.info("Wrote %s", options.out)


def predict_command(options: Namespace) -> None:
    predictor, tables = _loaded(options), _given(options, *TABLE_OPTIONS)
    form, asked = predictor.input_format, _questions(options)
    found = list(form.find_inputs(options.inputs))
    files = [path for _, ids in found for path in ids.get("path", ())]
    _require_writable_csv(options, [*found[0][1], *options.keep], *options.inputs, *files)

    def rows() -> Iterator[Iterable[object]]:
        parts = ((part, ids) for each, ids in found for part in parts_of(form, each, **tables))
        for number, (inputs, columns) in enumerate(parts):
            if options.keep:
                inputs = cells = table_of(form, inputs, **tables)
                columns = {cells.title(name): cells.texts(name) for name in options.keep}
            answers = _columns(predictor, predictor.predict(inputs, **asked))
            if clash := answers.keys() & columns.keys():
                raise InputError(f"The output has its own column {min(clash)!r}. Rename yours.")
            if not number:
                yield [*columns, *answers]
            yield from zip(*columns.values(), *answers.values(), strict=True)

    write_csv(options.out, rows())


def forecast_command(options: Namespace) -> None:
    history, tables = options.history, _given(options, *TABLE_OPTIONS)
    # Before the work, when the columns that name the rows are not known yet.
    _require_writable_csv(options, None, history, options.future)
    if Path(options.start).is_file():
        predictor = _loaded(options)
        if history is not None:
            predictor = predictor.with_examples(history, **tables)
    elif history is None:
        raise InputError("A run has no series of its own. Name a table of them after it.")
    else:
        predictor = Predictor.from_run(options.start, history, **_given(options, *_FOR_A_RUN))
    found = predictor.forecast(interval=options.interval, future=options.future, **tables)
    _require_writable_csv(options, found.columns[:2])
    write_csv(options.out, [found.columns, *found.itertuples(index=False)])


def score_command(options: Namespace) -> None:
    require_writable("--picture", options.picture, PICTURE, options.start, options.labelled)
    predictor = _loaded(options)
    if options.picture is not None and not predictor.target.has_probabilities:
        raise InputError("--picture is for classes, but this predictor gives values. Leave it out.")
    scores = predictor.score(options.labelled, **_questions(options))
    escapes = getattr(sys.stdout, "encoding", "") not in ("utf-8", "UTF-8")
    entries = (f'  "{key}": {json.dumps(v, ensure_ascii=escapes)}' for key, v in scores.items())
    print("{", ",\n".join(entries), "}", sep="\n")
    if options.picture is not None:
        if scores.get("confusion") is None:
            fault = "Several labels and very many classes have no confusion matrix"
            raise InputError(f"{fault}. Leave --picture out.")
        write_picture(options.picture, _confusion_picture(scores))
        log.info("Wrote %s", options.picture)


def export_command(options: Namespace) -> None:
    require_writable("--out", options.out, _EXPORT, options.start)
    predictor = _loaded(options)
    # The exporters warn about their own code, which the user cannot act on.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        predictor.export(options.out)
    log.info("Wrote %s", options.out)


def _given(options: Namespace, *names: str) -> dict[str, Any]:
    """Those of the options that the command has, and that are set."""
    return {name: value for name in names if (value := vars(options).get(name)) not in (None, "")}


def _refuse_options(start: str, options: Namespace, *names: str) -> None:
    for name in _given(options, *names):
        raise InputError(f"--{name} does not apply to {start}. Leave it out.")


def _questions(options: Namespace) -> dict[str, Any]:
    """The arguments of ``predict`` and ``score``."""
    if options.false_alarm_rate is not None and not options.novelty:
        raise InputError("--false-alarm-rate sets the threshold of --novelty. Add that.")
    return _given(options, "interval", "novelty", "false_alarm_rate", *TABLE_OPTIONS)


def _loaded(options: Namespace) -> Predictor:
    predictor = Predictor.load(options.start, trust_code=options.trust_code)
    if (task := vars(options).get("task")) is not None:
        predictor = predictor.for_task(task)
    return predictor.to(options.device) if "device" in options else predictor


def _to_remove(predictor: Predictor, path: str) -> object:
    form = predictor.input_format  # one of files also takes a table of their paths
    return path if isinstance(form, FileFormat) else next(form.find_inputs([path]))[0]


def _is_backbone(name: str) -> bool:
    """Whether the name is a model's folder, or a hub's OWNER/MODEL and not a mistyped path."""
    if (path := Path(name)).is_dir():
        return (path / "config.json").exists() and not (path / "checkpoints").exists()
    if re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(
            f"There is no run, predictor or model at {name}. Name one, or a backbone with its "
            "owner, such as timm/resnet18.a1_in1k."
        )
    is_hub_name = bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not path.parent.exists()
    return is_hub_name or name.startswith(("timm/", "torchvision/"))


def _require_writable_csv(options: Namespace, ids: Iterable[str] | None, *reads: str) -> None:
    """Earlier predictions may be replaced, even of other classes, unless the user added columns."""

    def is_own(header: list[str]) -> bool:
        others = {name_key(name) for name in header if not _ANSWER.fullmatch(name)}
        return "prediction" in header and (ids is None or others <= set(map(name_key, ids)))

    if options.out != "-":
        kind = csv_output("a CSV file of predictions", is_own)
        require_writable("--out", options.out, kind, options.start, *reads)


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
