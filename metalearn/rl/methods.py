"""The meta-policy-gradient methods, which differ in their outer step.

MAML with a vanilla policy gradient or TRPO is from Finn, Abbeel and Levine (2017;
arXiv:1703.03400), and ProMP from Rothfuss, Lee, Clavera, Asfour and Abbeel (2019;
arXiv:1810.06784).
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from metalearn.core.errors import InputError
from metalearn.core.gradients import grad
from metalearn.core.parameters import masked, masks_of
from metalearn.core.task import Task, Tasks
from metalearn.core.trees import Weights
from metalearn.core.wording import worded
from metalearn.execution.meta_gradient import MetaGradient
from metalearn.inner.solvers import dot
from metalearn.rl.learner import RolloutLearner
from metalearn.rl.policy_gradient import PolicyGradient
from metalearn.rl.trust_region import TrustRegion


class MAMLVPG(PolicyGradient, RolloutLearner):
    """Takes one step of an ordinary optimizer along the gradient of the return after adaptation.

    The metric ``"kl"`` is how far that step moved the policy before adaptation.
    """


class MAMLTRPO(PolicyGradient):
    """Takes the best outer step that keeps the adapted policies within a mean KL divergence.

    Its optimizer must be a ``TrustRegion``. The metric ``"kl"`` is the divergence of each step.

    Args:
        fisher_stride: Estimate the Fisher matrix from every n-th step of each episode. The gradient
            and the line search always use all of them.
    """

    def __init__(self, model: torch.nn.Module, *, fisher_stride: int = 1, **options: Any) -> None:
        super().__init__(model, **options)
        self.require_arguments("positive count", fisher_stride=fisher_stride)
        self.fisher_stride = fisher_stride

    def take_outer_step(
        self, tasks: Tasks, meta_gradient: MetaGradient, optimizer: Optimizer, **options: object
    ) -> dict[str, Tensor]:
        if not isinstance(optimizer, TrustRegion):
            fix = worded(python="ml.rl.TrustRegion", command="optimizer=trust_region")
            raise InputError(f"MAMLTRPO cannot step with {type(optimizer).__name__}. Use {fix}.")
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.named_parameters()}
        sample = self._thinned(tasks) if isinstance(tasks, Task) else tasks

        def fisher_product(vector: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
            named = {names[parameter]: part for parameter, part in vector.items()}
            product = meta_gradient.mean_over_tasks(self._fisher_product, sample, named)
            return {parameter: product[names[parameter]] for parameter in vector}

        loss_and_kl = partial(meta_gradient.mean_over_tasks, self._loss_and_kl, tasks)
        metrics = super().take_outer_step(
            tasks, meta_gradient, optimizer, fisher_product=fisher_product, loss_and_kl=loss_and_kl
        )
        return metrics | {"kl": optimizer.latest_kl}

    def _fisher_product(self, task: Task, vector: Weights) -> Weights:
        """The Hessian of the adapted policy's KL divergence, times a vector.

        The divergence and its gradient are zero at the present parameters. So the Hessian is
        ``J.T @ F @ J``, where ``J`` is the Jacobian of the adapted policy's outputs and ``F`` is
        the Fisher matrix of its distributions. No third derivative is needed.
        """
        query, own = task.query_x, {name: self.get_parameter(name) for name in vector}
        outputs = self.policy_on(query, self._adapted_path(task)[-1]).parameters
        # J.T @ seed is linear in the seed, and differentiating by that gives J @ vector.
        seed = torch.zeros_like(outputs, requires_grad=True)
        pulled = grad(outputs, own, seed, create_graph=True, unused="zeros")
        change = grad(dot(pulled, vector), seed, retain_graph=True)
        shares = (query.episodes.mask / query.episodes.mask.sum()).unsqueeze(-1)
        curved = shares * query.behaviour().fisher_product(change)
        return masked(grad(outputs, own, curved, unused="zeros"), masks_of(self))

    @torch.no_grad()
    def _loss_and_kl(self, task: Task) -> dict[str, Tensor]:
        """For the line search: the surrogate loss, and the adapted policy's divergence."""
        path = self._adapted_path(task)
        kl = task.query_x.kl(self.policy_on(task.query_x, path[-1]))
        return {"loss": self._whole_loss(path, task), "kl": kl}

    def _thinned(self, batch: Task) -> Task:
        # DiCE links each step to all the earlier ones.
        of_support = 1 if self.estimator == "dice" else self.fisher_stride
        support = batch.support_x and [each.thinned(of_support) for each in batch.support_x]
        return replace(batch, support_x=support, query_x=batch.query_x.thinned(self.fisher_stride))


class ProMP(MAMLVPG):
    """Takes several optimizer steps on each batch, with PPO's clipped loss after adaptation.

    Its inner loss weighs likelihood ratios, so that the rollouts stay usable as the policy moves. A
    penalty keeps the policy before adaptation near the one that played them. The metric ``"kl"``
    is their divergence after the last step.

    Args:
        epochs: Optimizer steps on each batch of rollouts.
        clip_ratio: The loss stops rewarding a likelihood ratio that is further than this from 1.
        kl_penalty: The weight of the penalty.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        epochs: int = 5,
        clip_ratio: float = 0.3,
        kl_penalty: float = 5e-4,
        estimator: str = "ratio",
        **options: Any,
    ) -> None:
        super().__init__(model, estimator=estimator, **options)
        self.require_arguments("positive count", epochs=epochs)
        self.require_arguments("number", clip_ratio=clip_ratio, kl_penalty=kl_penalty)
        self.epochs, self.clip_ratio, self.kl_penalty = epochs, clip_ratio, kl_penalty

    def outer_loss(self, path: list[Weights], task: Task) -> Tensor:
        query = task.query_x
        gain = query.clipped_gain(self.policy_on(query, path[-1]), self.clip_ratio)
        return self.kl_penalty * self._kl_before_adaptation(task)["kl"] - gain
