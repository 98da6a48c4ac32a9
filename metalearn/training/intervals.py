"""The held-out errors that a regression run keeps for its predictors, and their picture."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from metalearn.core.devices import random_state_kept
from metalearn.core.errors import InputError, first_line
from metalearn.core.task import Task
from metalearn.evaluation.intervals import HeldOut, error_quantile, held_out_predictions, thinned
from metalearn.storage.outputs import PICTURE, checked_output, write_picture
from metalearn.storage.run_folder import RunFolder
from metalearn.tasks import InputFormat, TaskSource
from metalearn.tasks.tensors import input_format_of
from metalearn.training.settings import Settings

log = logging.getLogger(__name__)

_MOST_TASKS, _MOST_TARGETS, _MOST_POINTS = 200, 100, 300
_LEVEL = 0.9


def keep_held_out_errors(settings: Settings, tasks: TaskSource) -> dict[str, Any]:
    """Write ``intervals.json``, and return the entries for ``results.json``."""
    example, folder = tasks.task("val", 0, seed=settings.eval_seed), RunFolder(settings.run_dir)
    y = example.query_y
    if not (example.target.is_continuous and isinstance(y, Tensor) and y.ndim):
        return {}
    if y.is_complex() or y[0].numel() > _MOST_TARGETS:
        return {}

    def drawn(split: str, count: int) -> Iterator[Task]:
        numbers = range(tasks.count_tasks(split, min(count, _MOST_TASKS)))
        return (tasks.task(split, number, seed=settings.eval_seed) for number in numbers)

    try:
        with random_state_kept():
            val = held_out_predictions(settings.algorithm, drawn("val", settings.val_tasks))
            test = held_out_predictions(settings.algorithm, drawn("test", settings.test_tasks))
    except Exception as error:  # an objective's targets need not be what the model returns
        log.debug("This run keeps no errors for intervals: %s", first_line(error))
        return {}
    errors = torch.cat([val.errors(), test.errors()])
    prior_errors = torch.cat([val.prior_errors, test.prior_errors])
    if not (errors.isfinite().all() and prior_errors.isfinite().all()):
        return {}
    folder.write_json(
        "intervals.json", {"adapted": thinned(errors), "prior": thinned(prior_errors)}
    )
    if len(val.targets) < 1 / (1 - _LEVEL):
        return {}
    quantile = error_quantile(val.errors().sort(0).values, _LEVEL)
    coverage = (test.errors() <= quantile).double().mean().item()
    if settings.compare:
        _draw(folder, _picture(test, quantile, coverage, input_format_of(settings.tasks)))
    return {"intervals": {"level": _LEVEL, "test_coverage": coverage}}


def _draw(folder: RunFolder, figure: Any) -> None:
    try:
        write_picture(
            checked_output(str(folder.path / "predictions.png"), PICTURE, flag=""), figure
        )
    except InputError as error:
        log.warning("Warning: no picture of the predictions is written.%s", error)


def _picture(test: HeldOut, quantile: Tensor, coverage: float, inputs: InputFormat) -> Any:
    from matplotlib.figure import Figure  # slow to import

    rows = torch.linspace(0, len(test.targets) - 1, min(len(test.targets), _MOST_POINTS)).long()
    values = test.targets, test.predictions, test.predictions + quantile * test.spreads
    truth, found, upper = (inputs.decode(value[rows])[:, 0].numpy() for value in values)
    figure = Figure(figsize=(5.5, 5.5), layout="constrained")
    title = f"Test queries: {_LEVEL:.0%} intervals cover {coverage:.1%}"
    axes = figure.add_subplot(title=title, xlabel="true value", ylabel="prediction")
    is_covered = abs(truth - found) <= upper - found
    for shown, colour, label in ((is_covered, "C0", "covered"), (~is_covered, "C3", "missed")):
        style: Any = {"fmt": ".", "color": colour, "elinewidth": 0.4, "alpha": 0.6, "label": label}
        axes.errorbar(truth[shown], found[shown], (upper - found)[shown], **style)
    axes.axline((float(truth[0]),) * 2, slope=1, color="black", linewidth=0.8)
    axes.legend()
    return figure
