"""Running a policy to act, and checking that it acts as it does when it learns."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule

from metalearn.core.errors import InputError, MetalearnError, first_line, listing
from metalearn.core.trees import Weights
from metalearn.core.wording import worded
from metalearn.execution.graph.recording import record
from metalearn.learner.placement import real_parameter
from metalearn.nn.batch_norm import batch_norms
from metalearn.nn.binding import bind
from metalearn.rl.distributions import LEAST_LOGIT, Distribution, distribution_from
from metalearn.rl.playing import Act
from metalearn.rl.rollouts import Episodes
from metalearn.rl.spaces import Spaces

_RECURRENT_CONTRACT = (
    "RL2 needs forward(x, state=None), which takes x of shape (N, time, observations + actions + "
    "2), and returns its output for each step and the next state. ml.models.RecurrentPolicy is "
    "such a model."
)


def task_policies(
    model: torch.nn.Module, weights: Sequence[Weights], spaces: Spaces, lanes: int
) -> Act:
    """Act with other weights in each task."""
    frozen = {name: p for name, p in model.named_parameters() if not p.requires_grad}
    stacked = {n: torch.stack([own[n] for own in weights]) for n in weights[0] if n not in frozen}
    size = spaces.observations.size
    example = real_parameter(model).new_zeros(len(weights), lanes, size)

    def one_task(own: Weights, seen: Tensor) -> Tensor:
        with bind(model, frozen | own) as bound:
            policy = distribution_from(bound(seen))
        spaces.require_fit(policy, "Policy")
        return policy.parameters

    try:  # Replaying the operators takes a fraction of the time that vmap does at each step.
        graph, constants = record(lambda seen: [torch.vmap(one_task)(stacked, seen)], [example])
    except MetalearnError:
        raise
    except RuntimeError as error:
        raise InputError(
            f"The policy cannot act on observations of {size} values for several tasks at once "
            f"({first_line(error)[:140]}). It must take a tensor of shape (N, {size}), draw no "
            f"random numbers, and not branch on values. {_for_a_memory()}"
        ) from error
    forward = GraphModule({}, graph).forward
    return lambda seen: (seen, spaces.kind(*forward(*constants, seen.to(example).contiguous())))


class Memory:
    """A recurrent policy in the midst of a trial in each of (tasks, lanes).

    A step's inputs are its observation, then the action and the reward before it, and whether that
    action ended an episode. At the start of a trial, the last three are zeros.
    """

    def __init__(self, model: torch.nn.Module, spaces: Spaces, reward_units: Tensor) -> None:
        self.spaces, self._model, self._reward_units = spaces, model, reward_units
        self._last = reward_units.new_zeros(spaces.actions.size + 2)
        self._state: object = None

    def act(self, seen: Tensor) -> tuple[Tensor, Distribution]:
        inputs = torch.cat([seen.to(self._last), self._last.expand(*seen.shape[:2], -1)], 2)
        try:
            output, self._state = self._model(inputs.flatten(0, 1).unsqueeze(1), self._state)
        except (TypeError, ValueError, RuntimeError) as error:
            problem = f"cannot take {inputs.shape[2]} values a step ({first_line(error)[:140]})"
            raise InputError(f"The policy {problem}. {_RECURRENT_CONTRACT}") from error
        self.spaces.require_fit(policy := distribution_from(output), "RecurrentPolicy")
        return inputs, self.spaces.kind(policy.parameters.reshape(*seen.shape[:2], -1))

    def observe(self, actions: Tensor, rewards: Tensor, has_ended: Tensor) -> None:
        if self.spaces.is_discrete:
            actions = F.one_hot(actions, self.spaces.actions.size)
        mean, deviation = self._reward_units
        # asinh, since a trained policy may earn far more than the random one that set the units.
        scaled = ((rewards.to(mean) - mean) / deviation).asinh()
        self._last = torch.cat([actions.to(mean), torch.stack([scaled, has_ended.to(mean)], 2)], 2)


def require_deterministic(model: torch.nn.Module) -> None:
    layers = [prefix.rstrip(".") for prefix in batch_norms(model)]
    for name, layer in model.named_modules():
        is_dropout = "Dropout" in type(layer).__name__ and layer.p
        if is_dropout or (isinstance(layer, torch.nn.RNNBase) and layer.dropout):
            layers.append(name)
    if layers:
        raise InputError(
            f"With {listing(layers)}, the policy that learns would differ from the one that acted. "
            "Remove dropout and batch norm from a policy; a layer norm is fine."
        )


def require_independent_rows(model: torch.nn.Module, episodes: Episodes) -> None:
    """A policy acts on one step of each episode, but it is trained on all the steps at once."""
    seen = episodes.observations[0][episodes.mask[0] > 0]
    rows = seen[:: max(len(seen) // 16, 1)]
    with bind(model, dict(model.named_parameters())) as bound:
        whole, *ends = (distribution_from(bound(x)).parameters for x in (rows, rows[:1], rows[-1:]))
    cause = "Its output for one observation depends on other rows, on earlier calls or on chance."
    fix = f"Treat each row on its own. {_for_a_memory()}"
    _require_same(torch.cat(ends), whole[[0, -1]], f"{cause} {fix}")


def require_causal(model: torch.nn.Module, trials: Episodes) -> None:
    """A policy acts one step at a time in many trials, but it is trained on whole trials."""
    length = int(trials.mask[0, -1].sum())
    output, _ = model(trials.observations[0, -1:, :length])
    fix = "An output must depend only on its trial so far: use batch_first=True, and one direction."
    acted = trials.policy[0, -1:, :length]
    _require_same(distribution_from(output).parameters, acted, f"{fix} {_RECURRENT_CONTRACT}")


def _require_same(found: Tensor, expected: Tensor, advice: str) -> None:
    """Refuse distributions' parameters that differ by more than rounding could explain."""
    size = expected.where(expected > LEAST_LOGIT, 0).abs().max()
    if (found - expected).abs().max() > 0.01 * size:
        raise InputError(f"The policy that learns would differ from the one that acted. {advice}")


def _for_a_memory() -> str:
    return f"For a recurrent policy, use {worded(python='ml.rl.RL2', command='algorithm=rl2')}."
