"""A run's pictures. Import this on use, since matplotlib is slow to import."""

from collections.abc import Iterator

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

import metalearn as ml
from metalearn.core.kernels import in_task
from metalearn.core.task import Task
from metalearn.core.trees import tensors_in
from metalearn.evaluation.estimates import Evaluation
from metalearn.evaluation.forecasts import Calibration, Forecasting
from metalearn.evaluation.intervals import LEVEL, HeldOut
from metalearn.learner.algorithm import Algorithm
from metalearn.learner.losses import scores_in
from metalearn.learner.placement import evaluating, placed_task
from metalearn.tasks import InputFormat, Series
from metalearn.tasks.source import InteractiveSource
from metalearn.tasks.timeline import dates_of

_MOST_CLASSES, _MOST_EXAMPLES, _MOST_POINTS, _MOST_SERIES = 10, 3, 300, 6


def validation_pictures(trainer: "ml.Trainer", scores: Evaluation) -> Iterator[tuple[str, Figure]]:
    """The scores by inner step, and then the first validation task, if its kind has a picture."""
    yield "by_inner_step", _curves(scores)
    algorithm, source = trainer.algorithm, trainer._state.trial.tasks
    task = placed_task(algorithm, source.task("val", 0, seed=trainer.eval_seed))
    if isinstance(source, InteractiveSource):
        yield from source.pictures_of(task).items()
    elif isinstance(trainer.tasks, Series):
        yield "forecasts", _validation_forecasts(algorithm, trainer.tasks)
    else:  # the run's own source may give cached features in place of the inputs
        raw = placed_task(algorithm, trainer.tasks.task("val", 0, seed=trainer.eval_seed))
        yield from _task_pictures(algorithm, raw, task).items()


def _curves(evaluation: Evaluation) -> Figure:
    curves = {"query loss": evaluation.loss, "query accuracy": evaluation.accuracy}
    if "return" in evaluation.metrics:
        curves = {"return": evaluation.metrics["return"]}
    shown = {name: estimate for name, estimate in curves.items() if estimate is not None}
    figure = Figure(figsize=(4.5 * len(shown), 3.4), layout="constrained")
    for place, (name, estimate) in enumerate(shown.items(), start=1):
        axes = figure.add_subplot(1, len(shown), place, xlabel="inner steps", title=name)
        axes.plot(estimate.by_step, marker="o")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    return figure


def interval_picture(test: HeldOut, quantile: Tensor, inputs: InputFormat, title: str) -> Figure:
    """The predictions of the first target against its true values, in the user's units."""
    rows = torch.linspace(0, len(test.targets) - 1, min(len(test.targets), _MOST_POINTS)).long()
    values = test.targets, test.predictions, test.predictions + quantile * test.spreads
    truth, found, upper = (inputs.decode(value[rows])[:, 0].numpy() for value in values)
    figure, margin = Figure(figsize=(5.5, 5.5), layout="constrained"), upper - found
    axes = figure.add_subplot(title=title, xlabel="true value", ylabel="prediction")
    is_covered = abs(truth - found) <= margin
    for shown, style, label in ((is_covered, "C0.", "covered"), (~is_covered, "C3.", "missed")):
        points = truth[shown], found[shown], margin[shown]
        axes.errorbar(*points, fmt=style, elinewidth=0.4, alpha=0.6, label=label)
    axes.axline((float(truth[0]), float(truth[0])), slope=1, color="black", linewidth=0.8)
    axes.legend()
    return figure


def _validation_forecasts(algorithm: Algorithm, source: Series) -> Figure:
    """Validation forecasts, with the network's own bounds."""
    origins, plain = source.held_out.origins["val"].at(slice(_MOST_SERIES)), Calibration()
    found = Forecasting(algorithm, source.form, _MOST_SERIES)(source.history, origins)
    return forecast_picture(source, "val", found.values(plain.weight), plain.bounds(found, LEVEL))


