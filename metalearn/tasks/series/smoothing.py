"""From windows of a series to a first forecast, and to the inputs of a network that corrects it.

The first forecast is exponential smoothing with half of the linear trend, on a seasonally adjusted
series, as in the Theta method (Hyndman and Billah, 2003). Exports include all of this, so it uses
only torch operations that ONNX has.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.tasks.timeline import mean_of, scale_of, zero_filled

#: The smoothing rates, which are averaged by the likelihood of their last one-step errors.
_RATES, _ERRORS_FOR_RATES = (0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.8, 0.99), 48
#: A season multiplies if every value is above this share of the mean, and otherwise it adds.
_LEAST_SHARE = 0.05
_FEWEST_RECENT, _MOST_RECENT, _MOST_HARMONICS = 8, 24, 6


class Smoothed(NamedTuple):
    """Each tensor has a row for each window.

    Attributes:
        forecast: For each step ahead, in the user's units.
        scale: The mean absolute change over a season. The network works in these units.
        past, steps: What the network gets for the window, and for each step ahead.
        spread: The deviation of the forecast at each step, in scales, if its model were true.
        weights: The weight of each time of the window in the level.
    """

    forecast: Tensor
    scale: Tensor
    past: Tensor
    steps: Tensor
    spread: Tensor
    weights: Tensor


def smoothed(values: Tensor, season: int, horizon: int, unit: float) -> Smoothed:
    """``values`` has a whole number of seasons in each row, with NaN for what is missing."""
    length, is_known = values.shape[1], ~values.isnan()
    size, changes = mean_of(values.abs()), values[:, season:] - values[:, :-season]
    step_scale = scale_of(values, values[:, 1:] - values[:, :-1], unit)
    # The change over one step counts as one more change, for series shorter than a season.
    scale = mean_of(torch.cat([changes.abs(), step_scale], 1))
    multiplies = ~(values <= _LEAST_SHARE * size).any(1, keepdim=True)
    scaled = values / scale
    logs = torch.where(multiplies, values.clamp(min=1e-30).log(), scaled)
    pattern, trust = _seasonal_pattern(logs, season)
    shrunk = (trust * pattern).repeat(1, length // season)
    adjusted = torch.where(multiplies, scaled * (-shrunk).exp(), scaled - shrunk)
    centre = mean_of(adjusted)
    adjusted, scaled = (adjusted - centre).float(), (scaled - centre).float()
    times, ahead = torch.arange(length).to(adjusted), torch.arange(horizon).to(adjusted)
    levels, shares, noise, weights = _levels(adjusted)
    level, rate = ((shares * each).sum(1, True) for each in (levels, shares.new_tensor(_RATES)))
    offsets = torch.where(is_known, times, math.nan)
    offsets = zero_filled(offsets - mean_of(offsets))
    slope = (offsets * zero_filled(adjusted)).sum(1, True) / (offsets.square().sum(1, True) + 1)
    missed = length - 1 - (is_known * times).amax(1, keepdim=True)
    drift = slope / 2 * (ahead + missed + 1 / rate.clamp(min=0.1))
    line, phases = centre + level + drift, torch.arange(horizon, device=values.device) % season

    def seasonal(indices: Tensor) -> Tensor:
        return torch.where(multiplies, line * (indices.exp() - 1)[:, phases], indices[:, phases])

    effect, last_season = seasonal(trust * pattern), scaled[:, -season:]
    spread = ((noise.square() + 0.01) * (1 + (ahead + missed) * rate.square())).sqrt()
    latest = zero_filled(last_season - mean_of(last_season))[:, phases]
    by_step = [drift, effect, seasonal(pattern), latest, levels[:, -1:] - level]
    by_step += [levels[:, 1:2] - level, (ahead + 1) / horizon, spread.log() / 2]
    count = is_known.sum(1, keepdim=True).clamp(min=1)
    summary = [count / length, 1 / count.sqrt(), trust, rate, noise, slope * season]
    summary += [(step_scale / scale).log(), (size / scale).log1p() / 3]
    recent = adjusted[:, -max(horizon, _FEWEST_RECENT) :], last_season[:, -_MOST_RECENT:]
    past = [zero_filled(part - level).asinh() for part in recent] + [s.float() for s in summary]
    steps = torch.stack([part.float().expand_as(drift) for part in by_step], 2)
    weights = (shares[..., None] * weights).sum(1)
    return Smoothed((line + effect) * scale, scale, torch.cat(past, 1), steps, spread, weights)


def feature_inputs(coded: Tensor, weights: Tensor, season: int) -> Tensor:
    """For each step ahead, the features that are known ahead, and how unusual they are.

    The level already holds the effect of their recent values, and the seasonal pattern that of
    their usual values at that time of the season. What remains to add follows the differences.
    """
    past, future = coded[:, : weights.shape[1]], coded[:, weights.shape[1] :]
    usual, phases = mean_of(past), torch.arange(future.shape[1], device=coded.device) % season
    pattern = mean_of(past.unflatten(1, (-1, season)) - usual[:, None])[:, 0, phases]
    change = zero_filled(future - (weights[..., None] * zero_filled(past)).sum(1, keepdim=True))
    # A step's own change counts too, for a feature that has not varied before.
    spread = (mean_of((past - usual).square()) + change.square() / 16 + 1e-6).sqrt()
    return torch.cat([zero_filled(future), change, change / spread, pattern / spread], 2)


def calendar_inputs(steps: Tensor, season: int) -> Tensor:
    """Sines and cosines of each step's place in the season."""
    harmonics = torch.arange(1, min(season // 2, _MOST_HARMONICS) + 1, device=steps.device)
    turns = (steps / season - (steps / season).floor()).float()[..., None] * harmonics
    return torch.cat([(2 * math.pi * turns).sin(), (2 * math.pi * turns).cos()], 2)


def _seasonal_pattern(values: Tensor, season: int) -> tuple[Tensor, Tensor]:
    """The effect of each time of the season, and the share of it that is not due to noise.

    It is found from the changes between neighbours, which a wandering level does not disturb. The
    share is James and Stein's, from the variances between and within the times of the season.
    """
    if season == 1:
        return (zeros := torch.zeros_like(values[:, :1])), zeros
    cycles = values.unflatten(1, (-1, season))
    counts = (~cycles.isnan()).sum(1, keepdim=True)
    # A time that never has a value, such as a closing day, would break the chain of changes.
    is_closed = (counts == 0) & (counts > 1).any(2, keepdim=True)
    is_closed = is_closed & (~cycles.isnan()).any(2, keepdim=True)
    values = torch.where(is_closed, mean_of(cycles, 2), cycles).flatten(1)
    changes = F.pad(values[:, 1:] - values[:, :-1], (1, 0), value=math.nan).view_as(cycles)
    counts, means = (~changes.isnan()).sum(1), mean_of(changes)
    seen = (counts > 0).sum(1, keepdim=True)
    freedom = counts.sum(1, keepdim=True) - seen
    within = zero_filled(changes - means).square().sum((1, 2))[:, None] / freedom.clamp(min=1)
    means = (means[:, 0] - means.sum(2) / seen.clamp(min=1)) * (counts > 0)
    between = (means.square() * counts).sum(1, keepdim=True) / (seen - 1).clamp(min=1)
    trust = (1 - within / (between + 1e-12)).clamp(min=0) * (2 * freedom / season).clamp(max=1)
    return means.cumsum(1) - means.cumsum(1).mean(1, keepdim=True), trust


def _levels(values: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each rate's last level, its share, the size of one-step errors, and each rate's weights."""
    length, is_known = values.shape[1], (~values.isnan()).to(values)
    count, times = min(length, _ERRORS_FOR_RATES), torch.arange(length).to(values)
    ages, rates = times[-count:, None] - times, values.new_tensor(_RATES)[:, None, None]
    # The floor keeps a level through a long gap, and keeps out denormal numbers, which are slow.
    decay = (ages >= 0) * (ages.clamp(min=0) * (1 - rates).log()).clamp(min=-30).exp()
    sums, totals = (F.linear(each, decay.flatten(0, 1)) for each in (zero_filled(values), is_known))
    levels = (sums / totals).unflatten(1, (len(_RATES), count))
    errors = zero_filled(values[:, None, 1 - count :] - levels[:, :, :-1]).square().sum(2)
    known = is_known[:, -count:].sum(1, keepdim=True).clamp(min=1)
    shares = (-known / 2 * (errors + 1e-6).log()).softmax(1)
    weights = decay[:, -1] * is_known[:, None]
    weights = weights / weights.sum(2, keepdim=True).clamp(min=1e-30)
    return zero_filled(levels[:, :, -1]), shares, (errors.amin(1, True) / known).sqrt(), weights
