"""The simple forecasts that a run on series is compared with."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.task import Task
from metalearn.evaluation.forecasts import task_batches
from metalearn.execution.ranks import Report
from metalearn.tasks import Series
from metalearn.tasks.series.format import Origins

log = logging.getLogger(__name__)

_RIDGES, _POOLED_TASKS, _TASKS_AT_A_TIME = (1.0, 10.0, 100.0, 1e3, 1e4), 4000, 100
#: Older values hardly change a smoothed forecast, but take time.
_MOST_VALUES, _MOST_SEASONS = 500, 8


def simple_forecasts(source: Series, origins: Origins, report: Report) -> dict[str, Tensor]:
    """By name. Theta and ETS need statsforecast, and give seasonal naive where they fail."""
    season, horizon, pasts = source.form.season, source.form.horizon, list(_filled(source, origins))
    # The last season again, or the last value if the series is shorter than that.
    repeated = [np.resize(x[-season if len(x) >= season else -1 :], horizon) for x in pasts]
    naive = torch.from_numpy(np.stack(repeated))
    found = {"seasonal_naive": naive, "pooled_linear": _pooled_linear(source, origins)}
    try:
        from statsforecast.models import AutoETS, Theta
    except ImportError:
        log.info(
            "To compare with Theta and ETS too, run: pip install statsforecast, or install "
            "metalearn's extra 'forecast'."
        )
        return found
    models = {"theta": Theta(season), "ets": AutoETS(season)}
    found |= {name: naive.clone() for name in models}
    for row, values in enumerate(pasts):
        for name, model in models.items():
            # A short or constant series raises every kind, and makes NumPy warn.
            with suppress(Exception), warnings.catch_warnings(action="ignore"):
                own = torch.from_numpy(model.forecast(values, horizon)["mean"])
                found[name][row] = own.where(own.isfinite(), naive[row])
        report(row + 1, len(pasts))
    return found


def _pooled_linear(source: Series, origins: Origins) -> Tensor:
    """For each step, one ridge regression for all series, on the inputs that the network gets."""

    def inputs(tasks: Task) -> Tensor:
        """Of shape (steps, tasks, width)."""
        past, steps = tasks.query_x["past"], tasks.query_x["steps"][:, 0]
        joined = torch.cat([past.expand(-1, steps.shape[1], -1), steps], 2)
        return F.pad(joined, (0, 1), value=1.0).transpose(0, 1).double()

    def examples(split: str, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        numbers = range(source.count_tasks(split, count))
        for first in numbers[::_TASKS_AT_A_TIME]:
            tasks = source.sample(split, numbers[first : first + _TASKS_AT_A_TIME])
            yield inputs(tasks), tasks.query_y.permute(2, 0, 1).double()

    gram = moments = torch.zeros(())
    for x, y in examples("train", _POOLED_TASKS):
        gram = gram + x.mT @ (x * ~y.isnan())
        moments = moments + x.mT @ y.nan_to_num().clamp(-8, 8)
    fits = [torch.linalg.solve(gram + r * torch.eye(gram.shape[1]), moments) for r in _RIDGES]
    errors = [[(x @ fit - y).abs().nansum() for fit in fits] for x, y in examples("val", 500)]
    best = fits[torch.tensor(errors).sum(0).argmin()]
    parts = task_batches(source.form, source.history, origins)
    return torch.cat([start + scale * (inputs(t) @ best)[..., 0].T for t, start, scale in parts])


def _filled(source: Series, origins: Origins) -> Iterator[np.ndarray]:
    """Each series up to its origin, with straight lines through its gaps."""
    history, most = source.history, max(_MOST_VALUES, _MOST_SEASONS * source.form.season)
    for origin, *span in zip(origins.steps, *history.rows_before(*origins), strict=True):
        rows = np.arange(*span)[history.is_observed[slice(*span)]]
        first = max(history.steps[rows[0]], origin - most)
        yield np.interp(np.arange(first, origin), history.steps[rows], history.values[rows, 0])