def forecast_picture(
    source: Series, split: str, values: Tensor, bounds: tuple[Tensor, Tensor]
) -> Figure:
    """The first forecasts of a split, after the values that came before them."""
    form, history = source.form, source.history
    origins = source.held_out.origins[split].at(slice(min(_MOST_SERIES, len(values))))
    count, offsets = len(origins.series), np.arange(-form.window // 2, form.horizon)
    figure = Figure(figsize=(11, 2.6 * -(-count // 2)), layout="constrained")
    past = form.windows(history, origins)[:, form.window + offsets[0] : form.window, 0]
    actual = np.hstack([past, source.held_out.outcomes(history, split, origins, form.horizon)])
    for row, end in enumerate(history.rows_before(*origins)[1] - 1):
        axes = figure.add_subplot(-(-count // 2), 2, row + 1)
        axes.set_title(history.names[origins.series[row]][:60], parse_math=False, size="medium")
        times = origins.steps[row] - history.steps[end] + offsets
        if form.frequency.digits:  # as numbers, they would jump at each year's end
            times = offsets + 1
            axes.set_xlabel("steps ahead")
        else:
            last = np.full(len(times), history.times[end])
            times = form.frequency.after(last, times, history.times)
        if form.order.kind == "date":
            times = dates_of(times).to_numpy()
            axes.xaxis.set_major_formatter(ConciseDateFormatter(AutoDateLocator()))
        ahead, label = times[-form.horizon :], f"{LEVEL:.0%} interval"
        axes.plot(times, actual[row], "k.-", linewidth=0.8, markersize=3, label=form.target.name)
        axes.plot(ahead, values[row], "C0.-", markersize=3, label="forecast")
        axes.fill_between(ahead, bounds[0][row], bounds[1][row], alpha=0.25, label=label)
    for text in figure.axes[0].legend(fontsize="small").get_texts():
        text.set_parse_math(False)
    return figure


def _task_pictures(algorithm: Algorithm, task: Task, embedded: Task) -> dict[str, Figure]:
    """A curve's fit or an episode of images; nothing for other kinds of task."""
    x, y = task.support_x, task.support_y
    if isinstance(x, Tensor) and isinstance(y, Tensor):
        with evaluating(algorithm) as view, in_task(task):
            is_curve = x.is_floating_point() and len(x) == x.numel() == y.numel()
            if is_curve and task.target.is_continuous:
                return {"fit": _fit(view, task)}
            if task.ways and x.ndim == 4 and x.shape[1] in (1, 3) and y.ndim == 1:
                return {"episode": _episode(view, task, embedded)}
    return {}


def _flat(tensor: Tensor) -> np.ndarray:
    return tensor.flatten().float().cpu().numpy()


def _fit(algorithm: Algorithm, task: Task) -> Figure:
    """A model with several outputs, such as a mean and a spread, is drawn by its first."""
    points = torch.cat([task.support_x, task.query_x])
    grid = torch.linspace(points.min().item(), points.max().item(), 200).to(points)
    last = algorithm.default_steps()
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="x", ylabel="y", title="A validation task, as it adapts")
    counts = sorted({0, min(1, last), last})
    for count, shade in zip(counts, (0.85, 0.55, 0.15)[-len(counts) :], strict=True):
        weights = algorithm.adapt_to(task, steps=count)
        prediction = next(tensors_in(algorithm.predict(grid.view(-1, *points.shape[1:]), weights)))
        curve = _flat(prediction.reshape(len(grid), -1)[:, 0])
        label = f"after {count} step{'s' * (count > 1)}" if count else "before adaptation"
        axes.plot(_flat(grid), curve, color=colormaps["viridis"](shade), label=label)
    axes.plot(_flat(task.query_x), _flat(task.query_y), ".", color="0.6", label="query", zorder=0)
    axes.plot(_flat(task.support_x), _flat(task.support_y), "^", color="crimson", label="support")
    axes.legend(fontsize="small")
    return figure


def _episode(algorithm: Algorithm, task: Task, embedded: Task) -> Figure:
    scores = scores_in(algorithm.predict(embedded.query_x, algorithm.adapt_to(embedded)))
    labels = range(min(task.ways or 0, _MOST_CLASSES))
    support, query = (
        [(y == label).nonzero().flatten()[:_MOST_EXAMPLES].tolist() for label in labels]
        for y in (task.support_y, task.query_y)
    )
    support_rows = max(map(len, support))
    rows = support_rows + max(map(len, query))
    figure = Figure(figsize=(1.15 * len(labels), 1.3 * rows), layout="constrained")

    def show(image: Tensor, row: int, label: int, title: str, colour: str) -> None:
        axes = figure.add_subplot(rows, len(labels), row * len(labels) + label + 1)
        pixels = (image - image.min()) / (image.max() - image.min()).clamp_min(1e-9)
        axes.imshow(pixels.permute(1, 2, 0).squeeze(-1).float().cpu().numpy(), cmap="gray_r")
        axes.set(xticks=[], yticks=[])
        axes.set_title(title, color=colour, fontsize="small")

    for label in labels:
        for row, place in enumerate(support[label]):
            show(task.support_x[place], row, label, f"support {label}", "black")
        for row, place in enumerate(query[label], start=support_rows):
            guess = int(scores[place].argmax())
            title = f"predicted {guess}" if guess == label else f"wrong: {guess}"
            show(task.query_x[place], row, label, title, "green" if guess == label else "red")
    return figure
