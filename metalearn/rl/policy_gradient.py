"""``PolicyGradient``: the base of the methods that adapt a policy on its own rollouts."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from metalearn.core.errors import InputError, NotFiniteError, require_choice, require_count
from metalearn.core.task import Task
from metalearn.core.trees import Weights, map_tensors
from metalearn.core.wording import setting
from metalearn.learner.gradient_based import GradientBased
from metalearn.learner.losses import Outcome
from metalearn.learner.placement import real_parameter
from metalearn.learner.support_set import SupportSet
from metalearn.nn import materialize
from metalearn.nn.binding import altered
from metalearn.rl.acting import require_deterministic, require_independent_rows, task_policies
from metalearn.rl.adapted_policy import AdaptedPolicy
from metalearn.rl.advantages import AdvantageSettings, with_advantages
from metalearn.rl.collecting import CollectedTasks, rollouts_of, up_to
from metalearn.rl.distributions import Distribution, distribution_from
from metalearn.rl.environments import Environments
from metalearn.rl.gymnasium_tasks import GymnasiumTasks, source_for
from metalearn.rl.learner import UNSUPPORTED, Network
from metalearn.rl.playing import OpenEnvironments
from metalearn.rl.rollouts import Rollouts
from metalearn.tasks import TaskSource

if TYPE_CHECKING:
    from gymnasium import Env


class PolicyGradient(GradientBased, AdvantageSettings):
    """Adapts a policy by policy-gradient steps, each on fresh rollouts of the policy so far.

    A method overrides ``outer_loss`` and ``take_outer_step``. In the tasks of ``bind_tasks``,
    ``support_x`` lists the rollouts for each inner step, and ``query_x`` holds those of the adapted
    policy. The metric ``"return"`` is an episode's mean undiscounted return, and ``"loss"`` is
    minus that.

    Args:
        model: The policy. From observations of shape (N, size), it gives logits for discrete
            actions, or the pair ``(mean, log_std)`` for continuous ones.
        rollouts: Episodes of a task for each inner step, and for scoring the result.
        eval_rollouts: The same in validation and the test. Defaults to ``rollouts``.
        extra_step_scale: Multiplies the inner loss at the steps beyond those of training, which
            tend to overshoot.
        extra_step_decay: Multiplies it again at each further one of those steps.
        entropy_penalty: Adds this multiple of the policy's mean entropy to the inner loss, so that
            a policy can explore widely before adaptation and act precisely after it.
        start_weight: The outer loop also raises the return before adaptation, with this weight.
            That keeps the unadapted policy from drifting to where its episodes say little.
        entropy_bonus: With discrete actions, the outer loop also raises the entropy before
            adaptation, with this weight. A policy that is sure of its actions cannot adapt.
        estimator: The inner loss, which decides the estimate of the Hessian. ``"score"`` weighs log
            probabilities by advantages, ``"ratio"`` weighs likelihood ratios, and ``"dice"`` is
            unbiased but noisier. All give the same inner step.
        e_maml: The weight of E-MAML's term, which credits the actions before adaptation with the
            return after it. With the estimator ``"score"``, 1 makes the meta-gradient unbiased.
        discount: The gamma of generalised advantage estimation.
        gae_lambda: Its lambda.
        baseline: Subtract a linear estimate of the value, fitted to each set of rollouts.
        bootstrap: Continue a truncated episode with that estimate. A terminated one never is.
        normalize: Give the advantages of each set of rollouts mean 0 and deviation 1, and take the
            mean over its steps. The inner rate then does not depend on the size of the rewards.
        centre_rewards: If a set's episodes all have one length, the baseline first subtracts their
            median reward. A constant in the rewards then changes nothing.
        prepare_environment: Take a Gymnasium environment's rewards from before ``NormalizeReward``,
            let ``NormalizeObservation`` settle on ten random episodes, and start actions that have
            one finite bound inside that bound.
    """

    unsupported_arguments = UNSUPPORTED | {"batch_size": "each inner step has its own rollouts"}

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        lr: float | Tensor = 0.5,
        rollouts: int = 20,
        eval_rollouts: int | None = None,
        extra_step_scale: float = 0.5,
        extra_step_decay: float = 1.0,
        entropy_penalty: float = 0.0,
        start_weight: float = 0.0,
        entropy_bonus: float = 0.0,
        estimator: str = "score",
        e_maml: float = 0.0,
        discount: float = 0.99,
        gae_lambda: float = 1.0,
        baseline: bool = True,
        bootstrap: bool = True,
        normalize: bool = True,
        centre_rewards: bool = True,
        prepare_environment: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(model, objective=_surrogate_loss, lr=lr, **options)
        require = self.require_arguments
        e_maml = float(e_maml) if isinstance(e_maml, bool) else e_maml  # true reads as 1
        require("positive count", rollouts=rollouts)
        require_count("eval_rollouts", eval_rollouts, optional=True)
        require("number", extra_step_scale=extra_step_scale, entropy_penalty=entropy_penalty)
        require("number", e_maml=e_maml, start_weight=start_weight, entropy_bonus=entropy_bonus)
        require("share", discount=discount, gae_lambda=gae_lambda)
        require("share", extra_step_decay=extra_step_decay)
        require("flag", baseline=baseline, bootstrap=bootstrap, normalize=normalize)
        require("flag", centre_rewards=centre_rewards, prepare_environment=prepare_environment)
        require_choice("estimator", estimator, ("score", "ratio", "dice"))
        if e_maml and estimator != "score":
            raise InputError(
                f"e_maml needs {setting('algorithm.estimator', 'score')}. The estimator "
                f"{estimator!r} already credits the actions before adaptation."
            )
        require_deterministic(model)
        self.rollouts, self.eval_rollouts = rollouts, eval_rollouts
        self.extra_step_scale, self.extra_step_decay = extra_step_scale, extra_step_decay
        self.estimator, self.e_maml, self.start_weight = estimator, e_maml, start_weight
        self.discount, self.gae_lambda, self.entropy_penalty = discount, gae_lambda, entropy_penalty
        self.entropy_bonus, self.prepare_environment = entropy_bonus, prepare_environment
        self.centre_rewards = centre_rewards
        self.baseline, self.bootstrap, self.normalize = baseline, bootstrap, normalize
        # The limit that training put on top of the environments' own, or 0.
        self.horizon = torch.nn.Buffer(torch.tensor(0, device=real_parameter(model).device))
        if e_maml:  # the baseline of its term: the mean over the previous outer step's tasks
            self.usual_return = torch.nn.Buffer(real_parameter(model).new_zeros(()))

    # What a method overrides.

    def outer_loss(self, path: list[Weights], task: Task) -> Tensor:
        """Return a surrogate loss whose gradient is that of minus the adapted policy's return.

        Args:
            path: The weights after 0, 1, ... inner steps.
            task: One task from ``bind_tasks``.
        """
        return -task.query_x.gain(self.policy_on(task.query_x, path[-1]))

    # Parts for a method.

    def policy_on(self, rollouts: Rollouts, weights: Weights) -> Distribution:
        """Return the distribution of actions at each step of some episodes.

        Args:
            rollouts: A task's ``query_x``, or an entry of its ``support_x``.
            weights: The policy's weights, by name.
        """
        return _policy_on(rollouts, lambda x: self.predict(x, weights))

    def _adapted_path(self, task: Task) -> list[Weights]:
        """The weights after 0, 1, ... inner steps, for all the steps that the task was played."""
        return list(self.weights_by_step(task, steps=len(rollouts_of(task)) - 1))

    def _whole_loss(self, path: list[Weights], task: Task) -> Tensor:
        """``outer_loss``, and what ``start_weight``, ``entropy_bonus`` and ``e_maml`` add."""
        loss = self.outer_loss(path, task)
        if self.start_weight and task.support_x:
            loss = loss + self.start_weight * self.loss(path[0], task.support_x, None)
        first = rollouts_of(task)[0]
        if self.entropy_bonus and not first.episodes.actions.is_floating_point():
            loss = loss - self.entropy_bonus * first.mean(self.policy_on(first, path[0]).entropy())
        if not self.e_maml:
            return loss
        # The log probability of the episodes before adaptation, weighed by the return after it.
        gain = task.query_x.mean_return(self.discount) - task.extras["usual_return"]
        explored = sum(
            rollouts.log_ratios(self.policy_on(rollouts, weights)).sum()
            for rollouts, weights in zip(task.support_x or (), path, strict=False)
        )
        return loss - self.e_maml * gain * task.query_x.scale * explored

    # For users.

    def adapt_to_environment(
        self,
        env: "Env | Environments",
        *,
        steps: int | None = None,
        rollouts: int | None = None,
        horizon: int | None = None,
        seed: int = 0,
    ) -> AdaptedPolicy:
        """Play in a new environment, take the inner steps, and return a plain policy.

        Args:
            env: A ``gymnasium.Env`` with a time limit, or a source with one task, such as
                ``Navigation(goal=(0.3, 0.2))``. It is left open.
            steps: The number of inner steps. It defaults to the test's.
            rollouts: The episodes for each inner step. It defaults to the test's.
            horizon: Truncate a Gymnasium episode after this many steps. It defaults to training's.
            seed: Decides the actions, and seeds the environment.

        Examples:
            >>> from metalearn.models import Policy
            >>> from metalearn.rl import MAMLVPG, Navigation
            >>> vpg, place = MAMLVPG(Policy(2, 2)), Navigation(horizon=5, goal=(0.3, 0.2))
            >>> policy = vpg.adapt_to_environment(place, steps=2)
            >>> len(policy.returns), policy.act([0.0, 0.0]).shape
            (3, (2,))
        """
        require_count("rollouts", rollouts, optional=True)
        with altered(self, eval_rollouts=rollouts or self.eval_rollouts) as view:
            tasks = view.bind_tasks(source_for(env, horizon, self.horizon), steps=steps)
            task = tasks.task("test", 0, seed=seed)
        with torch.no_grad():
            *_, weights = self._adapted_path(task)
        returns = self.recorded_metrics(task, None)["return"].tolist()
        if not all(map(math.isfinite, returns)):
            raise NotFiniteError("The policy diverged as it adapted. Lower the algorithm's lr.")
        return AdaptedPolicy(materialize(self.model, weights), tasks.source.spaces, returns, seed)

    # What the framework calls.

    def bind_tasks(self, source: TaskSource, *, steps: int | None = None) -> CollectedTasks:
        if isinstance(source, GymnasiumTasks) and not self.prepare_environment:
            source = source.unprepared()
        return _CollectedSteps(self, source, steps, joined=1)

    def loss_at_step(self, support: SupportSet, weights: Weights, step: int) -> Tensor:
        rollouts = support.x[step]
        policy = self.policy_on(rollouts, weights)
        log_ratios = rollouts.log_ratios(policy)
        if self.estimator == "score":
            credit = log_ratios
        elif self.estimator == "ratio":
            credit = log_ratios.exp()
        else:  # an action also changes how likely every later step is
            so_far = log_ratios.cumsum(1)
            credit = so_far.exp() - (so_far - log_ratios).exp()
        loss = -(credit * rollouts.advantages).sum()
        if self.entropy_penalty:
            loss = loss + self.entropy_penalty * rollouts.mean(policy.entropy())
        if (extra := step - max(self.steps or 0, 1)) < 0:
            return loss
        return self.extra_step_scale * self.extra_step_decay**extra * loss

    def training_objective(self, task: Task) -> Outcome:
        path = self._adapted_path(task)
        loss = self._whole_loss(path, task)
        buffers = {"usual_return": task.query_x.mean_return(self.discount)} if self.e_maml else {}
        recorded = self.recorded_metrics(task, None)
        metrics = {name: values[-1] for name, values in recorded.items()}
        metrics |= {f"return_step_{n}": value for n, value in enumerate(recorded["return"])}
        metrics["entropy_before"] = recorded["entropy"][0]
        return Outcome(losses={"loss": loss}, metrics=metrics, buffers=buffers)

    def recorded_metrics(self, task: Task, steps: int | None) -> dict[str, Tensor]:
        """The returns that the task's rollouts had, after 0, 1, ... inner steps.

        Args:
            task: One task with its rollouts.
            steps: The number of inner steps, if it must be a certain one.
        """
        played = up_to(steps, rollouts_of(task))
        returns = torch.stack([rollouts.mean_return() for rollouts in played])
        entropies = [rollouts.mean(rollouts.behaviour().entropy()) for rollouts in played]
        return {"loss": -returns, "return": returns, "entropy": torch.stack(entropies)}


class _CollectedSteps(CollectedTasks):
    """Alternates between playing all the tasks, and taking each one's inner step."""

    def play(
        self, view: PolicyGradient, envs: OpenEnvironments, split: str, count: int
    ) -> list[Rollouts]:
        def rollouts(weights: Sequence[Weights], number: int) -> Rollouts:
            act = task_policies(view.model, weights, envs.spaces, envs.count_lanes(count))
            found = with_advantages(envs.play(act, count, number), view)
            return found.placed_like(real_parameter(view))

        steps = view.steps if split == "train" and self.steps is None else self.steps
        each_task, played = envs.tasks.unbind(), list[Rollouts]()
        for task in each_task:
            task.support_x = []
        # Each inner loop is lazy, and takes its next step on the rollouts that were just added.
        loops = [view.weights_by_step(task, steps=steps) for task in each_task]
        for step, weights in enumerate(zip(*loops, strict=True)):
            played.append(rollouts(weights, step))
            for place, task in enumerate(each_task):
                task.support_x.append(map_tensors(itemgetter(place), played[-1]))
        if view.e_maml and split == "train" and not view.usual_return:
            # No outer step has set this baseline yet. Separate episodes keep it unbiased.
            separate = rollouts([Weights(view.model.named_parameters())] * len(each_task), -1)
            envs.tasks.extras["usual_return"] = separate.mean_return(view.discount)
        elif view.e_maml:
            envs.tasks.extras["usual_return"] = view.usual_return.repeat(len(each_task))
        # Not on the view, whose eval mode would hide a policy's own dropout.
        require_independent_rows(self.algorithm.model, played[0].episodes)
        return played


def _policy_on(rollouts: Rollouts, model: Network) -> Distribution:
    observations = rollouts.policy_inputs()
    policy = distribution_from(model(observations.flatten(0, 1)))
    return type(policy)(policy.parameters.unflatten(0, observations.shape[:2]))


def _surrogate_loss(model: Network, x: Sequence[Any], y: None, extras: object) -> Tensor:
    """The objective behind ``loss`` and ``score``. Of a support set, it uses the first set."""
    rollouts = x if isinstance(x, Rollouts) else x[0]
    return -rollouts.gain(_policy_on(rollouts, model))
