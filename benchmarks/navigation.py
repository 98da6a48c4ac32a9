"""The time of one iteration of MAML-TRPO on 2D navigation, beside a plain loop over tasks."""

import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Normal, kl_divergence

import metalearn as ml
from benchmarks.measuring import median_seconds

TASKS, ROLLOUTS, HORIZON, RATE, DISCOUNT, MAX_KL = 20, 20, 100, 0.5, 0.99, 0.01
Weights = list[Tensor]
#: Observations, actions, the behaviour policy, advantages and the mask.
Played = tuple[Tensor, Tensor, Normal, Tensor, Tensor]


def ours(fisher_stride: int, execution: str) -> Callable[[], object]:
    trpo = ml.rl.MAMLTRPO(ml.models.Policy(2, 2), lr=RATE, fisher_stride=fisher_stride)
    source, optimizer = trpo.bind_tasks(ml.rl.Navigation()), ml.rl.TrustRegion(trpo.parameters())
    gradient = ml.MetaGradient(trpo, execution=execution)
    return lambda: trpo.take_outer_step(source.sample("train", range(TASKS)), gradient, optimizer)


def policy(weights: Weights, x: Tensor) -> Normal:
    log_std, *layers = weights
    hidden = F.linear(F.linear(x, *layers[:2]).relu(), *layers[2:4]).relu()
    return Normal(F.linear(hidden, *layers[4:]), log_std.exp(), validate_args=False)


@torch.no_grad()
def play(weights: Weights, goal: Tensor) -> Played:
    """One task's episodes, stepped together."""
    position, running, rows = torch.zeros(ROLLOUTS, 2), torch.ones(ROLLOUTS), []
    for _ in range(HORIZON):
        action = policy(weights, position).sample()
        after = position + (0.1 * action).clamp(-0.1, 0.1)
        rows.append((position, action, -(after - goal).norm(dim=1) * running, running))
        position, running = after, running * ((after - goal).abs().amax(1) >= 0.01)
    x, actions, returns, mask = (torch.stack(column) for column in zip(*rows, strict=True))
    for step in reversed(range(HORIZON - 1)):
        returns[step] += DISCOUNT * returns[step + 1]
    time = (torch.arange(HORIZON) / HORIZON).view(-1, 1, 1).expand(-1, ROLLOUTS, 1)
    features = (torch.cat([x, x**2, time, time**2, time**3, time**0], 2) * mask[..., None]).flatten(
        0, 1
    )
    gram = features.T @ features + 1e-5 * torch.eye(8)
    errors = returns - (
        features @ torch.linalg.solve(gram, features.T @ returns.flatten())
    ).view_as(mask)
    advantages = (errors - errors[mask > 0].mean()) / errors[mask > 0].std()
    return x, actions, policy(weights, x), advantages, mask / mask.sum()


def loss_and_kl(weights: Weights, played: Played) -> tuple[Tensor, Tensor]:
    x, actions, before, advantages, shares = played
    now = policy(weights, x)
    ratios = (now.log_prob(actions) - before.log_prob(actions)).sum(2).exp()
    return -(ratios * advantages * shares).sum(), (kl_divergence(before, now).sum(2) * shares).sum()


def adapted(weights: Weights, played: Played, *, create_graph: bool) -> Weights:
    x, actions, _, advantages, shares = played
    loss = -(policy(weights, x).log_prob(actions).sum(2) * advantages * shares).sum()
    found = torch.autograd.grad(loss, weights, create_graph=create_graph)
    return [weight - RATE * gradient for weight, gradient in zip(weights, found, strict=True)]


def plain_iteration(weights: Weights) -> None:
    """As the usual scripts do it: the Hessian product differentiates the KL's gradient again."""
    tasks = []
    for goal in torch.rand(TASKS, 2) - 0.5:
        support = play(weights, goal)
        tasks.append((support, play(adapted(weights, support, create_graph=False), goal)))

    def means(at: Weights, create_graph: bool) -> Tensor:
        rows = (loss_and_kl(adapted(at, s, create_graph=create_graph), q) for s, q in tasks)
        return torch.stack([torch.stack(row) for row in rows]).mean(0)

    def flat_gradient(value: Tensor, **options: Any) -> Tensor:
        found = torch.autograd.grad(value, weights, retain_graph=True, **options)
        return torch.cat([part.flatten() for part in found])

    loss, kl = means(weights, True)
    gradient, slope = flat_gradient(loss), flat_gradient(kl, create_graph=True)
    step, residual, direction = torch.zeros_like(gradient), gradient, gradient
    for _ in range(10):
        image = flat_gradient(slope @ direction) + 1e-5 * direction
        length, before = residual @ residual / (direction @ image), residual @ residual
        step, residual = step + length * direction, residual - length * image
        direction = residual + residual @ residual / before * direction
    step = step * (2 * MAX_KL / (step @ gradient)).sqrt()
    for attempt in range(15):
        parts = (0.8**attempt * step).split([weight.numel() for weight in weights])
        moved = [w - part.view_as(w) for w, part in zip(weights, parts, strict=True)]
        new_loss, new_kl = means(moved, False)
        if new_loss < loss and new_kl <= MAX_KL:
            weights[:] = [weight.detach().requires_grad_() for weight in moved]
            return


def measure_navigation(rounds: int = 3) -> dict[str, float]:
    """Median seconds, in turns, after one iteration that traces."""
    torch.manual_seed(0)
    weights: Weights = list(ml.models.Policy(2, 2).parameters())
    contenders = {
        "plain loop": lambda: plain_iteration(weights),
        "batched, every step in the Fisher matrix": ours(1, "batched"),
        "batched, fisher_stride=10 as in the recipe": ours(10, "batched"),
    }
    turns = [[median_seconds(run) for run in contenders.values()] for _ in range(rounds + 1)]
    columns = zip(*turns[1:], strict=True)
    return dict(zip(contenders, map(statistics.median, columns), strict=True))
