"""The errors of a table with lags at each step ahead, when its predictions are fed back."""

import math

import torch
from torch import Tensor

from metalearn.core.kernels import in_task
from metalearn.core.task import Task
from metalearn.core.trees import Weights
from metalearn.evaluation.intervals import (
    Posterior,
    as_deployed,
    errors_by_step,
    head_features,
    outputs_of,
    posterior,
    prior_weights,
)
from metalearn.learner.algorithm import Algorithm, with_statistics
from metalearn.learner.placement import placed_task
from metalearn.tasks import Table
from metalearn.tasks.tables.format import TableFormat

_MOST_STEPS, _MOST_SERIES, _MOST_PASSES = 100, 300, 6000


def lag_errors(algorithm: Algorithm, table: Table) -> dict[str, object]:
    """The content of ``intervals.json``, from series that are continued from each held-out row."""
    adapted, prior, passes = list[Tensor](), list[Tensor](), 0
    form = table.make_input_format()
    with as_deployed(algorithm) as view, torch.no_grad():
        for task in table.held_out_runs():
            with in_task(task := placed_task(view, task)):
                weights, start = view.adapt_to(task), prior_weights(view, task)
                start = with_statistics(view, start, task.support_x, task.support_y)
                state = posterior(view, task, weights)
                adapted.append(_errors(view, task, weights, state, form))
                prior.append(_errors(view, task, start, None, form))
            passes += min(len(task.query_y), _MOST_STEPS)
            if passes > _MOST_PASSES or len(adapted) == _MOST_SERIES:
                break
    found = torch.stack([torch.cat(adapted), torch.cat(prior)]).cpu().double()
    # Errors beyond the range of floats count as very large, and not as unknown.
    found = found.clamp(max=1e30)[:, :, : int((~found[0].isnan()).any(0).sum())]
    after, before = (errors_by_step(each).tolist() for each in found)
    return {"adapted": after, "prior": before, "is_by_step": True}


def _errors(
    algorithm: Algorithm, task: Task, weights: Weights, state: Posterior | None, form: TableFormat
) -> Tensor:
    """A row for each query that a forecast starts from, and a column for each step ahead.

    A forecast ends at a gap in time.
    """
    count, steps, misses = len(task.query_y), task.extras["steps"], list[Tensor]()
    errors = task.query_y.new_full((count, _MOST_STEPS), math.nan)
    # As in a predictor, the unit is the spread of the row that directly follows the support set.
    spread = state.spread(head_features(algorithm, task.query_x[:1], weights)) if state else 1
    for ahead in range(min(count, _MOST_STEPS)):
        x, starts = task.query_x[ahead:].clone(), count - ahead
        # Each lag is off by the error of its prediction, and the baseline moves with the latest.
        shifts = x.new_zeros(starts, len(form.lags))
        for place, lag in enumerate(lag for lag in form.lags if lag <= ahead):
            shifts[:, place] = misses[ahead - lag][:starts, 0]
        moved = form.persistence * shifts[:, :1]
        x[:, task.extras["lag_places"]] += shifts - moved
        misses.append(moved + outputs_of(algorithm, x, weights) - task.query_y[ahead:])
        own = (misses[-1].abs() / spread).nan_to_num(math.inf)
        errors[:starts, ahead] = own[:, 0].where(steps[ahead:] - steps[:starts] == ahead, math.nan)
    return errors
