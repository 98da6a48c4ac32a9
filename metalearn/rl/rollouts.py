"""Episodes as fixed tensors with a mask, and the surrogate losses on them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from metalearn.core.errors import InputError
from metalearn.core.trees import map_tensors
from metalearn.learner.placement import in_precision
from metalearn.rl.distributions import Categorical, Distribution, Gaussian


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
    return F.pad(values, (0, 0) * (values.ndim - 3) + (0, length - values.shape[2]))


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
        episodes, advantages = self.episodes.padded_to(length), _padded(self.advantages, length)
        return Rollouts(episodes, advantages, self.scale)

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
