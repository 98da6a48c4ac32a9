"""An outer optimizer and a schedule for its rate that torch lacks."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.optimizer import ParamsT

from metalearn.core.errors import require_count, require_each, require_share
from metalearn.core.introspection import repr_of
from metalearn.inner.rules import muon_direction, require_betas, suits_muon


class Muon(torch.optim.Optimizer):
    """Moves each weight matrix along its orthogonalised momentum, and all else as AdamW does.

    It often needs fewer outer steps than AdamW. Unlike ``torch.optim.Muon``, it takes all of a
    model's parameters. A convolution kernel counts as a matrix with a row for each output channel.

    Args:
        params: The parameters to train, or groups of them, as for any torch optimizer.
        lr: The learning rate.
        weight_decay: Each step also subtracts this multiple of the weights, times the rate.
        betas: The shares that are kept of the mean gradient and, for AdamW, of its mean square.
        eps: Added to the denominators.
    """

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: float = 0.001,
        weight_decay: float = 0.01,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        require_each("number", lr=lr, weight_decay=weight_decay, eps=eps)
        require_betas(betas)
        settings = {"lr": lr, "weight_decay": weight_decay, "betas": tuple(betas), "eps": eps}
        super().__init__(params, settings)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters, and return what the closure returned.

        Args:
            closure: A function that computes the gradients. Without it, they must be there.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        direction = self._direction(parameter, group)
                        parameter.mul_(1 - group["lr"] * group["weight_decay"])
                        parameter.sub_(direction, alpha=group["lr"])
        return loss

    def _direction(self, parameter: Any, group: dict[str, Any]) -> Tensor:
        state, gradient, (first, second) = self.state[parameter], parameter.grad, group["betas"]
        if not state:
            state |= {"step": 0, "exp_avg": torch.zeros_like(parameter)}
        state["step"] += 1
        mean = state["exp_avg"].lerp_(gradient, 1 - first)
        if suits_muon(parameter):
            return muon_direction(gradient, mean, first, group["eps"])
        square = state.setdefault("exp_avg_sq", torch.zeros_like(parameter))
        square.lerp_(gradient * gradient.conj(), 1 - second)
        spread = (square / (1 - second ** state["step"])).sqrt() + group["eps"]
        return mean / (1 - first ** state["step"]) / spread


class WarmupCosine(LambdaLR):
    """Raises the outer rate linearly, and then lowers it to zero along a cosine.

    Unlike ``OneCycleLR``, it takes any number of steps and any optimizer.

    Args:
        optimizer: The optimizer, whose own rate is the peak.
        total_steps: The number of outer steps in the run.
        warmup: The share of those steps in which the rate rises.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, *, total_steps: int, warmup: float = 0.05
    ) -> None:
        require_count("total_steps", total_steps, minimum=0)
        require_share("warmup", warmup)
        rising = int(warmup * total_steps)

        def factor(step: int) -> float:
            if step < rising:
                return (step + 1) / (rising + 1)
            done = min((step - rising) / max(total_steps - rising, 1), 1)
            return (1 + math.cos(math.pi * done)) / 2

        super().__init__(optimizer, factor)
        self._total_steps, self._warmup = total_steps, warmup

    def __repr__(self) -> str:
        return repr_of(self, total_steps=self._total_steps, warmup=self._warmup)
