"""RL²: a recurrent policy that adapts in its hidden state.

It is from Duan, Schulman, Chen, Bartlett, Sutskever and Abbeel (2016; arXiv:1611.02779). They
train it with TRPO, and this with PPO's clipped loss.
"""

import copy
import math
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from metalearn.core.errors import NotFiniteError, require_count
from metalearn.core.task import Task
from metalearn.core.trees import Batch, Weights
from metalearn.learner.losses import Outcome
from metalearn.learner.placement import placed_task, real_parameter
from metalearn.rl.acting import Memory, require_causal, require_deterministic
from metalearn.rl.adapted_policy import RecurrentAgent
from metalearn.rl.advantages import with_advantages
from metalearn.rl.collecting import CollectedTasks, rollouts_of, up_to
from metalearn.rl.distributions import Distribution, distribution_from
from metalearn.rl.environments import Environments
from metalearn.rl.gymnasium_tasks import source_for
from metalearn.rl.learner import UNSUPPORTED, Network, RolloutLearner
from metalearn.rl.playing import OpenEnvironments
from metalearn.rl.rollouts import Episodes, Rollouts
from metalearn.tasks.source import TaskSource, keys_of

if TYPE_CHECKING:
    from gymnasium import Env
    from matplotlib.figure import Figure


class RL2(RolloutLearner):
    """Trains a recurrent policy on trials: several episodes of a task, with its state kept.

    The policy sees its last action and reward, so it can explore a task and then use what it has
    found, with no change to its weights.

    The metric ``"return"`` is a whole trial's undiscounted return, and ``"loss"`` is minus that.
    Their entry k in ``by_step`` is for a policy that stops improving after k episodes, so entry 0
    is without adaptation. ``"episode_return"`` has the return of each episode.

    Args:
        model: ``ml.models.RecurrentPolicy``, or any module with ``forward(x, state=None)``. ``x``
            has the shape (N, time, features). The features are the observation, the last action,
            the last reward, and whether that action ended an episode. It returns logits or the
            pair ``(mean, log_std)`` for each step, and then its state, as ``torch.nn.GRU`` does.
            A discrete action is one-hot. Rewards are standardised by those of random actions, and
            compressed by ``asinh``. An output must depend only on the trial's steps so far.
        episodes: The episodes in a trial.
        rollouts: A task's trials in each outer step. They share a baseline, so it takes several.
        eval_rollouts: The same in validation and the test. Defaults to ``rollouts``.
        discount: The gamma of generalised advantage estimation. It runs on across episodes.
        gae_lambda: Its lambda.
        entropy_bonus: Adds this multiple of the policy's mean entropy to the objective.
        epochs: Optimizer steps on each batch of trials.
        clip_ratio: The loss stops rewarding a likelihood ratio that is further than this from 1.

    Examples:
        >>> import metalearn as ml
        >>> rl2 = RL2(ml.models.RecurrentPolicy(1, 5, discrete=True), episodes=10)
        >>> ml.evaluate(rl2, ml.rl.Bandit(), count=3).per_task["episode_return"].shape
        torch.Size([3, 10])
    """

    scheduled: ClassVar[tuple[str, ...]] = ("entropy_bonus",)
    unsupported_arguments = UNSUPPORTED

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        episodes: int = 2,
        rollouts: int = 20,
        eval_rollouts: int | None = None,
        discount: float = 0.99,
        gae_lambda: float = 1.0,
        entropy_bonus: float = 0.01,
        epochs: int = 5,
        clip_ratio: float = 0.2,
    ) -> None:
        super().__init__(model, objective=_surrogate_loss)
        require = self.require_arguments
        require("positive count", episodes=episodes, epochs=epochs)
        require_count("rollouts", rollouts, minimum=2)
        require_count("eval_rollouts", eval_rollouts, optional=True)
        require("share", discount=discount, gae_lambda=gae_lambda)
        require("number", entropy_bonus=entropy_bonus, clip_ratio=clip_ratio)
        require_deterministic(model)
        self.episodes, self.rollouts, self.eval_rollouts = episodes, rollouts, eval_rollouts
        self.discount, self.gae_lambda, self.entropy_bonus = discount, gae_lambda, entropy_bonus
        self.epochs, self.clip_ratio, like = epochs, clip_ratio, real_parameter(model)
        # The limit that training put on top of the environments' own, or 0.
        self.horizon = torch.nn.Buffer(torch.tensor(0, device=like.device))
        # The mean and the deviation of random actions' rewards. Training measures them.
        self.reward_units = torch.nn.Buffer(like.new_tensor([0.0, 1.0]))

    def adapt_to_environment(
        self,
        env: "Env | Environments",
        *,
        episodes: int | None = None,
        horizon: int | None = None,
        seed: int = 0,
    ) -> RecurrentAgent:
        """Play the first episodes of a trial, and return the policy with its memory of them.

        Args:
            env: A ``gymnasium.Env`` with a time limit, or a source with one task, such as
                ``Navigation(goal=(0.3, 0.2))``. It is left open.
            episodes: How many to play. The default is all but the last of a trial. With 0, the
                policy starts with an empty memory.
            horizon: Truncate a Gymnasium episode after this many steps. It defaults to training's.
            seed: Decides the actions, and seeds the environment.
        """
        episodes = self.episodes - 1 if episodes is None else episodes
        self.require_arguments("count", episodes=episodes)
        source, returns = source_for(env, horizon, self.horizon), []
        model = copy.deepcopy(self.model).eval().requires_grad_(False)
        memory = Memory(model, source.spaces, self.reward_units.clone())
        if episodes:
            task = placed_task(self, source.build("test", keys_of("test", [0], seed)))
            with source.opened(task) as envs:
                trial = envs.play(memory.act, 1, 0, episodes, memory.observe)
            returns = _episode_returns(trial, episodes).flatten().tolist()
        if not all(map(math.isfinite, returns)):
            raise NotFiniteError("The policy's outputs are not finite in this environment.")
        return RecurrentAgent(memory, returns, seed)

    # What the framework calls.

    def adapt(
        self, x: Batch, y: Batch, *, steps: int | None = None, ways: int | None = None
    ) -> Weights:
        """The model's own weights, since only its state adapts."""
        return dict(self.model.named_parameters())

    def bind_tasks(self, source: TaskSource, *, steps: int | None = None) -> TaskSource:
        return _CollectedTrials(self, source, steps, self.episodes if steps is None else steps + 1)

    def training_objective(self, task: Task) -> Outcome:
        (trials,) = rollouts_of(task)
        policy = self.policy_on(trials, dict(self.model.named_parameters()))
        loss = -trials.clipped_gain(policy, self.clip_ratio)
        loss = loss - self.entropy_bonus * trials.mean(policy.entropy())
        metrics = {name: values[-1] for name, values in self.recorded_metrics(task, None).items()}
        return Outcome(losses={"loss": loss}, metrics=metrics)

    def recorded_metrics(self, task: Task, steps: int | None) -> dict[str, Tensor]:
        """The returns that the task's trials had, after 0, 1, ... episodes.

        Args:
            task: One task with its trials.
            steps: The number of episodes before the last, if it must be a certain one.
        """
        (trials,), returns = rollouts_of(task), up_to(steps, task.extras["episode_returns"])
        later = torch.arange(len(returns) - 1, -1, -1, device=returns.device)
        totals = returns.cumsum(0) + later * returns
        masks = _episode_masks(trials.episodes, len(returns))
        entropy = (masks * trials.behaviour().entropy()).sum((1, 2)) / masks.sum((1, 2))
        return {"loss": -totals, "return": totals, "episode_return": returns, "entropy": entropy}

    def policy_on(self, rollouts: Rollouts, weights: Weights) -> Distribution:
        """Return the distribution of actions at each step of some trials.

        Args:
            rollouts: A task's ``query_x``.
            weights: The policy's weights, by name.
        """
        return distribution_from(self.predict(rollouts.policy_inputs(), weights)[0])


