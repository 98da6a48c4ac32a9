"""Episodes as fixed tensors with a mask, and their advantages."""

from typing import NamedTuple

import torch
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.trees import map_tensors
from metalearn.learner.placement import in_precision
from metalearn.rl.distributions import Categorical, Distribution, Gaussian

_MOST_FEATURES, _STEPS_FOR_A_FEATURE = 600, 5
_RIDGE = 1e-5


class Episodes(NamedTuple):
    """What happened in one task. A batch of tasks has one more leading axis.

    Attributes:
        observations, actions, rewards: By episode and step. They are zero past an episode's end.
        policy: The parameters of the distribution that each action was drawn from.
        mask: By episode and step, 1 for a step that was taken and 0 for padding.
        final_observations: For each episode, the observation after its last step.
        truncated: For each episode, whether it was cut off before it reached a terminal state.
    """

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    policy: Tensor
    mask: Tensor
    final_observations: Tensor
    truncated: Tensor

    def padded_to(self, length: int) -> "Episodes":
        """For a batch of tasks."""
        return Episodes._make([*(_padded(values, length) for values in self[:5]), *self[5:]])


def _padded(values: Tensor, length: int) -> Tensor:
    shape = *values.shape[:2], length - values.shape[2], *values.shape[3:]
    return torch.cat([values, values.new_zeros(shape)], 2)


class Rollouts(NamedTuple):
    """One task's episodes, ready for a policy gradient.

    Attributes:
        advantages: The gradient of the return is estimated by the sum over all steps of
            ``advantages * gradient of the action's log probability``.
        scale: The factor by which normalising the advantages has multiplied that estimate.
    """

    episodes: Episodes
    advantages: Tensor
    scale: Tensor

    def padded_to(self, length: int) -> "Rollouts":
        """For a batch of tasks."""
        return Rollouts(
            self.episodes.padded_to(length), _padded(self.advantages, length), self.scale
        )

    def thinned(self, stride: int) -> "Rollouts":
        """One step in ``stride`` of a batch of tasks. Each episode starts at another offset."""
        _, count, length = self.advantages.shape
        episode = torch.arange(count, device=self.scale.device).unsqueeze(1)
        offset = episode % min(stride, length)
        time = torch.arange(0, length, stride, device=episode.device) + offset
        is_inside, time = time < length, time.clamp(max=length - 1)
        *by_step, mask = (values[:, episode, time] for values in self.episodes[:5])
        episodes = Episodes._make([*by_step, mask * is_inside, *self.episodes[5:]])
        advantages = self.advantages[:, episode, time] * is_inside * stride
        return Rollouts(episodes, advantages, self.scale)

    def placed_like(self, like: Tensor) -> "Rollouts":
        """On the device of ``like``, and in its precision."""
        return map_tensors(lambda t: in_precision(t, like.dtype).to(like.device), self)

    def behaviour(self) -> Distribution:
        """The distributions that the actions were drawn from."""
        kind = Gaussian if self.episodes.actions.is_floating_point() else Categorical
        return kind(self.episodes.policy)

    def log_ratios(self, policy: Distribution) -> Tensor:
        """For each step, the log of how much more likely ``policy`` makes its action."""
        now, then = (p.log_probability(self.episodes.actions) for p in (policy, self.behaviour()))
        return (now - then) * self.episodes.mask

    def gain(self, policy: Distribution) -> Tensor:
        """A surrogate for the return of ``policy``, which has that return's gradient."""
        return (self.log_ratios(policy).exp() * self.advantages).sum()

    def clipped_gain(self, policy: Distribution, clip_ratio: float) -> Tensor:
        """PPO's surrogate for the return of ``policy``."""
        ratios = self.log_ratios(policy).exp()
        clipped = ratios.clamp(1 - clip_ratio, 1 + clip_ratio)
        return torch.minimum(ratios * self.advantages, clipped * self.advantages).sum()

    def policy_inputs(self) -> Tensor:
        """The observations. A policy may give NaN for zeros, so a real one fills the padding."""
        seen, is_taken = self.episodes.observations, self.episodes.mask.unsqueeze(2) > 0
        if torch.is_autocast_enabled(seen.device.type):
            raise InputError(
                "Likelihood ratios are too coarse in bfloat16. Use float32 or float64."
            )
        return seen.where(is_taken, seen[:1, :1])

    def kl(self, policy: Distribution) -> Tensor:
        """The mean KL divergence from the behaviour policy to ``policy``."""
        return self.mean(self.behaviour().kl(policy))

    def mean(self, values: Tensor) -> Tensor:
        """The mean over the steps that were taken."""
        return (values * self.episodes.mask).sum() / self.episodes.mask.sum()

    def mean_return(self, discount: float = 1.0) -> Tensor:
        """The mean over one task's episodes, or that for each task of a batch."""
        rewards = self.episodes.rewards
        times = torch.arange(rewards.shape[-1], dtype=rewards.dtype, device=rewards.device)
        return (rewards * discount**times).sum(-1).mean(-1)


def with_advantages(
    episodes: Episodes,
    *,
    discount: float,
    gae_lambda: float,
    baseline: bool = True,
    bootstrap: bool = False,
    normalize: bool = True,
    centre_rewards: bool = True,
) -> Rollouts:
    """Generalised advantage estimation (Schulman and others, 2016), for a batch of tasks."""
    rewards, mask = episodes.rewards.double(), episodes.mask.double()
    if baseline and centre_rewards:
        # If all episodes have one length, a constant in the rewards favours none of them. The
        # baseline's fit and the bootstrap would turn it into noise. Otherwise it is a real reward
        # for lasting longer, and stays.
        has_one_length = (mask == mask[:, :1]).flatten(1).all(1)
        median = rewards.where(mask > 0, torch.nan).flatten(1).nanmedian(1).values
        rewards = rewards - (median * has_one_length)[:, None, None] * mask
    is_last = mask - _next_step(mask)
    returns = _discounted_sums(rewards, discount)
    values, final_values = torch.zeros_like(rewards), torch.zeros_like(rewards[..., 0])
    if baseline:
        values, final_values = _linear_baseline(episodes, returns)
    # Nothing follows a terminal state, but a truncated episode would have gone on.
    beyond = (final_values * episodes.truncated * bootstrap).unsqueeze(-1)
    errors = rewards + discount * (_next_step(values) + is_last * beyond) - values
    advantages, count = _discounted_sums(errors, discount * gae_lambda), mask.shape[1]
    if normalize:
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
    return torch.nn.functional.pad(values[..., 1:], (0, 1))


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
