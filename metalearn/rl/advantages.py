"""Generalised advantage estimation (Schulman and others, 2016), with a linear baseline."""

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.rl.rollouts import Episodes, Rollouts

_MOST_FEATURES, _STEPS_FOR_A_FEATURE = 600, 5
_RIDGE = 1e-5


class AdvantageSettings:
    """A learner's settings, which ``PolicyGradient`` explains. It may leave some as they are."""

    discount = gae_lambda = 1.0
    baseline = normalize = centre_rewards = True
    bootstrap = False


def with_advantages(episodes: Episodes, settings: AdvantageSettings) -> Rollouts:
    """For a batch of tasks."""
    rewards, mask, discount = episodes.rewards.double(), episodes.mask.double(), settings.discount
    if settings.baseline and settings.centre_rewards:
        # If all episodes have one length, a constant in the rewards favours none of them. The
        # baseline's fit and the bootstrap would turn it into noise. Otherwise it is a real reward
        # for lasting longer, and stays.
        has_one_length = (mask == mask[:, :1]).flatten(1).all(1)
        median = rewards.where(mask > 0, torch.nan).flatten(1).nanmedian(1).values
        rewards = rewards - (median * has_one_length)[:, None, None] * mask
    is_last = mask - _next_step(mask)
    returns = _discounted_sums(rewards, discount)
    values, final_values = torch.zeros_like(rewards), torch.zeros_like(rewards[..., 0])
    if settings.baseline:
        values, final_values = _linear_baseline(episodes, returns)
    # Nothing follows a terminal state, but a truncated episode would have gone on.
    beyond = (final_values * episodes.truncated * settings.bootstrap).unsqueeze(-1)
    errors = rewards + discount * (_next_step(values) + is_last * beyond) - values
    advantages, count = _discounted_sums(errors, discount * settings.gae_lambda), mask.shape[1]
    if settings.normalize:
        steps = mask.sum((1, 2), keepdim=True)
        advantages = (advantages - advantages.sum((1, 2), keepdim=True) / steps) * mask
        spread, size = (
            x.norm(dim=(1, 2), keepdim=True) / steps.sqrt() for x in (advantages, returns)
        )
        # If all episodes scored the same, the baseline's small errors must not be blown up.
        scale = 1 / (steps / count * (spread + 1e-3 * size))
        scale = scale.where(size > 0, 0)
    else:
        advantages = advantages * discount ** torch.arange(mask.shape[2]).to(mask)
        scale = torch.ones_like(mask[:, :1, :1])
    return Rollouts(episodes, advantages * scale / count, scale.flatten())


def _next_step(values: Tensor) -> Tensor:
    return F.pad(values[..., 1:], (0, 1))


def _discounted_sums(values: Tensor, discount: float) -> Tensor:
    """For each step, the discounted sum from it on. Each pass doubles the steps covered."""
    sums, reach = values.clone(), 1
    while reach < values.shape[-1]:
        sums[..., :-reach] += discount**reach * sums[..., reach:]
        reach *= 2
    return sums


def _linear_baseline(episodes: Episodes, returns: Tensor) -> tuple[Tensor, Tensor]:
    """Ridge regression in each task on the observation, its square and a cubic in time.

    Returns the value at each step, and that of each episode's final observation.
    """
    values, final_values = torch.zeros_like(returns), torch.zeros_like(returns[..., 0])
    times = torch.arange(returns.shape[2]).to(returns).expand(returns.shape[1:])
    for task, is_taken in enumerate(episodes.mask.bool()):
        lengths = is_taken.sum(1)
        time = torch.cat([times[is_taken], lengths]).unsqueeze(1) / lengths.max()
        seen = torch.cat([episodes.observations[task][is_taken], episodes.final_observations[task]])
        features, steps = _features(seen.double(), time, len(lengths)), len(time) - len(lengths)
        known, targets = features[:steps], returns[task][is_taken]
        gram = known.T @ known / steps + _RIDGE * torch.eye(known.shape[1]).to(known)
        fitted = features @ torch.linalg.solve(gram, known.T @ targets / steps)
        values[task][is_taken] = fitted[:steps]
        # A final observation may lie outside the data, where a polynomial says anything.
        final_values[task] = fitted[steps:].clamp(targets.min(), targets.max())
    return values, final_values


def _features(observations: Tensor, time: Tensor, finals: int) -> Tensor:
    """Few steps get fewer features, or the baseline would also explain the actions' effect."""
    most = min((len(time) - finals) // _STEPS_FOR_A_FEATURE, _MOST_FEATURES)
    centred = observations - observations[:-finals].mean(0)
    scaled = centred / (centred[:-finals].square().mean(0).sqrt() + 1e-6)
    powers = [scaled**power for power in (1, 2) if power * scaled.shape[1] + 4 <= most]
    return torch.cat([*powers, time, time**2, time**3, torch.ones_like(time)], 1)