class _CollectedTrials(CollectedTasks):
    """A task's ``query_x`` has its trials, whose ``observations`` are the policy's whole inputs."""

    def play(self, view: RL2, envs: OpenEnvironments, split: str, count: int) -> list[Rollouts]:
        lanes, parts = envs.count_lanes(count), list[Episodes]()
        for number in range(count // lanes):
            memory = Memory(view.model, envs.spaces, view.reward_units)
            parts.append(envs.play(memory.act, lanes, number, self.joined, memory.observe))
        longest = max(part.mask.shape[2] for part in parts)
        columns = zip(*(part.padded_to(longest) for part in parts), strict=True)
        trials = Episodes._make(torch.cat(column, 1) for column in columns)
        # No value follows a trial, so its final observation needs only the right width.
        trials = trials._replace(final_observations=trials.observations[:, :, 0])
        found = with_advantages(trials, view).placed_like(view.reward_units)
        require_causal(view.model, found.episodes)
        envs.tasks.extras["episode_returns"] = _episode_returns(found.episodes, self.joined)
        return [found]

    def begin_training(self) -> None:
        super().begin_training()
        if (units := self.algorithm.reward_units).tolist() == [0, 1]:
            deviation, mean = torch.std_mean(self.source.random_steps()[1])
            # A constant reward has no deviation, and may have no size either.
            units.copy_(torch.tensor([mean, deviation or abs(mean) or 1]))

    def pictures_of(self, task: Task) -> dict[str, "Figure"]:
        """The environment's pictures, with a trial's episodes in the place of inner steps."""
        trials, size = task.query_x.episodes, self.source.spaces.observations.size
        part = partial(trials._replace, observations=trials.observations[..., :size])
        *earlier, last = (
            task.query_x._replace(episodes=part(mask=mask, rewards=trials.rewards * mask))
            for mask in _episode_masks(trials, len(task.extras["episode_returns"]))
        )
        return super().pictures_of(Task(earlier or None, None, last, None, extras=task.extras))


def _episode_masks(trials: Episodes, episodes: int) -> Tensor:
    """For each episode of a trial, on a new first axis, the mask of its own steps."""
    numbers = trials.observations[..., -1].cumsum(-1)
    return torch.stack([trials.mask * (numbers == number) for number in range(episodes)])


def _episode_returns(trials: Episodes, episodes: int) -> Tensor:
    """By task and episode, the mean over the task's trials."""
    return (_episode_masks(trials, episodes) * trials.rewards).sum(3).mean(2).T.contiguous()


def _surrogate_loss(model: Network, x: Rollouts, y: None, extras: object) -> Tensor:
    """The objective behind ``loss`` and ``score``. It does not clip."""
    return -x.gain(distribution_from(model(x.policy_inputs())[0]))
