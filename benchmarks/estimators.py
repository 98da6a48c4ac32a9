"""The bias of each meta-gradient estimator, on an MDP whose episodes can all be listed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import metalearn as ml
from benchmarks.figures import keep
from metalearn.core.trees import map_tensors
from metalearn.rl.advantages import AdvantageSettings, with_advantages
from metalearn.rl.rollouts import Episodes, Rollouts

HORIZON, DISCOUNT, RATE = 3, 0.9, 1.0
#: By state and action. State 2 is terminal, and every episode starts in state 0.
TRANSITIONS = torch.tensor(
    [[[0.0, 1.0, 0.0], [0.7, 0.3, 0.0]], [[1.0, 0.0, 0.0], [0.0, 0.6, 0.4]]], dtype=torch.float64
)
REWARDS = torch.tensor([[-0.5, 0.2], [0.0, 2.0]], dtype=torch.float64)
START = torch.tensor([[0.3, -0.2], [-0.1, 0.4]], dtype=torch.float64)  # logits, by action and state
ESTIMATORS: dict[str, dict[str, Any]] = {
    "first_order=true": {"first_order": True},
    "estimator=score": {},
    "estimator=ratio": {"estimator": "ratio"},
    "estimator=dice": {"estimator": "dice"},
    "e_maml=1": {"e_maml": 1.0},
}
#: An episode's states and actions, and the chance of its transitions.
Path = tuple[list[int], list[int], float]


def all_paths(state: int = 0, steps: int = HORIZON) -> list[Path]:
    if state == 2 or steps == 0:
        return [([], [], 1.0)]
    return [
        ([state, *states], [action, *actions], chance * rest)
        for action in range(2)
        for after, chance in enumerate(TRANSITIONS[state, action].tolist() if steps > 1 else [1.0])
        if chance
        for states, actions, rest in all_paths(after, steps - 1)
    ]


PATHS = all_paths()


# The exact meta-gradients, in plain torch.


def value(logits: Tensor) -> Tensor:
    """The expected discounted return, by dynamic programming."""
    values = logits.new_zeros(2)
    for _ in range(HORIZON):
        of_actions = REWARDS + DISCOUNT * TRANSITIONS[..., :2] @ values
        values = (logits.T.softmax(1) * of_actions).sum(1)
    return values[0]


def chance_of(path: Path, logits: Tensor) -> Tensor:
    return path[2] * logits.softmax(0)[path[1], path[0]].prod()


def after_one_episode(path: Path, logits: Tensor) -> Tensor:
    """A step of REINFORCE."""
    rewards = REWARDS[path[0], path[1]] * DISCOUNT ** torch.arange(len(path[0])).double()
    surrogate = logits.log_softmax(0)[path[1], path[0]] @ rewards.flip(0).cumsum(0).flip(0)
    return logits + RATE * torch.autograd.grad(surrogate, logits, create_graph=True)[0]


def after_exact_step(logits: Tensor) -> Tensor:
    return logits + RATE * torch.autograd.grad(value(logits), logits, create_graph=True)[0]


def exact_gradient(*, one_episode: bool) -> Tensor:
    """Of the return after a step on one episode, or after a step on infinitely many."""
    logits = START.clone().requires_grad_()
    if one_episode:
        terms = [chance_of(path, logits) * value(after_one_episode(path, logits)) for path in PATHS]
        return torch.autograd.grad(terms, logits)[0]
    return torch.autograd.grad(value(after_exact_step(logits)), logits)[0]


# The expectations of the library's estimators.


def rollouts_of(paths: list[Path], logits: Tensor) -> Rollouts:
    def table(column: Callable[[list[int], list[int]], Tensor]) -> Tensor:
        rows = [column(states, actions) for states, actions, _ in paths]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)[None]

    episodes = Episodes(
        observations=table(lambda states, _: torch.eye(2).double()[states]),
        actions=table(lambda _, actions: torch.tensor(actions)),
        rewards=table(lambda states, actions: REWARDS[states, actions]),
        policy=table(lambda states, _: logits.detach().T[states]),
        mask=table(lambda states, _: torch.ones(len(states)).double()),
        final_observations=torch.zeros(1, len(paths), 2).double(),
        truncated=torch.zeros(1, len(paths), dtype=torch.bool),
    )
    plain = AdvantageSettings()
    plain.discount, plain.baseline, plain.normalize = DISCOUNT, False, False
    return map_tensors(lambda tensor: tensor[0], with_advantages(episodes, plain))


def expected_rollouts(logits: Tensor) -> Rollouts:
    """Every episode, weighed by its chance. The losses are linear in the rewards."""
    rollouts = rollouts_of(PATHS, logits)
    shares = len(PATHS) * torch.stack([chance_of(path, logits.detach()) for path in PATHS])[:, None]
    episodes = rollouts.episodes._replace(rewards=shares * rollouts.episodes.rewards)
    return Rollouts(episodes, shares * rollouts.advantages, rollouts.scale)


def expected_gradient(
    options: dict[str, Any], *, one_episode: bool, execution: str = "loop"
) -> Tensor:
    policy, logits = torch.nn.Linear(2, 2, bias=False).double(), START.clone().requires_grad_()
    policy.load_state_dict({"weight": START})
    plain: Any = {"baseline": False, "normalize": False, "discount": DISCOUNT, "lr": RATE}
    algorithm = ml.rl.MAMLVPG(policy, **plain, **options)
    if one_episode:
        cases = [
            (rollouts_of([p], logits), after_one_episode(p, logits), chance_of(p, START))
            for p in PATHS
        ]
    else:
        cases = [(expected_rollouts(logits), after_exact_step(logits), torch.ones(()))]
    meta_gradient, total = ml.MetaGradient(algorithm, execution=execution), torch.zeros_like(START)
    extras = {"usual_return": torch.tensor(0.7).double()}  # any baseline leaves the mean as it is
    for support, adapted, chance in cases:
        algorithm.zero_grad()
        query = expected_rollouts(adapted)
        meta_gradient([ml.Task([support], None, query, None, extras=extras)])
        total -= chance * policy.weight.grad  # type: ignore[operator]
    return total


def bias(options: dict[str, Any], *, one_episode: bool, execution: str = "loop") -> float:
    """The distance of the estimator's expectation from the exact gradient, relative to its size."""
    exact = exact_gradient(one_episode=one_episode)
    found = expected_gradient(options, one_episode=one_episode, execution=execution)
    return float((found - exact).norm() / exact.norm())


def rows() -> list[dict[str, str]]:
    found = []
    for name, options in ESTIMATORS.items():
        row = {"`algorithm.`": f"`{name}`"}
        for title, one_episode in {"Many episodes": False, "One episode": True}.items():
            if one_episode or "e_maml" not in options:  # its term needs sampled episodes
                error = bias(options, one_episode=one_episode)
                row[title] = "unbiased" if error < 1e-12 else f"{error:.0%}"
        found.append(row)
    return found


if __name__ == "__main__":
    keep("estimators", "estimators", rows())
