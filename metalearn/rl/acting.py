"""Drawing actions for all tasks at once, each from its own weights."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call
from torch.fx import GraphModule

from metalearn.core.errors import (
    InputError,
    MetalearnError,
    first_line,
)
from metalearn.core.keys import random_words
from metalearn.core.trees import Weights
from metalearn.execution.graph.editing import remove_dead
from metalearn.execution.graph.recording import record
from metalearn.learner.placement import real_parameter
from metalearn.rl.distributions import Categorical, Gaussian, distribution_from
from metalearn.rl.spaces import Spaces

_STEPS_AHEAD = 128


class TaskPolicies:
    """An ``Act``. A task's n-th action depends on its weights, its key and n alone."""

    def __init__(
        self, model: torch.nn.Module, weights: Sequence[Weights], spaces: Spaces, keys: Tensor
    ) -> None:
        self._model, self._spaces, self._keys = model, spaces, keys.numpy()[:, None]
        self._weights = {
            name: torch.stack([own[name] for own in weights])
            for name, first in weights[0].items()
            if first.requires_grad  # the model's own frozen weights serve every task
        }
        self._like, self._calls = real_parameter(model), 0
        self._total = self._like.new_zeros(())
        self._kind = Categorical if spaces.is_discrete else Gaussian

    def __call__(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        observations = observations.to(self._like).contiguous()
        if self._calls == 0:
            self._record(observations)
        if self._calls % _STEPS_AHEAD == 0:
            self._noise = self._draw_noise(observations.shape[1])
        (parameters,) = self._forward(*self._constants, observations)
        self._total = self._total + parameters
        noise, self._calls = self._noise[:, self._calls % _STEPS_AHEAD], self._calls + 1
        # The environment must not be blamed for what follows from a policy that has diverged.
        return self._kind(parameters).sample(noise).nan_to_num(0, 0, 0), parameters

    def has_diverged(self) -> Tensor:
        """For each task, whether any output so far was not finite."""
        return ~self._total.flatten(1).sum(1).isfinite()

    def _record(self, example: Tensor) -> None:
        """Replaying the operators takes a fraction of the time that ``vmap`` does at each step."""

        def one_task(weights: Weights, observations: Tensor) -> Tensor:
            policy = distribution_from(functional_call(self._model, weights, observations))
            self._spaces.require_fit(policy)
            return policy.parameters

        try:
            graph, self._constants = record(
                lambda x: [torch.vmap(one_task)(self._weights, x)], [example]
            )
        except MetalearnError:
            raise
        except RuntimeError as error:
            raise InputError(
                f"The policy cannot act on observations of {example.shape[2]} values for several "
                f"tasks at once ({first_line(error)[:140]}). It must take a tensor of shape (N, "
                f"{example.shape[2]}), draw no random numbers, and not branch on values."
            ) from error
        remove_dead(graph)
        self._forward = GraphModule({}, graph).forward

    def _draw_noise(self, count: int) -> Tensor:
        shape = _STEPS_AHEAD, count, 1 if self._spaces.is_discrete else self._spaces.actions.size
        positions = np.arange(np.prod(shape)) + self._calls * shape[1] * shape[2]
        numbers = ((random_words(self._keys, positions) >> 9) + 0.5) / 2**23  # exact in float32
        return torch.from_numpy(numbers.reshape(-1, *shape)).to(self._like)
